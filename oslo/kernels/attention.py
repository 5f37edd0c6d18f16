"""Attention that never stores the score matrix: a native kernel on the CPU, and PyTorch's flash attention elsewhere.

Models reach these functions through `attention_entry.attend`.
"""

from typing import Any

import torch
from torch import Tensor

from oslo.compat.derivatives import first_order_only
from oslo.kernels import buffers, native
from oslo.kernels.arguments import add_partial_sums, apply, autocast_dtype, checked, cpu_threads, with_contiguous_rows
from oslo.kernels.attention_mask import AttentionMask
from oslo.kernels.dropout import seed_for
from oslo.kernels.torch_attention import attention_in_torch


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    mask: AttentionMask,
    p: float = 0.0,
    seed: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """`dropout(softmax(q @ k.T * scale + bias + mask), p) @ v`, for each head.

    Args:
        q: (batch, heads, queries, head_dim).
        k: (batch, kv_heads, keys, head_dim). Each KV head serves `heads / kv_heads` consecutive query heads.
        v: as `k`.
        scale: the factor of the scores.
        mask: the keys that each query sees.
        p: the dropout probability of the weights.
        seed: fixes the native kernel's dropout mask. By default it is drawn.
        bias: broadcasts to (batch, heads, queries, keys), and gets a gradient, as T5's relative positions need.

    Returns:
        (batch, queries, heads, head_dim).
    """
    batch, heads, queries, head_dim = q.shape
    if k.shape != v.shape or k.ndim != 4 or (k.shape[0], k.shape[3]) != (batch, head_dim) or heads % k.shape[1]:
        raise ValueError(f"Queries of {tuple(q.shape)} cannot attend to {tuple(k.shape)} and {tuple(v.shape)}.")
    dtype = autocast_dtype(q) or q.dtype
    if not dtype == q.dtype == k.dtype == v.dtype:
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    if bias is not None:
        bias = bias.to(dtype)
        mask = mask.as_additive(dtype)
    if not (q.is_cpu and mask.has_kernel("attention", q, k, v, bias)):
        if bias is not None:
            mask = mask._replace(tensor=bias if mask.tensor is None else bias + mask.tensor)
        return attention_in_torch(q, k, v, scale, mask, p)

    q, k, v = map(with_contiguous_rows, (q, k, v))
    scores = (batch, heads, queries, k.shape[2])
    mask_tensor = mask.with_dense_documents().tensor_for_kernel(scores)
    if bias is not None:
        is_shared = bias.ndim < 4 or len(bias) == 1
        bias = with_contiguous_rows(bias.expand(1 if is_shared else batch, *scores[1:]))
    sinks = None if mask.sinks is None else checked("sinks", mask.sinks.float(), (heads,))
    settings = (scale, mask.softcap, mask.is_causal, mask.window, p)
    return apply(_Attention, q, k, v, mask_tensor, bias, sinks, seed_for(p, seed), settings)


def _empty_token_major(like: Tensor, heads: int) -> Tensor:
    """like: (batch, any, length, head_dim) -> (batch, length, heads, head_dim), the linear layers' order."""
    batch, _, length, head_dim = like.shape
    return buffers.empty(like, (batch, length, heads, head_dim))


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        bias: Tensor | None,
        sinks: Tensor | None,
        seed: Tensor | None,
        settings: tuple[float, ...],
    ) -> Tensor:
        out = _empty_token_major(q, q.shape[1])
        native.launch("attention_forward", (q, k, v, mask, bias, sinks, seed), (out,), *settings)
        ctx.save_for_backward(q, k, v, mask, bias, sinks, seed)
        ctx.settings = settings
        return out

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, mask, bias, sinks, seed = ctx.saved_tensors
        batch, heads = q.shape[:2]
        kv_heads = k.shape[1]

        # The kernel makes a task of each head of `dk`. One task for each KV head is the least work, unless that
        # leaves threads idle for long. Then each query head gets its own `dk` and `dv`, which are summed here.
        tasks = batch * kv_heads
        threads = cpu_threads()
        keeps_threads_busy = tasks % threads == 0 or tasks > 8 * threads
        gradient_heads = kv_heads if keeps_threads_busy else heads

        dq = _empty_token_major(q, heads)
        dk = _empty_token_major(k, gradient_heads)
        dv = _empty_token_major(v, gradient_heads)
        dsinks = None if sinks is None else sinks.new_empty(batch, heads)
        dbias = buffers.empty(bias, dtype=torch.float32).zero_() if ctx.needs_input_grad[4] else None
        inputs = (with_contiguous_rows(dout), q, k, v, mask, bias, sinks, seed)
        native.launch("attention_backward", inputs, (dq, dk, dv, dbias, dsinks), *ctx.settings)
        if gradient_heads != kv_heads:
            groups = (kv_heads, heads // kv_heads)
            dk = dk.unflatten(2, groups).sum(3)
            dv = dv.unflatten(2, groups).sum(3)
        by_head = (gradient.transpose(1, 2) for gradient in (dq, dk, dv))
        return *by_head, None, dbias, add_partial_sums(dsinks), None, None


def split_qkv(qkv: Tensor, kv_heads: int) -> tuple[Tensor, Tensor, Tensor]:
    """Views of the queries, keys and values in one tensor. Their gradients are joined in one copy.

    qkv: (batch, length, heads + 2 * kv_heads, head_dim) -> q, k and v, each (batch, its heads, length, head_dim).
    """
    heads = qkv.shape[2] - 2 * kv_heads
    return apply(_SplitQkv, qkv, [heads, kv_heads, kv_heads])


class _SplitQkv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, head_counts: list[int]) -> tuple[Tensor, ...]:
        ctx.shape = qkv.shape
        return tuple(qkv.transpose(1, 2).split_with_sizes(head_counts, 1))

    @staticmethod
    @first_order_only
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        dqkv = buffers.empty(grads[0], ctx.shape)
        return torch.cat([grad.transpose(1, 2) for grad in grads], 2, out=dqkv), None
