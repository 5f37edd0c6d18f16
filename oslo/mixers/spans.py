"""Goes through rows document by document, and through a document a few queries at a time.

What runs for each calls no module: replicas differ in their documents, and ZeRO 3 needs the same calls on all.
"""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from oslo.mixers.rows import Rows

TILE = 256  # queries whose mask, and whose scores if they are stored, exist at one time


class Span(NamedTuple):
    """One packed document, or all the rows if none is packed."""

    rows: slice
    tokens: range
    groups: range  # of its tokens. Each document starts a new one


def spans_of(rows: Rows, length: int, group_size: int = 1) -> list[list[Span]]:
    """A list for each packed row, or one for all the rows."""
    if rows.documents is None:
        return [[Span(slice(None), range(length), range(-(-length // group_size)))]]
    spans = []
    for index, documents in enumerate(rows.documents):
        edges = list(accumulate((-(-len(tokens) // group_size) for tokens in documents), initial=0))
        groups = map(range, edges, edges[1:])
        spans.append([Span(slice(index, index + 1), *pair) for pair in zip(documents, groups, strict=True)])
    return spans


def by_documents(compute: Callable[..., Tensor], spans: list[list[Span]], own: range, *tensors: Tensor) -> Tensor:
    """Joins `compute(span, its tokens among the own ones, *the tensors' parts for those)`.

    The tensors and the result are (batch, the own tokens, ...).
    """
    outputs = []
    for row, *of_row in zip(spans, *(x.chunk(len(spans)) for x in tensors), strict=True):
        shares = [(span, range(max(span.tokens.start, own.start), min(span.tokens.stop, own.stop))) for span in row]
        shares = [(span, tokens) for span, tokens in shares if tokens]
        parts = zip(*(x.split([len(tokens) for _, tokens in shares], dim=1) for x in of_row), strict=True)
        outputs.append(_joined([compute(*share, *part) for share, part in zip(shares, parts, strict=True)], dim=1))
    return _joined(outputs, dim=0)


def by_tiles(compute: Callable[..., Tensor], span: Span, tokens: range, *tensors: Tensor) -> Tensor:
    """Likewise for some tokens of one document. Of several tiles, the backward pass computes each again."""
    if len(tokens) <= TILE:
        return compute(span, tokens, *tensors)
    outputs = []
    for index, parts in enumerate(zip(*(x.split(TILE, dim=1) for x in tensors), strict=True)):
        tile = partial(compute, span, tokens[index * TILE : (index + 1) * TILE])
        outputs.append(checkpoint(tile, *parts, use_reentrant=False) if torch.is_grad_enabled() else tile(*parts))
    return torch.cat(outputs, dim=1)


def _joined(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=dim)


def places_in_documents(rows: Rows, batch: int, length: int, device: torch.device) -> Tensor:
    """(batch, length): how many tokens of its own document come before each token. -1 for padding."""
    if rows.is_token is not None:
        return rows.is_token.cumsum(1) * rows.is_token - 1
    places = torch.arange(length, device=device).expand(batch, -1)
    return places if rows.starts is None else places - (places * rows.starts).cummax(1).values
