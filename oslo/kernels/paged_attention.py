"""Causal attention for a flat batch over a paged cache, as in PagedAttention (Kwon et al., 2023).

A flat batch is one row of tokens: a chunk from each of several requests, with no padding. Keys and values are read
where the cache keeps them, so requests of very different lengths cost no more together than apart.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from oslo.kernels import native, selfcheck
from oslo.kernels.arguments import with_contiguous_rows
from oslo.kernels.attention_mask import AttentionMask
from oslo.kernels.attention_weights import attention_reference

PAGE_TOKENS = 16


class FlatTokens(NamedTuple):
    """Where the tokens of a flat batch belong. All are int64, and on the device.

    Attributes:
        offsets: (chunks + 1), where each chunk starts, and where the last ends. Those of one token come first.
        chunks: (tokens), the chunk that each is in.
        positions: (tokens), each one's place in its request. They are consecutive within a chunk.
    """

    offsets: Tensor
    chunks: Tensor
    positions: Tensor


class Pages(NamedTuple):
    """One attention module's cache, as one flat batch sees it. What has not been written may hold NaNs.

    Attributes:
        keys: (pages, kv_heads, PAGE_TOKENS, key width).
        values: (pages, kv_heads, PAGE_TOKENS, value width). For a latent, a view of the first features of `keys`.
        tables: (chunks, any), int64. Position p of a chunk's request is in page `tables[chunk, p // PAGE_TOKENS]`.
            Only the entries that hold a key which one of the chunk's queries sees mean anything.
        window: the most keys that a query sees, or 0 for all earlier ones.
    """

    keys: Tensor
    values: Tensor
    tables: Tensor
    window: int


def paged_attention(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    pages: Pages,
    tokens: FlatTokens,
    scale: float,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
) -> Tensor:
    """Stores `k` and `v`, and returns `softmax(q @ keys.T * scale) @ values` over each token's own request.

    Args:
        q: (tokens, heads, key width), in the dtype of the pages, as are the next two. Any of them may be strided.
        k: (tokens, kv_heads, key width). None if another module has stored them.
        v: (tokens, kv_heads, value width). None in that case too, and for a latent.
        softcap: as in `AttentionMask`, and so are `sinks`.

    Returns:
        (tokens, heads, value width).
    """
    splits = _splits(q, pages) if native.supports("paged_attention", q, k, v, *pages[:2], sinks) else 0
    if not splits:
        return paged_attention_reference(q, k, v, pages, tokens, scale, softcap, sinks)
    rows = [None if x is None else with_contiguous_rows(x) for x in (q, k, v)]
    count, heads, width = *q.shape[:2], pages.values.shape[-1]
    out = q.new_empty(count, heads, width)
    partials = q.new_empty(splits, count, heads, width + 2, dtype=torch.float32) if splits > 1 else None
    inputs = *rows, *tokens, pages.tables, None if sinks is None else sinks.float()
    native.launch("paged_attention", inputs, (*pages[:2], out, partials), scale, softcap, pages.window)
    return out


def _splits(q: Tensor, pages: Pages) -> int:
    """Into how many parts a GPU cuts the keys, so that few rows can fill it. Zero if the kernel cannot run there."""
    if q.is_meta or not (kernels := native.required_library(q.device.type)).is_cuda:
        return 1
    splits = kernels.paged_attention_splits(q, pages.tables, *pages[:2], pages.window, q.get_device())
    if not splits:
        native.warn_of_fallback(f"paged attention has no room on this GPU for heads of {q.shape[-1]} in {q.dtype}")
    return splits


def paged_attention_reference(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    pages: Pages,
    tokens: FlatTokens,
    scale: float,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
) -> Tensor:
    """`paged_attention` in PyTorch's operations, which gathers each request's keys and values."""
    own_pages = pages.tables[tokens.chunks, tokens.positions // PAGE_TOKENS]
    for storage, new in ((pages.keys, k), (pages.values, v)):
        if new is not None:
            storage[own_pages, :, tokens.positions % PAGE_TOKENS] = new

    mask = AttentionMask(is_causal=True, window=pages.window, softcap=softcap, sinks=sinks)
    positions = tokens.positions.tolist()
    outputs = []
    for table, (start, stop) in zip(pages.tables, pairwise(tokens.offsets.tolist()), strict=True):
        first = max(0, positions[start] + 1 - pages.window) if pages.window else 0
        seen = torch.arange(first, positions[stop - 1] + 1, device=q.device)
        rows = q[start:stop], *(x[table[seen // PAGE_TOKENS], :, seen % PAGE_TOKENS] for x in pages[:2])
        queries, keys, values = (x.transpose(0, 1)[None] for x in rows)
        outputs.append(attention_reference(queries, keys, values, scale, mask)[0])
    return torch.cat(outputs)


@selfcheck.cases_for("paged_attention")
def _self_check_cases(draw: selfcheck.KernelInputs, length: int) -> Iterator[selfcheck.KernelCase]:
    """A token after `length` others, and a prompt's chunk. The kernel has a variant for each of these widths."""
    entries = length // PAGE_TOKENS + 1
    for key_width, value_width, window, softcap in ((64, 64, 0, 0.0), (128, 128, 20, 2.0), (160, 144, 0, 0.0)):
        is_latent = key_width != value_width
        shapes = (10, 2), (10, 1), (10, 1), (2 * entries, 1, PAGE_TOKENS), (2 * entries, 1, PAGE_TOKENS)
        widths = key_width, key_width, value_width, key_width, value_width
        tensors = [draw.activation(*shape, width).detach() for shape, width in zip(shapes, widths, strict=True)]
        options = {"length": length, "window": window, "softcap": softcap, "is_latent": is_latent}
        fused, reference = (partial(_attend_two_requests, one) for one in (paged_attention, paged_attention_reference))
        yield selfcheck.KernelCase(fused, reference, [*tensors, draw.parameter(2).detach()], options)


def _attend_two_requests(
    attend: Callable[..., Tensor], *tensors: Tensor, length: int, window: int, softcap: float, is_latent: bool
) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v, keys, values, sinks = (x.clone() for x in tensors)
    if is_latent:
        values = keys[..., : values.shape[-1]]
    tables = torch.arange(len(keys), device=q.device).flip(0).view(2, -1)
    places = [0, 1, 10], [0] + [1] * 9, [length, *range(12, 21)]
    tokens = FlatTokens(*(torch.tensor(numbers, device=q.device) for numbers in places))
    out = attend(q, k, None if is_latent else v, Pages(keys, values, tables, window), tokens, 0.125, softcap, sinks)
    return out, keys, values
