"""Rotary position embeddings (RoPE): half or interleaved pairs, over all of a head's features or the first of them."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from oslo.compat.derivatives import first_order_only
from oslo.kernels import buffers, native, selfcheck
from oslo.kernels.arguments import apply, with_contiguous_rows

RotaryTables = tuple[Tensor, Tensor]  # cosines and sines


def apply_rope(x: Tensor, cos: Tensor, sin: Tensor, heads: int, is_interleaved: bool) -> Tensor:
    """Rotates each pair of features: `(a, b) -> (a * cos - b * sin, b * cos + a * sin)`.

    Args:
        x: (batch, length, all heads, head_dim): the heads of the queries, the keys and the values, in that order.
        cos: (batch or 1, length or 1, pairs). Features past the first `2 * pairs` stay as they are.
        sin: as `cos`.
        heads: how many of the first heads to rotate: those of the queries and the keys.
        is_interleaved: whether pair i is features 2i and 2i + 1, as in GPT-J, or i and i + pairs, as in Llama.

    Returns:
        A new tensor with the shape of `x`.
    """
    batch, length, all_heads, head_dim = x.shape
    are_tables = cos.ndim == 3 and cos.shape == sin.shape
    fits = are_tables and cos.shape[0] in (1, batch) and cos.shape[1] in (1, length) and 2 * cos.shape[2] <= head_dim
    if not (fits and 0 <= heads <= all_heads):
        raise ValueError(
            f"Angles of {tuple(cos.shape)} and {tuple(sin.shape)} cannot turn {heads} of {tuple(x.shape)}."
        )
    if cos.requires_grad or sin.requires_grad:
        native.warn_of_fallback("the rotary kernel gives no gradient for its angles")
        return apply_rope_reference(x, cos, sin, heads, is_interleaved)
    if not native.supports("rotary", x, cos, sin):
        return apply_rope_reference(x, cos, sin, heads, is_interleaved)
    if not x.dtype == cos.dtype == sin.dtype:
        cos, sin = cos.float(), sin.float()
    return apply(_Rope, x, with_contiguous_rows(cos), with_contiguous_rows(sin), heads, is_interleaved)


def apply_rope_reference(x: Tensor, cos: Tensor, sin: Tensor, heads: int, is_interleaved: bool) -> Tensor:
    """`apply_rope` in PyTorch's operations."""
    pairs = cos.shape[-1]
    pair_dim = -1 if is_interleaved else -2
    pair_shape = (pairs, 2) if is_interleaved else (2, pairs)
    a, b = x[:, :, :heads, : 2 * pairs].unflatten(-1, pair_shape).unbind(pair_dim)  # each (batch, length, heads, pairs)
    cos, sin = cos[:, :, None], sin[:, :, None]
    rotated = torch.stack([a * cos - b * sin, b * cos + a * sin], dim=pair_dim).flatten(-2).to(x.dtype)
    rotated_heads = torch.cat([rotated, x[:, :, :heads, 2 * pairs :]], dim=-1)
    return torch.cat([rotated_heads, x[:, :, heads:]], dim=2)


def _launch(x: Tensor, cos: Tensor, sin: Tensor, heads: int, is_interleaved: bool, is_inverse: bool) -> Tensor:
    y = buffers.empty(x)
    native.launch("rotary", (with_contiguous_rows(x), cos, sin), (y,), heads, is_interleaved, is_inverse)
    return y


class _Rope(torch.autograd.Function):
    """A rotation's gradient is the inverse rotation, so one kernel serves both passes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, heads: int, is_interleaved: bool) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.heads = heads
        ctx.is_interleaved = is_interleaved
        return _launch(x, cos, sin, heads, is_interleaved, is_inverse=False)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        dx = _launch(dy, cos, sin, ctx.heads, ctx.is_interleaved, is_inverse=True)
        return dx, None, None, None, None


@selfcheck.cases_for("rotary")
def _self_check_cases(draw: selfcheck.KernelInputs, head_dim: int) -> Iterator[selfcheck.KernelCase]:
    pairs = head_dim // 16 * 4  # about half of the features
    for is_interleaved in (False, True):
        x = draw.activation(2, 3, 3, head_dim)
        cos, sin = draw.parameter(2, 1, 3, pairs).detach()
        options = {"heads": 2, "is_interleaved": is_interleaved}
        yield selfcheck.KernelCase(apply_rope, apply_rope_reference, [x, cos, sin], options)
