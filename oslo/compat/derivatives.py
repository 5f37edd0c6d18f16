"""Backward passes that are written by hand. They record no graph, and so refuse second derivatives."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

TensorMap = Callable[[Tensor], Tensor]


def first_order_only(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates the `backward` of an autograd function, so that `create_graph=True` raises.

    torch's `once_differentiable` defers its error to a node that `torch.autograd.grad` may never visit, and a gradient
    penalty then loses its second-order term without a word.
    """

    @functools.wraps(backward)
    def checked(ctx: Any, *grads: Any) -> Any:
        # Within a backward pass, autograd is enabled only by `create_graph=True`.
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            raise RuntimeError(
                "A fused or sharded model has no second derivative, which create_graph=True asks for. "
                "Call model.unfuse(), and use replicas in place of tensor ranks and stages."
            )
        return backward(ctx, *grads)

    return checked


def with_backward(x: Tensor, on_value: TensorMap, on_gradient: TensorMap) -> Tensor:
    """`on_value(x)`, whose backward pass is `on_gradient`: a collective and its reverse, for example."""
    return _WithBackward.apply(x, on_value, on_gradient)


class _WithBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, on_value: TensorMap, on_gradient: TensorMap) -> Tensor:
        ctx.on_gradient = on_gradient
        return on_value(x)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.on_gradient(grad), None, None
