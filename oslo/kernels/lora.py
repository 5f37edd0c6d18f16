"""LoRA's second product, added in place to the output of the layers that it adapts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oslo.compat.derivatives import first_order_only
from oslo.kernels import buffers
from oslo.kernels.arguments import apply
from oslo.kernels.linear import weight_gradient
from oslo.kernels.matmul import matmul


class _Place(NamedTuple):
    """The columns of `h` that one update reads, and those of `y` that it adds to."""

    of_h: slice
    of_y: slice


def add_low_rank(y: Tensor, h: Tensor, matrices: Sequence[Tensor], starts: Sequence[int]) -> Tensor:
    """`y[..., start : start + len(b)] += its part of h @ b.T`, for each matrix b. Nothing else may have read `y`.

    Args:
        y: (..., out_features), contiguous.
        h: (..., the sum of the ranks): the input after each update's first matrix, side by side.
        matrices: each (its out_features, its rank), and scaled already.
        starts: the first column of `y` that each adds to.

    Returns:
        The sum, in the memory of `y` unless a graph is being compiled.
    """
    places = []
    first = 0
    for b, start in zip(matrices, starts, strict=True):
        places.append(_Place(slice(first, first + b.shape[1]), slice(start, start + b.shape[0])))
        first += b.shape[1]
    if torch.compiler.is_compiling():
        for b, place in zip(matrices, places, strict=True):
            padding = (place.of_y.start, y.shape[-1] - place.of_y.stop)
            y = y + torch.nn.functional.pad(h[..., place.of_h] @ b.t(), padding)
        return y
    return apply(_AddLowRank, y, h, places, *matrices)


class _AddLowRank(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, h: Tensor, places: list[_Place], *matrices: Tensor) -> Tensor:
        y_2d, h_2d = y.view(-1, y.shape[-1]), h.reshape(-1, h.shape[-1])
        for b, place in zip(matrices, places, strict=True):
            matmul(h_2d[:, place.of_h], b, y_2d[:, place.of_y], adds=True)
        ctx.save_for_backward(h, *matrices)
        ctx.mark_dirty(y)
        ctx.places = places
        return y

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        h, *matrices = ctx.saved_tensors
        dy = dy.contiguous()
        dh = buffers.empty(h)
        dy_2d, h_2d, dh_2d = (tensor.view(-1, tensor.shape[-1]) for tensor in (dy, h.contiguous(), dh))
        dmatrices = []
        for b, place, is_needed in zip(matrices, ctx.places, ctx.needs_input_grad[3:], strict=True):
            matmul(dy_2d[:, place.of_y], b.t(), dh_2d[:, place.of_h])
            dmatrices.append(weight_gradient(dy_2d[:, place.of_y], h_2d[:, place.of_h], b) if is_needed else None)
        return dy, dh, None, *dmatrices
