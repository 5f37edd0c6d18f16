"""Bias + activation, optionally gated (SwiGLU, GeGLU), and optionally with the down projection that follows it."""

from collections.abc import Callable, Iterator
from enum import IntEnum
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from oslo.compat.derivatives import first_order_only
from oslo.kernels import buffers, native, selfcheck
from oslo.kernels.arguments import add_partial_sums, apply, as_rows, autocast_dtype, checked, new_partial_sums
from oslo.kernels.int8 import Int8Weight
from oslo.kernels.linear import linear, project, weight_gradient
from oslo.kernels.postponed import weight_gradients
from oslo.kernels.weight_casts import cast_weight


class Activation(IntEnum):
    """The functions that have a kernel, numbered as in csrc/common/formulas.h."""

    GELU = 0
    GELU_TANH = 1
    SILU = 2
    RELU = 3
    RELU_SQUARED = 4


_FUNCTIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.GELU: F.gelu,
    Activation.GELU_TANH: partial(F.gelu, approximate="tanh"),
    Activation.SILU: F.silu,
    Activation.RELU: F.relu,
    Activation.RELU_SQUARED: lambda x: F.relu(x).square(),
}


def bias_activation(
    x: Tensor, bias: Tensor | None, kind: Activation, is_gated: bool = False, weight: Tensor | None = None
) -> Tensor:
    """`y = activation(x + bias)`, or if gated `y = activation(gate + bias) * up`, where `x = cat([gate, up], -1)`.

    Args:
        x: (..., intermediate_size), or if gated (..., 2 * intermediate_size).
        bias: (intermediate_size).
        kind: the activation.
        is_gated: whether the second half of `x` multiplies the result.
        weight: (hidden_size, intermediate_size), the down projection. With it, the backward pass computes `y` again
            instead of keeping it.

    Returns:
        y: (..., intermediate_size). Given a weight, `y @ weight.T`: (..., hidden_size).
    """
    if is_gated and x.shape[-1] % 2:
        raise ValueError(f"A gated activation needs two halves, but its input is {x.shape[-1]} wide.")
    intermediate_size = x.shape[-1] // 2 if is_gated else x.shape[-1]
    bias = checked("bias", bias, (intermediate_size,))
    if isinstance(weight, Int8Weight):
        return linear(bias_activation(x, bias, kind, is_gated), [weight])
    if not native.supports("activation", x, bias, weight):
        return bias_activation_reference(x, bias, kind, is_gated, weight)

    if weight is not None:
        dtype = autocast_dtype(x)
        # `linear` has the quick paths for decoding, and casts an input that is not yet in autocast's dtype.
        if not torch.is_grad_enabled() or dtype not in (None, x.dtype):
            y = apply(_BiasActivation, as_rows(x), bias, None, int(kind), intermediate_size)
            return linear(y, [weight])
        weight = cast_weight(weight, dtype or weight.dtype)
    return apply(_BiasActivation, as_rows(x), bias, weight, int(kind), intermediate_size)


def bias_activation_reference(
    x: Tensor, bias: Tensor | None, kind: Activation, is_gated: bool = False, weight: Tensor | None = None
) -> Tensor:
    """`bias_activation` in PyTorch's operations."""
    up = None
    if is_gated:
        x, up = x.tensor_split(2, dim=-1)
    if bias is not None:
        x = x + bias.to(x.dtype)
    y = _FUNCTIONS[kind](x)
    if up is not None:
        y = y * up
    return y if weight is None else F.linear(y, weight)


class _BiasActivation(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor | None, weight: Tensor | None, kind: int, intermediate_size: int
    ) -> Tensor:
        y = buffers.empty(x, (*x.shape[:-1], intermediate_size))  # the kernel gates if `x` is twice as long
        native.launch("activation_forward", (x, bias), (y,), kind)
        ctx.save_for_backward(x, bias, weight)
        ctx.kind = kind
        return y if weight is None else project(y, weight)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        x, bias, weight = ctx.saved_tensors
        _, needs_dbias, needs_dweight = ctx.needs_input_grad[:3]
        dy = as_rows(dout) if weight is None else project(dout, weight.t())
        dx = buffers.empty(x)
        dbias_sums = new_partial_sums(dy, needs_dbias)
        y = buffers.empty(dy) if needs_dweight else None  # the kernel computes it again as it goes
        native.launch("activation_backward", (dy, x, bias), (dx, dbias_sums, y), ctx.kind)

        dweight = None
        if y is not None:
            (dweight,) = weight_gradients([weight], lambda: [weight_gradient(dout, y, weight)])
        return dx, add_partial_sums(dbias_sums), dweight, None, None


@selfcheck.cases_for("activation")
def _self_check_cases(draw: selfcheck.KernelInputs, intermediate_size: int) -> Iterator[selfcheck.KernelCase]:
    for kind in Activation:
        for is_gated in (False, True):
            x = draw.activation(9, 2 * intermediate_size if is_gated else intermediate_size)
            bias = draw.parameter(intermediate_size)
            options = {"kind": kind, "is_gated": is_gated}
            yield selfcheck.KernelCase(bias_activation, bias_activation_reference, [x, bias], options)
