"""Bias + activation, optionally gated (SwiGLU, GeGLU), and optionally with the product that follows it."""

from collections.abc import Callable
from enum import IntEnum
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from oslo.compat.derivatives import first_order_only
from oslo.kernels import buffers, native
from oslo.kernels.arguments import apply, autocast_dtype, by_rows, checked, partial_sums, summed
from oslo.kernels.linear import linear, project, weight_gradient
from oslo.kernels.postponed import weight_gradients


class Activation(IntEnum):
    """Numbered as in csrc/common/formulas.h."""

    GELU = 0
    GELU_TANH = 1
    SILU = 2
    RELU = 3


_FUNCTIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.GELU: F.gelu,
    Activation.GELU_TANH: partial(F.gelu, approximate="tanh"),
    Activation.SILU: F.silu,
    Activation.RELU: F.relu,
}


def bias_activation_reference(
    x: Tensor, bias: Tensor | None, kind: Activation, is_gated: bool = False, weight: Tensor | None = None
) -> Tensor:
    x, up = x.tensor_split(2, dim=-1) if is_gated else (x, None)
    y = _FUNCTIONS[kind](x if bias is None else x + bias.to(x.dtype))
    y = y if up is None else y * up
    return y if weight is None else F.linear(y, weight)


class _BiasActivation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, weight: Tensor | None, kind: int, width: int) -> Tensor:
        y = buffers.empty(x, (*x.shape[:-1], width))
        native.launch("activation_forward", (x, bias), (y,), kind)
        ctx.save_for_backward(x, bias, weight)
        ctx.kind = kind
        return y if weight is None else project(y, weight)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        x, bias, weight = ctx.saved_tensors
        dy = by_rows(dout) if weight is None else project(dout, weight.t())
        dx, dbias = buffers.empty(x), partial_sums(dy, ctx.needs_input_grad[1])
        y = buffers.empty(dy) if ctx.needs_input_grad[2] else None
        native.launch("activation_backward", (dy, x, bias), (dx, dbias, y), ctx.kind)
        (dweight,) = [None] if y is None else weight_gradients([weight], lambda: [weight_gradient(dout, y, weight)])
        return dx, summed(dbias), dweight, None, None


def bias_activation(
    x: Tensor, bias: Tensor | None, kind: Activation, is_gated: bool = False, weight: Tensor | None = None
) -> Tensor:
    """`activation(x + bias)`. x: (..., width); bias: (width).

    If gated, x is (..., 2 * width), and its second half multiplies the result. Given a weight (outputs, width), the
    result goes through it, and is not kept for the backward pass.
    """
    width = x.shape[-1] // 2 if is_gated else x.shape[-1]
    if is_gated and x.shape[-1] % 2:
        raise ValueError(f"A gated activation needs two halves, but its input is {x.shape[-1]} wide.")
    bias = checked("bias", bias, (width,))
    if not native.supports("activation", x, bias, weight):
        return bias_activation_reference(x, bias, kind, is_gated, weight)
    if weight is not None:
        dtype = autocast_dtype(x)
        if not torch.is_grad_enabled() or dtype not in (None, x.dtype):
            return linear(apply(_BiasActivation, by_rows(x), bias, None, int(kind), width), [weight])
        weight = weight.to(dtype or weight.dtype)
    return apply(_BiasActivation, by_rows(x), bias, weight, int(kind), width)
