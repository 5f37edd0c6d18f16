"""Causal attention for a flat batch over a paged cache, as in PagedAttention (Kwon et al., 2023).

A flat batch is one row of tokens: a chunk from each of several requests, with no padding. Keys and values are read
where the cache keeps them, so requests of very different lengths cost no more together than apart.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from oslo.kernels import native
from oslo.kernels.arguments import with_contiguous_rows
from oslo.kernels.attention import attention_reference
from oslo.kernels.attention_mask import AttentionMask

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
    if not q.is_cpu or not native.supports("attention", q, k, v, pages.keys, pages.values, sinks):
        return paged_attention_reference(q, k, v, pages, tokens, scale, softcap, sinks)
    rows = [None if x is None else with_contiguous_rows(x) for x in (q, k, v)]
    out = q.new_empty(*q.shape[:2], pages.values.shape[-1])
    inputs = *rows, *tokens, pages.tables, None if sinks is None else sinks.float()
    native.launch("paged_attention", inputs, (pages.keys, pages.values, out, None), scale, softcap, pages.window)
    return out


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
