"""Bias + dropout + residual: `dropout(x + bias) + residual`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from oslo.compat.derivatives import first_order_only
from oslo.kernels import buffers, native
from oslo.kernels.arguments import apply, by_rows, checked, partial_sums, summed


def seed_for(p: float, seed: Tensor | None = None) -> Tensor | None:
    """From the CPU's generator, so that `torch.manual_seed` and gradient checkpointing govern it and no GPU waits."""
    if not 0 <= p <= 1:
        raise ValueError(f"The dropout probability must be between 0 and 1, not {p}.")
    if not p:
        return None
    return torch.randint(2**62, (), device="cpu") if seed is None else seed.to("cpu", torch.int64).view(())


def kept_reference(shape: tuple[int, ...], p: float, seed: int) -> Tensor:
    """Which elements the kernels keep: the generator of csrc/common/random.h."""
    keys = []
    for row in range(torch.Size(shape[:-1]).numel()):
        key = (seed + (row + 1) * 0x9E3779B97F4A7C15) % 2**64
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            key = (key ^ key >> shift) * factor % 2**64
        keys.append(divmod(key, 2**32))
    high, low = torch.tensor(keys, dtype=torch.int64, device="cpu").view(-1, 2, 1).unbind(1)

    def scramble(words: Tensor) -> Tensor:
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
            words = (words ^ words >> shift) * factor & 0xFFFFFFFF
        return words

    draws = scramble(scramble(torch.arange(shape[-1], device="cpu") + low & 0xFFFFFFFF) ^ high)
    return (draws >= int(p * 2**32)).view(shape)


def dropout_reference(x: Tensor, p: float, seed: Tensor | None = None) -> Tensor:
    """With a seed, it drops what the kernels would."""
    if seed is None or p in (0, 1):
        return F.dropout(x, p)
    return x * kept_reference(x.shape, p, int(seed)).to(x.device) / (1 - p)


def bias_dropout_add_reference(
    x: Tensor, bias: Tensor | None, residual: Tensor | None, p: float, seed: Tensor | None = None
) -> Tensor:
    y = x if bias is None else x + bias.to(x.dtype)
    y = dropout_reference(y, p, seed) if p else y
    return y if residual is None else y + residual


class _BiasDropoutAdd(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor | None, residual: Tensor | None, seed: Tensor | None, p: float
    ) -> Tensor:
        y = buffers.empty(x if residual is None else residual)
        native.launch("dropout_forward", (x, bias, residual, seed), (y,), p)
        ctx.save_for_backward(seed)
        ctx.p, ctx.dtype = p, x.dtype
        return y

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        dy = by_rows(dy)
        dx = buffers.empty(dy, dtype=ctx.dtype) if ctx.p else None  # without dropout it is `dy` itself
        dbias = partial_sums(dy, ctx.needs_input_grad[1])
        if dx is not None or dbias is not None:
            native.launch("dropout_backward", (dy, *ctx.saved_tensors), (dx, dbias), ctx.p)
        return dy if dx is None else dx, summed(dbias), dy if ctx.needs_input_grad[2] else None, None, None


def bias_dropout_add(
    x: Tensor, bias: Tensor | None, residual: Tensor | None, p: float, seed: Tensor | None = None
) -> Tensor:
    """x and residual: (..., width); bias: (width). Pass p=0 outside training."""
    bias, residual = checked("bias", bias, x.shape[-1:]), checked("residual", residual, x.shape)
    if (bias is None and not p) or not native.supports("dropout", x, bias, residual):
        return bias_dropout_add_reference(x, bias, residual, p, seed)  # the first case leaves nothing to fuse
    if residual is not None and residual.dtype != x.dtype:
        residual = residual.float()
    return apply(_BiasDropoutAdd, by_rows(x), bias, residual, seed_for(p, seed), p)
