"""The all-to-all that context ranks and expert ranks exchange tokens by, and the scale of their gradients.

Every engine takes the mean of the ranks' gradients. Where ranks divide one batch's work, their sum is wanted, so the
gradient is multiplied by their number where it enters that work, and divided again where it leaves.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from oslo.compat.derivatives import first_order_only
from oslo.distributed.axis import Axis


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sent: list[int], received: list[int], axis: Axis) -> Tensor:
        ctx.way_back = (received, sent, axis)
        result = x.new_empty(sum(received), *x.shape[1:])
        dist.all_to_all_single(result, x.contiguous(), received, sent, group=axis.group)
        return result

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _AllToAll.apply(grad, *ctx.way_back), None, None, None


def all_to_all(x: Tensor, sent: list[int], received: list[int], axis: Axis) -> Tensor:
    """(sum(sent), ...) -> (sum(received), ...). Rank r gets the next `sent[r]` rows, and gives `received[r]`."""
    return _AllToAll.apply(x, sent, received, axis)


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return x.detach()  # and not a view, which the caller could not change in place

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.factor, None


def scale_gradient(x: Tensor, factor: float) -> Tensor:
    """The identity, whose backward pass multiplies by `factor`."""
    return _ScaleGradient.apply(x, factor) if x.requires_grad else x
