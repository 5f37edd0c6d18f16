"""Attention that never stores the score matrix: a native kernel on the CPU, and PyTorch's flash attention elsewhere."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from oslo.compat.derivatives import first_order_only
from oslo.kernels import buffers, native
from oslo.kernels.arguments import apply, autocast_dtype, cpu_threads, with_contiguous_rows
from oslo.kernels.dropout import dropout_reference, seed_for
from oslo.kernels.softmax import Visibility, masked_softmax, masked_softmax_reference


def _for_each_query_head(x: Tensor, heads: int) -> Tensor:
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], dim=1)


def attention_with_weights(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    visibility: Visibility,
    p: float = 0.0,
    seed: Tensor | None = None,
    softmax: Callable[[Tensor, float, Visibility], Tensor] = masked_softmax,
) -> tuple[Tensor, Tensor]:
    """As `attention`, by way of the weights (batch, heads, queries, keys), which it returns too."""
    k, v = _for_each_query_head(k, q.shape[1]), _for_each_query_head(v, q.shape[1])
    exact = torch.promote_types(q.dtype, torch.float32)
    weights = softmax((q.to(exact) @ k.to(exact).mT).to(exact), scale, visibility).to(v.dtype)
    weights = dropout_reference(weights, p, seed)
    return (weights @ v).transpose(1, 2), weights


def attention_reference(
    q: Tensor, k: Tensor, v: Tensor, scale: float, visibility: Visibility, p: float = 0.0, seed: Tensor | None = None
) -> Tensor:
    return attention_with_weights(q, k, v, scale, visibility, p, seed, masked_softmax_reference)[0]


def _may_hide_all_keys(mask: Tensor) -> bool:
    """From some query, as padding on the left does. PyTorch's fused kernels keep a row's log-sum-exp for the backward
    pass, and beside the lowest number that loses the count of keys, so their gradients are that many times too large.
    """
    return torch.compiler.is_compiling() or bool((mask.amax(-1) < torch.finfo(mask.dtype).min / 2).any())


def attention_in_torch(q: Tensor, k: Tensor, v: Tensor, scale: float, visibility: Visibility, p: float = 0.0) -> Tensor:
    mask, is_causal, window = visibility
    heads, queries, keys = q.shape[1], q.shape[2], k.shape[2]
    mask = None if mask is None else torch.atleast_2d(mask)
    if mask is not None and mask.dtype not in (torch.bool, q.dtype):
        mask = mask.clamp(min=max(torch.finfo(mask.dtype).min, torch.finfo(q.dtype).min)).to(q.dtype)
    if is_causal and not 0 < window < keys and (queries == 1 or (queries == keys and mask is None)):
        is_causal = bool(queries > 1)
    elif is_causal:
        band, is_causal = visibility.band(queries, keys, q.device), False
        if mask is None or mask.dtype == torch.bool:
            mask = band if mask is None else mask & band
        else:
            mask = mask.where(band, mask + torch.finfo(mask.dtype).min)
    if torch.is_grad_enabled() and mask is not None and mask.is_floating_point() and _may_hide_all_keys(mask):
        if not q.is_cpu:  # which gets here only after a warning
            native.warn_of_fallback("attention stores its scores, since its mask may hide all keys from a query")
        return attention_with_weights(q, k, v, scale, visibility, p)[0]
    if mask is not None or q.dtype == torch.float32:  # beyond flash attention, which alone takes grouped heads
        k, v = _for_each_query_head(k, heads), _for_each_query_head(v, heads)
    out = F.scaled_dot_product_attention(q, k, v, mask, p, is_causal, scale=scale, enable_gqa=k.shape[1] != heads)
    return out.transpose(1, 2)


def _by_position(like: Tensor, heads: int) -> Tensor:
    """(batch, length, heads, width), the order in which the layers around attention have them."""
    return buffers.empty(like, (like.shape[0], like.shape[2], heads, like.shape[3]))


class _Unpack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, packed: Tensor, heads: list[int]) -> tuple[Tensor, ...]:
        ctx.shape = packed.shape
        return tuple(packed.transpose(1, 2).split_with_sizes(heads, 1))

    @staticmethod
    @first_order_only
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return torch.cat([grad.transpose(1, 2) for grad in grads], 2, out=buffers.empty(grads[0], ctx.shape)), None


def unpack_heads(packed: Tensor, key_heads: int) -> tuple[Tensor, ...]:
    """(batch, length, all heads, width) -> queries, keys and values, each (batch, its heads, length, width)."""
    return apply(_Unpack, packed, [packed.shape[2] - 2 * key_heads, key_heads, key_heads])


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, seed: Tensor | None, settings: tuple[float, ...]
    ) -> Tensor:
        out = _by_position(q, q.shape[1])
        native.launch("attention_forward", (q, k, v, mask, seed), (out,), *settings)
        ctx.save_for_backward(q, k, v, mask, seed)
        ctx.settings = settings
        return out

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        q, k, *saved = ctx.saved_tensors
        heads, key_heads, threads = q.shape[1], k.shape[1], cpu_threads()
        # A thread takes all the queries of a key head, unless that would leave other threads idle for long.
        tasks = q.shape[0] * key_heads
        groups = key_heads if tasks % threads == 0 or tasks > 8 * threads else heads
        dq, dk, dv = _by_position(q, heads), _by_position(k, groups), _by_position(k, groups)
        native.launch("attention_backward", (with_contiguous_rows(dout), q, k, *saved), (dq, dk, dv), *ctx.settings)
        if groups != key_heads:
            dk, dv = (grad.unflatten(2, (key_heads, heads // key_heads)).sum(3) for grad in (dk, dv))
        return dq.transpose(1, 2), dk.transpose(1, 2), dv.transpose(1, 2), None, None, None


def attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float, visibility: Visibility, p: float = 0.0, seed: Tensor | None = None
) -> Tensor:
    """q: (batch, heads, queries, width); k and v: (batch, key heads, keys, width) -> (batch, queries, heads, width)."""
    batch, heads, _, width = q.shape
    if k.shape != v.shape or k.ndim != 4 or (k.shape[0], k.shape[3]) != (batch, width) or heads % k.shape[1]:
        raise ValueError(f"Queries of {tuple(q.shape)} cannot attend to {tuple(k.shape)} and {tuple(v.shape)}.")
    dtype = autocast_dtype(q) or q.dtype
    if not dtype == q.dtype == k.dtype == v.dtype:
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    if not (q.is_cpu and visibility.has_kernel("attention", q, k, v)):
        return attention_in_torch(q, k, v, scale, visibility, p)
    mask = visibility.mask_for_kernel((*q.shape[:3], k.shape[2]))
    settings = scale, visibility.is_causal, visibility.window, p
    return apply(_Attention, *map(with_contiguous_rows, (q, k, v)), mask, seed_for(p, seed), settings)
