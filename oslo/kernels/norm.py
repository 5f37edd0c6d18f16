"""LayerNorm and RMSNorm over the last dimension, alone or with the residual add that comes before them."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from oslo.compat.derivatives import first_order_only
from oslo.kernels import buffers, native, selfcheck
from oslo.kernels.arguments import add_partial_sums, apply, as_rows, checked, new_partial_sums
from oslo.kernels.dropout import bias_dropout_add, bias_dropout_add_reference, seed_for


class Norm(NamedTuple):
    """A norm's parameters and settings.

    LayerNorm is `(x - mean(x)) / sqrt(var(x) + eps) * weight + bias`. RMSNorm is `x / sqrt(mean(x^2) + eps) * weight`.
    """

    weight: Tensor | None  # (features)
    bias: Tensor | None  # (features); LayerNorm only
    eps: float
    is_centered: bool  # True for LayerNorm, False for RMSNorm
    widens: bool = True  # whether RMSNorm's result is promoted to its weight's dtype, as Llama's is


def normalize(x: Tensor, norm: Norm) -> Tensor:
    """Applies the norm to each row: (..., features) -> (..., features)."""
    weight = checked("weight", norm.weight, x.shape[-1:])
    bias = checked("bias", norm.bias, x.shape[-1:])
    if not native.supports("norm", x, weight, bias):
        return normalize_reference(x, norm)
    if _promotes_to_fp32(x, norm):
        x = x.float()
    return apply(_Norm, as_rows(x), weight, bias, None, None, None, norm.eps, norm.is_centered, 0.0)


def add_and_normalize(
    branch: Tensor, branch_bias: Tensor | None, residual: Tensor, p: float, norm: Norm, seed: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`total = dropout(branch + branch_bias, p) + residual`, and its norm, in one pass over memory.

    Args:
        branch: (..., features), the output of attention or of an MLP, before its bias.
        branch_bias: (features).
        residual: (..., features), the residual stream.
        p: the dropout probability; 0 outside training.
        norm: the norm that reads the total.
        seed: fixes the dropout mask. By default it is drawn.

    Returns:
        `normalize(total, norm)` and `total`, both (..., features).
    """
    weight = checked("weight", norm.weight, residual.shape[-1:])
    bias = checked("bias", norm.bias, residual.shape[-1:])
    branch_bias = checked("bias", branch_bias, residual.shape[-1:])
    branch_rows = checked("branch", branch, residual.shape)
    # The kernel writes both results in the residual's dtype.
    keeps_dtype = residual.dtype in (branch.dtype, torch.float32) and not _promotes_to_fp32(residual, norm)
    if not (keeps_dtype and native.supports("norm", residual, branch, branch_bias, weight, bias)):
        total = bias_dropout_add(branch, branch_bias, residual, p, seed)
        return normalize(total, norm), total
    seed = seed_for(p, seed)
    return apply(_Norm, as_rows(residual), weight, bias, branch_rows, branch_bias, seed, norm.eps, norm.is_centered, p)


def normalize_reference(x: Tensor, norm: Norm) -> Tensor:
    """`normalize` in PyTorch's operations."""
    if norm.is_centered:
        weight, bias = norm.weight, norm.bias
        if weight is not None and bias is not None and weight.dtype != bias.dtype:  # a gain that was stored less one
            weight = weight.to(bias.dtype)
        return F.layer_norm(x, x.shape[-1:], weight, bias, norm.eps)
    y = F.rms_norm(x, x.shape[-1:], eps=norm.eps)
    if norm.weight is not None:
        y = norm.weight * y
    return y if norm.widens else y.to(x.dtype)


