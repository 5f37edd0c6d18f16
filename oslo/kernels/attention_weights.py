"""Attention by way of the score matrix: for those who want its weights, and as the other forms' reference.

The arguments are those of `attention.attention`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from oslo.compat import varlen
from oslo.compat.derivatives import first_order_only
from oslo.kernels.arguments import apply, wide_dtype, without_autocast
from oslo.kernels.attention_mask import AttentionMask
from oslo.kernels.dropout import dropout_reference
from oslo.kernels.softmax import masked_softmax, masked_softmax_reference


def attention_with_weights(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    mask: AttentionMask,
    p: float = 0.0,
    seed: Tensor | None = None,
    softmax: Callable[[Tensor, float, AttentionMask], Tensor] = masked_softmax,
) -> tuple[Tensor, Tensor]:
    """Returns the output, (batch, queries, heads, head_dim), and the weights, (batch, heads, queries, keys)."""
    scores = _scores(q, k)
    weights = dropout_reference(softmax(scores, scale, mask.with_dense_documents()).to(v.dtype), p, seed)
    return _by_kv_head(weights, v).transpose(1, 2), weights


def attention_reference(
    q: Tensor, k: Tensor, v: Tensor, scale: float, mask: AttentionMask, p: float = 0.0, seed: Tensor | None = None
) -> Tensor:
    """`attention` in PyTorch's plain operations."""
    output, _ = attention_with_weights(q, k, v, scale, mask, p, seed, masked_softmax_reference)
    return output


def _scores(q: Tensor, k: Tensor) -> Tensor:
    """`q @ k.T`, in fp32 or wider: (batch, heads, queries, keys)."""
    if not varlen.has_kernel(q) or q.dtype != k.dtype or not q.numel():  # it needs what flash attention does
        dtype = wide_dtype(q)
        return _by_kv_head(q.to(dtype), k.to(dtype).mT).to(dtype)  # autocast lowers the product again
    by_kv_head = q.reshape(len(k) * k.shape[1], -1, q.shape[3])
    return apply(_WideProduct, by_kv_head, k.flatten(0, 1)).view(*q.shape[:3], k.shape[2])


class _WideProduct(torch.autograd.Function):
    """`a @ b.T` for stacks of 16-bit matrices, on a GPU's tensor cores. Its sums are not rounded to 16 bits."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a, b)
        with without_autocast(a):
            return torch.bmm(a, b.mT, out_dtype=torch.float32)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dproduct: Tensor) -> tuple[Tensor, Tensor]:
        a, b = ctx.saved_tensors
        dproduct = dproduct.to(a.dtype)
        return dproduct @ b, dproduct.mT @ a


def _by_kv_head(x: Tensor, matrices: Tensor) -> Tensor:
    """(batch, heads, queries, m) @ (batch, kv_heads, m, n) -> (batch, heads, queries, n), with no copy of a KV head."""
    batch, heads, queries, width = x.shape
    kv_heads = matrices.shape[1]
    product = x.reshape(batch, kv_heads, heads // kv_heads * queries, width) @ matrices
    return product.view(batch, heads, queries, matrices.shape[-1])
