"""Bias + dropout + residual.

The kernels store no mask. Whether an element is kept is a hash of (seed, row, column), which the backward pass
computes again.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from oslo.compat.derivatives import first_order_only
from oslo.kernels import buffers, native, selfcheck
from oslo.kernels.arguments import add_partial_sums, apply, as_rows, checked, new_partial_sums


def bias_dropout_add(
    x: Tensor, bias: Tensor | None, residual: Tensor | None, p: float, seed: Tensor | None = None
) -> Tensor:
    """`dropout(x + bias, p) + residual`.

    Args:
        x: (..., features).
        bias: (features).
        residual: as `x`. Under autocast it is in fp32, and so is the result.
        p: the dropout probability; 0 outside training.
        seed: fixes the dropout mask. By default it is drawn.

    Returns:
        (..., features).
    """
    bias = checked("bias", bias, x.shape[-1:])
    residual = checked("residual", residual, x.shape)
    widens = residual is not None and x.dtype != residual.dtype == torch.float32  # for which a CPU would copy `x`
    has_nothing_to_fuse = bias is None and not p and not (widens and x.is_cpu)
    if has_nothing_to_fuse or not native.supports("dropout", x, bias, residual):
        return bias_dropout_add_reference(x, bias, residual, p, seed)
    if residual is not None and residual.dtype != x.dtype:
        residual = residual.float()
    return apply(_BiasDropoutAdd, as_rows(x), bias, residual, seed_for(p, seed), p)


def bias_dropout_add_reference(
    x: Tensor, bias: Tensor | None, residual: Tensor | None, p: float, seed: Tensor | None = None
) -> Tensor:
    """`bias_dropout_add` in PyTorch's operations."""
    if bias is not None:
        x = x + bias.to(x.dtype)
    if p:
        x = dropout_reference(x, p, seed)
    return x if residual is None else x + residual


def seed_for(p: float, seed: Tensor | None = None) -> Tensor | None:
    """The seed of a kernel's dropout mask, as a scalar on the CPU: `seed` if given, or a new one. None if `p` is 0.

    It comes from the CPU's generator, so `torch.manual_seed` and gradient checkpointing govern it, and no GPU waits.
    """
    if not 0 <= p <= 1:
        raise ValueError(f"The dropout probability must be between 0 and 1, not {p}.")
    if not p:
        return None
    return torch.randint(2**62, (), device="cpu") if seed is None else seed.to("cpu", torch.int64).view(())


def dropout_reference(x: Tensor, p: float, seed: Tensor | None = None) -> Tensor:
    """`F.dropout`. Given a seed, it drops the elements that the kernels drop with that seed."""
    if seed is None or p in (0, 1):
        return F.dropout(x, p)
    return x * _keep_mask(x.shape, p, int(seed)).to(x.device) / (1 - p)


def _keep_mask(shape: torch.Size, p: float, seed: int) -> Tensor:
    """Which elements the kernels keep: the generator of csrc/common/random.h."""
    row_keys = [divmod(_splitmix64(seed, row), 2**32) for row in range(shape[:-1].numel())]
    high, low = torch.tensor(row_keys, dtype=torch.int64, device="cpu").view(-1, 2, 1).unbind(1)  # each (rows, 1)
    columns = torch.arange(shape[-1], device="cpu")
    draws = _fmix32(_fmix32((columns + low) & 0xFFFFFFFF) ^ high)
    return (draws >= int(p * 2**32)).view(shape)


def _splitmix64(seed: int, index: int) -> int:
    """The 64-bit number at that index in SplitMix64's sequence."""
    z = (seed + (index + 1) * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB % 2**64
    return z ^ (z >> 31)


def _fmix32(words: Tensor) -> Tensor:
    """MurmurHash3's finaliser, on 32-bit words that are held in int64."""
    words = ((words ^ (words >> 16)) * 0x85EBCA6B) & 0xFFFFFFFF
    words = ((words ^ (words >> 13)) * 0xC2B2AE35) & 0xFFFFFFFF
    return words ^ (words >> 16)


class _BiasDropoutAdd(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor | None, residual: Tensor | None, seed: Tensor | None, p: float
    ) -> Tensor:
        y = buffers.empty(x if residual is None else residual)
        native.launch("dropout_forward", (x, bias, residual, seed), (y,), p)
        ctx.save_for_backward(seed)
        ctx.p = p
        ctx.x_dtype = x.dtype
        return y

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        _, needs_dbias, needs_dresidual = ctx.needs_input_grad[:3]
        dy = as_rows(dy)
        dx = buffers.empty(dy, dtype=ctx.x_dtype) if ctx.p else None
        dbias_sums = new_partial_sums(dy, needs_dbias)
        if ctx.p or needs_dbias:
            (seed,) = ctx.saved_tensors
            native.launch("dropout_backward", (dy, seed), (dx, dbias_sums), ctx.p)
        if not ctx.p:
            dx = dy
        dresidual = dy if needs_dresidual else None
        return dx, add_partial_sums(dbias_sums), dresidual, None, None


@selfcheck.cases_for("dropout")
def _self_check_cases(draw: selfcheck.KernelInputs, features: int) -> Iterator[selfcheck.KernelCase]:
    x = draw.activation(9, features)
    bias = draw.parameter(features)
    residual = draw.parameter(9, features)
    options = {"p": 0.25, "seed": draw.dropout_seed}
    yield selfcheck.KernelCase(bias_dropout_add, bias_dropout_add_reference, [x, bias, residual], options)
