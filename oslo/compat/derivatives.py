"""Refuses second derivatives through backward passes that record no graph."""

import functools
from collections.abc import Callable
from typing import Any

import torch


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
