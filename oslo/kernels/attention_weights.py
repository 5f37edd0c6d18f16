"""Attention by way of the score matrix: for those who want its weights, and as the other forms' reference.

The arguments are those of `attention.attention`.
"""

from collections.abc import Callable

import torch
from torch import Tensor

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
    score_dtype = torch.promote_types(q.dtype, torch.float32)
    scores = _by_kv_head(q.to(score_dtype), k.to(score_dtype).mT).to(score_dtype)  # autocast lowers the product again
    weights = dropout_reference(softmax(scores, scale, mask.with_dense_documents()).to(v.dtype), p, seed)
    return _by_kv_head(weights, v).transpose(1, 2), weights


def attention_reference(
    q: Tensor, k: Tensor, v: Tensor, scale: float, mask: AttentionMask, p: float = 0.0, seed: Tensor | None = None
) -> Tensor:
    """`attention` in PyTorch's plain operations."""
    output, _ = attention_with_weights(q, k, v, scale, mask, p, seed, masked_softmax_reference)
    return output


def _by_kv_head(x: Tensor, matrices: Tensor) -> Tensor:
    """(batch, heads, queries, m) @ (batch, kv_heads, m, n) -> (batch, heads, queries, n), with no copy of a KV head."""
    batch, heads, queries, width = x.shape
    kv_heads = matrices.shape[1]
    product = x.reshape(batch, kv_heads, heads // kv_heads * queries, width) @ matrices
    return product.view(batch, heads, queries, matrices.shape[-1])
