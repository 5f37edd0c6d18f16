import pytest
import torch

from oslo.kernels.attention_mask import AttentionMask
from oslo.kernels.paged_attention import PADDING_SLOT, Pages, paged_attention, paged_attention_reference
from tests.kernels.harness import draw

LENGTHS = [1, 150, 16, 37]
BLOCKS = 20
BLOCK_TOKENS = 16


def inputs(heads, kv_heads, head_dim, dtype):
    """Rows of mixed lengths in scattered blocks. Every slot that no row has written holds NaN."""
    blocks = iter(torch.randperm(BLOCKS, generator=torch.Generator().manual_seed(0)).tolist())
    slots = torch.full((len(LENGTHS), max(LENGTHS)), PADDING_SLOT)
    for row, length in enumerate(LENGTHS):
        starts = torch.tensor([1 + BLOCK_TOKENS * next(blocks) for _ in range(0, length, BLOCK_TOKENS)])
        slots[row, -length:] = (starts[:, None] + torch.arange(BLOCK_TOKENS)).flatten()[:length]
    storage = torch.full((1 + BLOCKS * BLOCK_TOKENS, 2 * kv_heads * head_dim), torch.nan, dtype=dtype)
    storage[slots[:, :-1]] = draw(*storage.shape, dtype=dtype)[slots[:, :-1]]
    storage[PADDING_SLOT] = 0
    qkv = draw(len(LENGTHS), heads + 2 * kv_heads, 1, head_dim, dtype=dtype, seed=1)
    return *qkv.split((heads, kv_heads, kv_heads), 1), Pages(storage, slots)


def mask_for(kind, slots, heads, dtype):
    shown = (slots != PADDING_SLOT)[:, None, None]
    added = torch.zeros_like(shown, dtype=dtype).masked_fill(~shown, torch.finfo(dtype).min)
    return {
        "bool": AttentionMask(shown),
        "window in the tensor": AttentionMask(shown & (torch.arange(slots.shape[1]) > slots.shape[1] - 21)),
        "added and window": AttentionMask(added, True, 20),
        "bias for each head": AttentionMask(added + draw(heads, 1, slots.shape[1], dtype=dtype, seed=2)),
    }[kind]


@pytest.mark.parametrize("kind", ["bool", "window in the tensor", "added and window", "bias for each head"])
@pytest.mark.parametrize("size", [(9, 3, 64), (2, 2, 7), (5, 1, 33)], ids=str)
def test_paged_attention_matches_its_reference(cpu_launches, size, kind, dtype):
    q, k, v, pages = inputs(*size, dtype)
    mask = mask_for(kind, pages.slots, size[0], dtype)
    exact_pages = pages._replace(storage=pages.storage.double())
    expected = paged_attention_reference(q.double(), k.double(), v.double(), exact_pages, 0.2, mask)
    torch.testing.assert_close(paged_attention(q, k, v, pages, 0.2, mask), expected.to(dtype))
    torch.testing.assert_close(pages.storage.double(), exact_pages.storage, rtol=0, atol=0, equal_nan=True)
    assert cpu_launches == {"paged_attention": 1}


def test_slots_and_masks_that_do_not_fit_are_refused(cpu_launches):
    q, k, v, pages = inputs(4, 2, 8, torch.float32)
    mask = mask_for("bool", pages.slots, 4, torch.float32)
    for wrong_pages, wrong_mask in [
        (pages._replace(storage=pages.storage[: pages.slots.max()]), mask),
        (pages._replace(storage=pages.storage[:, :-1]), mask),
        (pages._replace(slots=torch.zeros_like(pages.slots)), mask),
        (pages._replace(slots=pages.slots[1:]), mask),
        (pages, AttentionMask(mask.tensor[..., 1:])),
    ]:
        with pytest.raises(ValueError, match="does not fit this batch"):
            paged_attention(q, k, v, wrong_pages, 0.2, wrong_mask)
