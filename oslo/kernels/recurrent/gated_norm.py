"""RMSNorm over groups of features, with a gate before or after it."""

from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from oslo.compat.derivatives import first_order_only
from oslo.kernels import buffers, native
from oslo.kernels.arguments import add_partial_sums, apply, new_partial_sums, with_contiguous_rows
from oslo.kernels.recurrent.backends import Backend, backend_for, falls_back, in_one_dtype
from oslo.kernels.recurrent.checks import check_shape
from oslo.kernels.recurrent.chunks import widened

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"silu": F.silu, "sigmoid": torch.sigmoid}


def gated_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor,
    eps: float,
    *,
    group_size: int,
    gates_first: bool,
    activation: Literal["silu", "sigmoid"],
    is_native: bool = True,
) -> Tensor:
    """`norm(x * activation(gate))` if `gates_first`, as in Mamba-2, and otherwise `norm(x) * activation(gate)`.

    Args:
        x: (..., features).
        gate: the same.
        weight: (features), or (group_size) if the groups share it.
        eps: `norm(x)` is `x / sqrt(mean(x^2) + eps) * weight`, with the mean over a group.
        group_size: how many neighbouring features a group has.
        gates_first: whether the gate comes before the norm.
        activation: "silu" or "sigmoid".
        is_native: see the package's docstring.

    Returns:
        A tensor with the shape and dtype of `x`.
    """
    features = x.shape[-1]
    if group_size < 1 or features % group_size:
        raise ValueError(f"group_size must divide the {features} features, but is {group_size}.")
    check_shape("gate", gate, x.shape)
    check_shape("weight", weight, (features,), (group_size,))
    if activation not in _ACTIVATIONS:
        raise ValueError(f"activation must be 'silu' or 'sigmoid', not {activation!r}.")

    backend = backend_for("gated_norm", is_native, x, gate, weight)
    if backend is Backend.NATIVE:
        tensors = in_one_dtype(*(_in_four_dimensions(tensor) for tensor in (x, gate)))
        output = apply(_GatedNorm, *tensors, weight.contiguous(), eps, group_size, gates_first, activation == "silu")
        return output.to(x.dtype)
    if backend is Backend.FLA and _suits_fla(len(weight) == group_size, gates_first, activation):
        from oslo.kernels.recurrent import flash_linear

        return flash_linear.gated_norm(
            x, gate, weight, eps, group_size=group_size, gates_first=gates_first, activation=activation
        )
    return gated_norm_reference(
        x, gate, weight, eps, group_size=group_size, gates_first=gates_first, activation=activation
    )


def gated_norm_reference(
    x: Tensor,
    gate: Tensor,
    weight: Tensor,
    eps: float,
    *,
    group_size: int,
    gates_first: bool,
    activation: Literal["silu", "sigmoid"],
) -> Tensor:
    """`gated_norm` in PyTorch's operations."""
    y, gate, weight = (widened(tensor).unflatten(-1, (-1, group_size)) for tensor in (x, gate, weight))
    gate = _ACTIVATIONS[activation](gate)
    if gates_first:
        y = y * gate
    y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + eps) * weight
    if not gates_first:
        y = y * gate
    return y.flatten(-2).to(x.dtype)


def _suits_fla(shares_weight: bool, gates_first: bool, activation: str) -> bool:
    is_beyond = activation == "sigmoid" and (gates_first or not shares_weight)
    return not falls_back(
        is_beyond, "flash-linear-attention has a sigmoid gate only after a norm whose groups share a weight"
    )


def _in_four_dimensions(x: Tensor) -> Tensor:
    """A kernel follows four strides, so further leading dimensions must be evenly spaced."""
    return x if x.ndim <= 4 else x.contiguous()


class _GatedNorm(torch.autograd.Function):
    """The native kernels, which keep only their inputs."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gate: Tensor, weight: Tensor, eps: float, group_size: int, gates_first: bool, is_silu: bool
    ) -> Tensor:
        output = buffers.empty(x)
        ctx.settings = eps, group_size, gates_first, is_silu
        native.launch("gated_norm_forward", (x, gate, weight), (output,), *ctx.settings)
        ctx.save_for_backward(x, gate, weight)
        return output

    @staticmethod
    @first_order_only
    def backward(ctx: Any, doutput: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, weight = ctx.saved_tensors
        dx, dgate, sums = buffers.empty(x), buffers.empty(x), new_partial_sums(x, ctx.needs_input_grad[2])
        inputs = _in_four_dimensions(with_contiguous_rows(doutput)), x, gate, weight
        native.launch("gated_norm_backward", inputs, (dx, dgate, sums), *ctx.settings)
        dweight = None if sums is None else add_partial_sums(sums.view(-1, len(weight)))
        return dx, dgate, dweight, None, None, None, None
