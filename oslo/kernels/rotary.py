"""Rotary position embeddings: half or interleaved pairs, over all of a head's features or the first of them."""

from typing import Any

import torch
from torch import Tensor

from oslo.compat.derivatives import first_order_only
from oslo.kernels import buffers, native
from oslo.kernels.arguments import apply, with_contiguous_rows


def rotate_reference(x: Tensor, cos: Tensor, sin: Tensor, heads: int, is_interleaved: bool) -> Tensor:
    pairs, axis = cos.shape[-1], -1 if is_interleaved else -2
    a, b = x[:, :, :heads, : 2 * pairs].unflatten(-1, (pairs, 2) if is_interleaved else (2, pairs)).unbind(axis)
    cos, sin = cos[:, :, None], sin[:, :, None]
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], dim=axis).flatten(-2).to(x.dtype)
    return torch.cat([torch.cat([turned, x[:, :, :heads, 2 * pairs :]], dim=-1), x[:, :, heads:]], dim=2)


def _turned(x: Tensor, cos: Tensor, sin: Tensor, *settings: int) -> Tensor:
    y = buffers.empty(x)
    native.launch("rotary", (with_contiguous_rows(x), cos, sin), (y,), *settings)
    return y


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, heads: int, is_interleaved: bool) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.settings = heads, is_interleaved
        return _turned(x, cos, sin, heads, is_interleaved, False)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _turned(dy, cos, sin, *ctx.settings, True), None, None, None, None


def rotate(x: Tensor, cos: Tensor, sin: Tensor, heads: int, is_interleaved: bool) -> Tensor:
    """Turns the first `heads` heads, so that queries, keys and values can go through side by side.

    x: (batch, length, all heads, width); cos and sin: (batch or 1, length, pairs). A pair is features i and
    i + pairs, or 2i and 2i + 1 if interleaved. Features past the pairs stay as they are.
    """
    batch, length, all_heads, width = x.shape
    fits = cos.ndim == 3 and cos.shape == sin.shape and 2 * cos.shape[2] <= width and 0 <= heads <= all_heads
    if not (fits and cos.shape[0] in (1, batch) and cos.shape[1] in (1, length)):
        raise ValueError(
            f"Angles of {tuple(cos.shape)} and {tuple(sin.shape)} cannot turn {heads} of {tuple(x.shape)}."
        )
    if cos.requires_grad or sin.requires_grad:
        native.warn_of_fallback("the rotary kernel gives no gradient for its angles")
        return rotate_reference(x, cos, sin, heads, is_interleaved)
    if not native.supports("rotary", x, cos, sin):
        return rotate_reference(x, cos, sin, heads, is_interleaved)
    if not x.dtype == cos.dtype == sin.dtype:
        cos, sin = cos.float(), sin.float()
    return apply(_Rotate, x, with_contiguous_rows(cos), with_contiguous_rows(sin), heads, is_interleaved)
