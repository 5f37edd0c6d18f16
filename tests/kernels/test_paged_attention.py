from itertools import accumulate
from typing import NamedTuple

import pytest
import torch

from oslo.kernels.paged_attention import PAGE_TOKENS, FlatTokens, Pages, paged_attention, paged_attention_reference
from tests.kernels.harness import draw
from tests.support.kernels import BACKENDS, DEVICE, Recorder, library_of

MIXED = [(0, 1), (149, 1), (16, 1), (15, 1), (30, 3), (0, 21), (83, 70)]  # each chunk's start, and its count of tokens
DECODING = [(0, 1), (290, 1), (31, 1)]
NO_PAGE = 1 << 40


class Heads(NamedTuple):
    heads: int
    kv_heads: int
    key_width: int
    value_width: int
    is_latent: bool = False


def batch(size, dtype, chunks=MIXED, window=0):
    """Requests in scattered pages. What no query sees, or what this batch is to store, holds NaN or names no page."""
    width = max(start + count for start, count in chunks) // PAGE_TOKENS + 2
    count = len(chunks) * width
    free = iter(torch.randperm(count, generator=torch.Generator().manual_seed(0), device="cpu").tolist())
    tables = torch.full((len(chunks), width), NO_PAGE)
    is_written = torch.zeros(count, 1, PAGE_TOKENS, 1, dtype=torch.bool)
    for table, (start, length) in zip(tables, chunks, strict=True):
        first = max(0, start + 1 - window) if window else 0
        for entry in range(first // PAGE_TOKENS, (start + length - 1) // PAGE_TOKENS + 1):
            table[entry] = next(free)
        earlier = torch.arange(first, start)
        is_written[table[earlier // PAGE_TOKENS], 0, earlier % PAGE_TOKENS] = True
    keys, values = (
        draw(count, size.kv_heads, PAGE_TOKENS, features, dtype=dtype, seed=seed).masked_fill(~is_written, torch.nan)
        for seed, features in enumerate((size.key_width, size.value_width))
    )
    offsets = list(accumulate((length for _, length in chunks), initial=0))
    places = [(row, start + token) for row, (start, length) in enumerate(chunks) for token in range(length)]
    tokens = FlatTokens(torch.tensor(offsets), *torch.tensor(places).t().contiguous())
    qk = draw(size.heads + size.kv_heads, offsets[-1], size.key_width, dtype=dtype, seed=2).transpose(0, 1)
    v = None if size.is_latent else draw(offsets[-1], size.kv_heads, size.value_width, dtype=dtype, seed=3)
    pages = Pages(keys, keys[..., : size.value_width] if size.is_latent else values, tables, window)
    return *qk.split((size.heads, size.kv_heads), 1), v, pages, tokens


def by_reference(dtype, q, k, v, pages, tokens, *settings):
    keys = pages.keys.to(dtype, copy=True)
    is_latent = pages.keys.data_ptr() == pages.values.data_ptr()
    values = keys[..., : pages.values.shape[-1]] if is_latent else pages.values.to(dtype, copy=True)
    pages = pages._replace(keys=keys, values=values)
    rows = [None if x is None else x.to(dtype) for x in (q, k, v)]
    return paged_attention_reference(*rows, pages, tokens, *settings), pages


def assert_matches(q, k, v, pages, tokens, softcap=0.0, sinks=None):
    """In 16 bits, no token is more than twice as far from the truth as the reference's worst."""
    arguments = q, k, v, pages, tokens, q.shape[-1] ** -0.5, softcap, sinks
    truth, stored = by_reference(torch.float64, *arguments)
    eager, _ = by_reference(q.dtype, *arguments)
    ours = paged_attention(*arguments)
    assert (ours.dtype, ours.shape) == (q.dtype, truth.shape)
    if q.dtype == torch.float32:
        torch.testing.assert_close(ours, truth.float())
    else:
        ours_off, eager_off = ((x - truth).norm(dim=(1, 2)) / truth.norm(dim=(1, 2)) for x in (ours, eager))
        assert ours_off.max() <= 2 * eager_off.max()
    for found, expected in zip(pages[:2], stored[:2], strict=True):
        torch.testing.assert_close(found.double(), expected, rtol=0, atol=0, equal_nan=True)


SIZES = [Heads(9, 3, 64, 64), Heads(2, 2, 7, 7), Heads(5, 1, 33, 80), Heads(6, 1, 136, 96, is_latent=True)]


@pytest.mark.parametrize("size", SIZES, ids=str)
def test_a_mixed_batch_matches_the_reference(launches, size, dtype):
    assert_matches(*batch(size, dtype))
    assert launches["paged_attention"] == 1


@pytest.mark.parametrize("chunks", [MIXED, DECODING], ids=["mixed", "decoding"])
@pytest.mark.parametrize(("window", "softcap", "has_sinks"), [(1, 0.0, False), (20, 0.0, True), (140, 1.5, True)])
def test_windows_caps_and_sinks(launches, chunks, window, softcap, has_sinks, dtype):
    sinks = draw(4, dtype=dtype, scale=3.0) if has_sinks else None
    assert_matches(*batch(Heads(4, 2, 24, 24), dtype, chunks, window), softcap, sinks)
    assert launches["paged_attention"] == 1


def test_the_widest_latent_heads(launches, dtype):
    assert_matches(*batch(Heads(20, 1, 576, 512, is_latent=True), dtype, [(130, 1), (14, 5)]))
    assert launches["paged_attention"] == 1


def test_a_module_reads_what_another_has_stored(launches, dtype):
    q, k, v, pages, tokens = batch(Heads(2, 1, 16, 16), dtype)
    first = paged_attention(q, k, v, pages, tokens, 0.2)
    assert torch.equal(paged_attention(q, None, None, pages, tokens, 0.2), first)
    assert launches["paged_attention"] == 2


def test_more_rows_than_the_cpu_merges_at_once(cpu_launches):
    assert_matches(*batch(Heads(128, 1, 4, 4), torch.float32, [(700 + row, 1) for row in range(7)]))


def test_shapes_that_do_not_fit_are_refused(launches):
    q, k, v, pages, tokens = batch(Heads(4, 2, 8, 8), torch.float32)
    for what, wrong in [
        ("queries", (q[:, :3], k, v, pages, tokens)),
        ("queries", (q[..., :7], k, v, pages, tokens)),
        ("keys and values", (q, k[1:], v, pages, tokens)),
        ("keys and values", (q, k, v[:, :1], pages, tokens)),
        ("pages", (q, k, v, pages._replace(values=pages.values[1:]), tokens)),
        ("pages", (q, k, v, pages._replace(keys=pages.keys[:, :, :8]), tokens)),
        ("pages", (q, k, v, pages._replace(keys=pages.keys.bfloat16()), tokens)),
        ("offsets", (q, k, v, pages._replace(tables=pages.tables[1:]), tokens)),
        ("chunks and positions", (q, k, v, pages, tokens._replace(positions=tokens.positions[1:]))),
    ]:
        with pytest.raises(ValueError, match=f"cannot take these {what}"):
            paged_attention(*wrong, 0.2)
    with pytest.raises(ValueError, match="cannot take these sinks"):
        paged_attention(q, k, v, pages, tokens, 0.2, sinks=draw(3))


def test_the_cpu_refuses_what_leads_outside_the_storage_before_it_stores(cpu_launches):
    q, k, v, pages, tokens = batch(Heads(4, 2, 8, 8), torch.float32)
    before = pages.keys.clone()
    for wrong_pages, wrong_tokens in [
        (pages._replace(tables=pages.tables[:, :9]), tokens),
        (pages._replace(tables=pages.tables + len(pages.keys)), tokens),
        (pages._replace(tables=pages.tables - len(pages.keys)), tokens),
        (pages, tokens._replace(positions=tokens.positions - 1)),
        (pages, tokens._replace(positions=tokens.positions + PAGE_TOKENS)),
        (pages, tokens._replace(offsets=tokens.offsets * 2)),
        (pages, tokens._replace(offsets=tokens.offsets[[0, 2, 1, 3, 4, 5, 6, 7]])),
    ]:
        with pytest.raises(ValueError, match="cannot take these"):
            paged_attention(q, k, v, wrong_pages, wrong_tokens, 0.2)
    torch.testing.assert_close(pages.keys, before, rtol=0, atol=0, equal_nan=True)


@pytest.fixture
def cuda_launches():
    with Recorder(library_of(BACKENDS[-1])) as recorder, torch.device(DEVICE):
        yield recorder.counts


@pytest.mark.parametrize("chunks", [MIXED, DECODING], ids=["mixed", "decoding"])
def test_on_cuda_a_request_that_leads_outside_the_storage_gets_nans_and_spoils_no_other(cuda_launches, chunks):
    q, k, v, pages, tokens = batch(Heads(2, 1, 16, 16), torch.bfloat16, chunks)
    sound = paged_attention(q, k, v, pages, tokens, 0.2)
    before, is_other = pages.keys.clone(), tokens.chunks != 1
    for page, position in [(len(pages.keys), None), (-1, None), (NO_PAGE, None), (None, -1), (None, NO_PAGE)]:
        tables, positions = pages.tables.clone(), tokens.positions.clone()
        if page is None:
            positions[1] = position
        else:
            tables[1, positions[1] // PAGE_TOKENS] = page
        found = paged_attention(q, k, v, pages._replace(tables=tables), tokens._replace(positions=positions), 0.2)
        assert found[1].isnan().all() and torch.equal(found[is_other], sound[is_other])
        torch.testing.assert_close(pages.keys, before, rtol=0, atol=0, equal_nan=True)


def test_on_cuda_one_long_row_is_split_among_many_blocks(cuda_launches):
    q, k, v, pages, tokens = batch(Heads(2, 1, 16, 16), torch.bfloat16, [(4500, 1), (3, 1)])
    assert library_of(BACKENDS[-1]).paged_attention_splits(q, pages.tables, *pages[:2], 0, 0) > 32
    assert_matches(q, k, v, pages, tokens)


@pytest.mark.skipif(DEVICE == "cuda", reason="a real GPU has the memory that it has")
@pytest.mark.parametrize("size", [Heads(2, 1, 512, 512), Heads(4, 1, 576, 512, is_latent=True)], ids=str)
def test_wide_heads_run_in_the_shared_memory_of_a_small_gpu_or_warn(cuda_launches, monkeypatch, size):
    monkeypatch.setenv("OSLO_EMULATED_SHARED_KB", "99")
    assert_matches(*batch(size, torch.bfloat16, [(70, 1), (30, 9)]))
    with pytest.warns(UserWarning, match="no room on this GPU"):
        assert_matches(*batch(size, torch.float32, [(70, 1)]))
    assert cuda_launches["paged_attention"] == 1
