"""Calls PyTorch's attention in the ways that keep a GPU on its flash kernels. The shapes are those of attention.py."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor

from oslo.compat import varlen
from oslo.kernels.attention_mask import AttentionMask

# cuDNN builds a plan for each new shape, which takes tens of milliseconds. Lengths that are multiples of this are few.
_CUDNN_LENGTH_MULTIPLE = 128


def takes_varlen(q: Tensor, k: Tensor, mask: AttentionMask, p: float) -> bool:
    """Whether the mask would need a dense tensor under SDPA, and variable-length flash attention can do without."""
    has_rule = mask.documents is not None or 0 < mask.window < k.shape[2]
    is_rule_alone = mask.is_causal and mask.tensor is None and q.shape[2] == k.shape[2]
    return has_rule and is_rule_alone and not p and varlen.supports(q, k)


def varlen_attention(q: Tensor, k: Tensor, v: Tensor, scale: float, mask: AttentionMask) -> Tensor:
    """Causal attention within each document, on the rows laid end to end. Returns (batch, length, heads, head_dim)."""
    batch, _, length, _ = q.shape
    documents = mask.documents
    if documents is None:
        offsets = torch.arange(0, batch * length + 1, length, dtype=torch.int32, device=q.device)
        longest = length
    else:
        offsets = documents.offsets
        longest = documents.longest
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))  # each (batch * length, its heads, head_dim)
    output = varlen.causal_attention(q, k, v, offsets, longest, scale, mask.window).unflatten(0, (batch, length))
    if documents is None or documents.is_padding is None:
        return output
    return output.masked_fill(documents.is_padding[:, :, None, None], 0)


def sdpa(q: Tensor, k: Tensor, v: Tensor, scale: float, attn_mask: Tensor | None, is_causal: bool, p: float) -> Tensor:
    """`F.scaled_dot_product_attention`, with no copy of a grouped head. Returns (batch, queries, heads, head_dim)."""
    batch, heads, queries, head_dim = q.shape
    kv_heads = k.shape[1]
    group = heads // kv_heads
    has_mask_by_head = attn_mask is not None and attn_mask.ndim > 2 and attn_mask.shape[-3] > 1

    with _cudnn_only_for_common_lengths(queries, k.shape[2]):
        # Of SDPA's fast kernels only flash attention takes grouped heads, and it takes neither a mask nor fp32.
        if group == 1 or (attn_mask is None and q.dtype != torch.float32):
            output = F.scaled_dot_product_attention(q, k, v, attn_mask, p, is_causal, scale=scale, enable_gqa=group > 1)
            return output.transpose(1, 2)

        if queries == 1 and not is_causal:  # a KV head's query heads become its queries, so the cache is read once
            if attn_mask is not None and has_mask_by_head:
                attn_mask = attn_mask.reshape(-1, kv_heads, group, attn_mask.shape[-1])
            folded = q.reshape(batch, kv_heads, group, head_dim)
            output = F.scaled_dot_product_attention(folded, k, v, attn_mask, p, scale=scale)
            return output.reshape(batch, 1, heads, head_dim)

        outputs = []
        for member, own_q in enumerate(q.unflatten(1, (kv_heads, group)).unbind(2)):  # one head of each group at a time
            own_mask = attn_mask[..., member::group, :, :] if attn_mask is not None and has_mask_by_head else attn_mask
            output = F.scaled_dot_product_attention(own_q, k, v, own_mask, p, is_causal, scale=scale)
            outputs.append(output.transpose(1, 2))
        return torch.stack(outputs, dim=3).flatten(2, 3)


@contextmanager
def _cudnn_only_for_common_lengths(queries: int, keys: int) -> Iterator[None]:
    """Each decoded token, and nearly each padded batch, has a new shape. A compiled graph's shapes are fixed."""
    is_common = queries == keys and keys % _CUDNN_LENGTH_MULTIPLE == 0
    if torch.compiler.is_compiling() or is_common or not torch.backends.cuda.cudnn_sdp_enabled():
        yield
        return
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(True)