def add_and_normalize_reference(
    branch: Tensor, branch_bias: Tensor | None, residual: Tensor, p: float, norm: Norm, seed: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`add_and_normalize` in PyTorch's operations."""
    total = bias_dropout_add_reference(branch, branch_bias, residual, p, seed)
    return normalize_reference(total, norm), total


def _promotes_to_fp32(x: Tensor, norm: Norm) -> bool:
    """Whether PyTorch's result would be fp32 though `x` is not. A GPU's autocast runs LayerNorm in fp32."""
    if x.dtype == torch.float32:
        return False
    if norm.is_centered:
        return norm.widens and x.is_cuda and torch.is_autocast_enabled("cuda")
    return norm.widens and norm.weight is not None and norm.weight.dtype != x.dtype


class _Norm(torch.autograd.Function):
    """The norm of `x` or, given a branch, of `total = dropout(branch + branch_bias) + x`, which it returns too."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        branch: Tensor | None,
        branch_bias: Tensor | None,
        seed: Tensor | None,
        eps: float,
        is_centered: bool,
        p: float,
    ) -> Tensor | tuple[Tensor, Tensor]:
        y = buffers.empty(x)
        total = None if branch is None else buffers.empty(x)
        rstd = x.new_empty(x.shape[:-1].numel(), dtype=torch.float32)  # 1 / sqrt(variance + eps), for each row
        mean = torch.empty_like(rstd) if is_centered else None
        native.launch("norm_forward", (x, weight, bias, branch, branch_bias, seed), (y, total, mean, rstd), eps, p)
        ctx.save_for_backward(x if total is None else total, weight, mean, rstd, seed)
        ctx.p = p
        ctx.branch_dtype = None if branch is None else branch.dtype
        return y if total is None else (y, total)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dy: Tensor, dtotal: Tensor | None = None) -> tuple[Tensor | None, ...]:
        norm_input, weight, mean, rstd, seed = ctx.saved_tensors
        _, needs_dweight, needs_dbias, needs_dbranch, needs_dbranch_bias = ctx.needs_input_grad[:5]
        dx = buffers.empty(norm_input)
        dbranch = buffers.empty(norm_input, dtype=ctx.branch_dtype) if ctx.p else None
        sums = [new_partial_sums(norm_input, needed) for needed in (needs_dweight, needs_dbias, needs_dbranch_bias)]
        if dtotal is not None:
            dtotal = as_rows(dtotal)
        inputs = (as_rows(dy), dtotal, norm_input, weight, mean, rstd, seed)
        native.launch("norm_backward", inputs, (dx, dbranch, *sums), ctx.p)

        dweight, dbias, dbranch_bias = map(add_partial_sums, sums)
        if needs_dbranch and not ctx.p:  # without dropout, both terms of the total have the same gradient
            dbranch = dx
        return dx, dweight, dbias, dbranch, dbranch_bias, None, None, None, None


@selfcheck.cases_for("norm")
def _self_check_cases(draw: selfcheck.KernelInputs, features: int) -> Iterator[selfcheck.KernelCase]:
    def rms_norm(function: Callable[..., Tensor], x: Tensor, weight: Tensor) -> Tensor:
        return function(x, Norm(weight, None, 1e-5, is_centered=False))

    def add_and_layer_norm(function: Callable[..., tuple[Tensor, Tensor]], *tensors: Tensor) -> tuple[Tensor, Tensor]:
        branch, branch_bias, residual, weight, bias = tensors
        norm = Norm(weight, bias, 1e-5, is_centered=True)
        return function(branch, branch_bias, residual, 0.25, norm, draw.dropout_seed)

    yield selfcheck.KernelCase(
        partial(rms_norm, normalize),
        partial(rms_norm, normalize_reference),
        [draw.parameter(9, features), draw.parameter(features)],
    )
    terms = [draw.activation(9, features), draw.parameter(features), draw.parameter(9, features)]
    yield selfcheck.KernelCase(
        partial(add_and_layer_norm, add_and_normalize),
        partial(add_and_layer_norm, add_and_normalize_reference),
        [*terms, draw.parameter(features), draw.parameter(features)],
    )
