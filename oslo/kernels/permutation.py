"""Sorts tokens by expert, and adds their results up again.

A pair is a token with one of its `top_k` experts. Between `dispatch` and `combine` each pair has a row, and an expert's
rows lie together. A pair may be skipped, as one for another rank's expert is. If the host does not know how many are,
the last rows are spare. Those hold whatever was in their memory, in both directions, and reach no result.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oslo.compat.derivatives import first_order_only
from oslo.kernels import buffers, native, selfcheck
from oslo.kernels.arguments import apply, as_rows, wide_dtype


class Routes(NamedTuple):
    """Where each pair's row lies."""

    slots: Tensor  # (tokens, top_k): each pair's row, or -1 if it is skipped
    pairs: Tensor  # (rows): each row's pair, as an index into the flattened (tokens, top_k)
    experts: Tensor  # (rows): each row's expert. A spare row has the number of experts
    ends: Tensor  # (experts), int32: where each expert's rows end
    has_spare_rows: bool
    is_on_host: bool  # the host may read `ends`

    @property
    def tokens(self) -> Tensor:
        """(rows): each row's token."""
        return self.pairs // self.slots.shape[1]

    def without_spare_rows(self, x: Tensor) -> Tensor:
        """(rows, features), with zeros in the spare rows and in their gradient."""
        return x.masked_fill((self.experts >= len(self.ends))[:, None], 0) if self.has_spare_rows else x


def has_counts_on_host(x: Tensor) -> bool:
    """Whether reading a tensor's values costs neither a wait nor a break in a graph."""
    return x.is_cpu and not torch.compiler.is_compiling()


def route(expert_ids: Tensor, experts: int, rows: int | None = None) -> Routes:
    """Sorts the pairs by expert.

    Args:
        expert_ids: (tokens, top_k), where `experts` marks a pair that is to be skipped.
        experts: their number.
        rows: how many pairs are not skipped, if the caller knows.
    """
    device = expert_ids.device
    sorted_ids, pairs = expert_ids.flatten().long().sort(stable=True)
    ends = torch.searchsorted(sorted_ids, torch.arange(experts, device=device), right=True, out_int32=True)
    places = torch.arange(len(pairs), device=device).masked_fill(sorted_ids >= experts, -1)
    slots = torch.empty_like(pairs).scatter(0, pairs, places).view(expert_ids.shape)
    is_on_host = has_counts_on_host(expert_ids)
    if is_on_host and rows is None:
        rows = int(ends[-1])
    return Routes(slots, pairs[:rows], sorted_ids[:rows], ends, rows is None, is_on_host)


def dispatch(x: Tensor, routes: Routes, use_native: bool = True) -> Tensor:
    """Gives each pair a copy of its token: (tokens, hidden_size) -> (rows, hidden_size)."""
    if len(x) != len(routes.slots):
        raise ValueError(f"There are {len(x)} tokens, and experts are chosen for {len(routes.slots)}.")
    if use_native and native.supports("permutation", x):
        return apply(_Dispatch, as_rows(x), routes.slots, len(routes.pairs))
    return routes.without_spare_rows(x.index_select(0, routes.tokens))


def combine(y: Tensor, weights: Tensor | None, routes: Routes, use_native: bool = True) -> Tensor:
    """Each token's weighted sum of its rows.

    y: (rows, hidden_size); weights: (tokens, top_k), or None for ones -> (tokens, hidden_size).
    """
    if len(y) != len(routes.pairs) or (weights is not None and weights.shape != routes.slots.shape):
        raise ValueError(f"The rows or their weights are not those of {tuple(routes.slots.shape)} choices of experts.")
    if use_native and native.supports("permutation", y):
        return apply(_Combine, as_rows(y), None if weights is None else weights.float().contiguous(), routes.slots)
    terms = routes.without_spare_rows(y).to(wide_dtype(y))
    if weights is not None:
        terms = terms * weights.flatten()[routes.pairs, None].to(terms.dtype)
    return terms.new_zeros(len(routes.slots), y.shape[1]).index_add(0, routes.tokens, terms).to(y.dtype)


def _spread(
    x: Tensor, slots: Tensor, rows: int, weights: Tensor | None = None, others: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """Also gives each pair the dot product of its token and its row of `others`."""
    spread = buffers.empty(x, (rows, x.shape[1]))
    dots = None if others is None else buffers.empty(x, slots.shape, torch.float32)
    native.launch("spread_rows", (as_rows(x), slots, weights, others), (spread, dots))
    return spread, dots


def _combined(y: Tensor, slots: Tensor, weights: Tensor | None = None) -> Tensor:
    total = buffers.empty(y, (len(slots), y.shape[1]))
    native.launch("combine_rows", (as_rows(y), slots, weights), (total,))
    return total


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, slots: Tensor, rows: int) -> Tensor:
        ctx.save_for_backward(slots)
        return _spread(x, slots, rows)[0]

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        return _combined(dy, *ctx.saved_tensors), None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, weights: Tensor | None, slots: Tensor) -> Tensor:
        # Checkpointing computes a block again only as far as its last saved tensor. So the slots are not saved as one,
        # and the experts' results need not travel again.
        ctx.save_for_backward(y if ctx.needs_input_grad[1] else None, weights)
        ctx.slots = slots
        ctx.rows = len(y)
        return _combined(y, slots, weights)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        y, weights = ctx.saved_tensors
        return *_spread(dout, ctx.slots, ctx.rows, weights, y), None


@selfcheck.cases_for("permutation")
def _self_check_cases(draw: selfcheck.KernelInputs, hidden_size: int) -> Iterator[selfcheck.KernelCase]:
    def there_and_back(use_native: bool, x: Tensor, weights: Tensor, expert_ids: Tensor) -> Tensor:
        routes = route(expert_ids, 4)
        return combine(dispatch(x, routes, use_native) * (routes.experts[:, None] + 1), weights, routes, use_native)

    tensors = [draw.activation(9, hidden_size), draw.parameter(9, 3), draw.integers(5, 9, 3)]
    yield selfcheck.KernelCase(partial(there_and_back, True), partial(there_and_back, False), tensors)
