"""LayerNorm and RMSNorm over the last dimension, alone or with the residual add that comes before them."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from oslo.compat.derivatives import first_order_only
from oslo.kernels import buffers, native
from oslo.kernels.arguments import apply, by_rows, checked, partial_sums, summed
from oslo.kernels.dropout import bias_dropout_add, bias_dropout_add_reference, seed_for


class Norm(NamedTuple):
    """weight and bias: (width). RMSNorm is not centered, and has no bias."""

    weight: Tensor | None
    bias: Tensor | None
    eps: float
    is_centered: bool
    widens: bool = True  # an RMSNorm's result to its weight's dtype


def normalize_reference(x: Tensor, norm: Norm) -> Tensor:
    if norm.is_centered:
        return F.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.eps)
    y = F.rms_norm(x, x.shape[-1:], eps=norm.eps)
    y = y if norm.weight is None else norm.weight * y
    return y if norm.widens else y.to(x.dtype)


def add_and_normalize_reference(
    branch: Tensor, bias: Tensor | None, residual: Tensor, p: float, norm: Norm, seed: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    total = bias_dropout_add_reference(branch, bias, residual, p, seed)
    return normalize_reference(total, norm), total


class _Norm(torch.autograd.Function):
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
        y, total = buffers.empty(x), None if branch is None else buffers.empty(x)
        rstd = x.new_empty(x.shape[:-1].numel(), dtype=torch.float32)
        mean = torch.empty_like(rstd) if is_centered else None
        native.launch("norm_forward", (x, weight, bias, branch, branch_bias, seed), (y, total, mean, rstd), eps, p)
        ctx.save_for_backward(x if total is None else total, weight, mean, rstd, seed)
        ctx.p, ctx.branch_dtype = p, None if branch is None else branch.dtype
        return y if total is None else (y, total)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dy: Tensor, dtotal: Tensor | None = None) -> tuple[Tensor | None, ...]:
        (x, *saved), needs = ctx.saved_tensors, ctx.needs_input_grad
        dx, dbranch = buffers.empty(x), buffers.empty(x, dtype=ctx.branch_dtype) if ctx.p else None
        sums = [partial_sums(x, needs[index]) for index in (1, 2, 4)]
        grads = by_rows(dy), None if dtotal is None else by_rows(dtotal)
        native.launch("norm_backward", (*grads, x, *saved), (dx, dbranch, *sums), ctx.p)
        dweight, dbias, dbranch_bias = map(summed, sums)
        dbranch = dx if dbranch is None and needs[3] else dbranch
        return dx, dweight, dbias, dbranch, dbranch_bias, None, None, None, None


def _parameters(x: Tensor, norm: Norm) -> tuple[Tensor | None, Tensor | None]:
    return checked("weight", norm.weight, x.shape[-1:]), checked("bias", norm.bias, x.shape[-1:])


def _widens(x: Tensor, norm: Norm) -> bool:
    """Whether PyTorch's result would be fp32 though `x` is not. A GPU's autocast runs LayerNorm in fp32."""
    if x.dtype == torch.float32:
        return False
    if norm.is_centered:
        return x.is_cuda and torch.is_autocast_enabled("cuda")
    return norm.widens and norm.weight is not None and norm.weight.dtype != x.dtype


def normalize(x: Tensor, norm: Norm) -> Tensor:
    """x: (..., width)."""
    weight, bias = _parameters(x, norm)
    if not native.supports("norm", x, weight, bias):
        return normalize_reference(x, norm)
    x = x.float() if _widens(x, norm) else x
    return apply(_Norm, by_rows(x), weight, bias, None, None, None, norm.eps, norm.is_centered, 0.0)


def add_and_normalize(
    branch: Tensor, bias: Tensor | None, residual: Tensor, p: float, norm: Norm, seed: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`normalize(total)` and `total = dropout(branch + bias) + residual`. Both inputs: (..., width); bias: (width)."""
    parameters, bias = _parameters(residual, norm), checked("bias", bias, residual.shape[-1:])
    added = checked("branch", branch, residual.shape)
    has_kernel = residual.dtype in (branch.dtype, torch.float32) and not _widens(residual, norm)
    if not (has_kernel and native.supports("norm", residual, branch, bias, *parameters)):
        total = bias_dropout_add(branch, bias, residual, p, seed)
        return normalize(total, norm), total
    return apply(_Norm, by_rows(residual), *parameters, added, bias, seed_for(p, seed), norm.eps, norm.is_centered, p)
