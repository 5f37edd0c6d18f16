"""Attention that never stores the score matrix: a native kernel on the CPU, and PyTorch's flash attention elsewhere.

Models reach these functions through `attention_entry.attend`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from oslo.compat import varlen
from oslo.compat.derivatives import first_order_only
from oslo.kernels import buffers, native
from oslo.kernels.arguments import add_partial_sums, apply, autocast_dtype, checked, cpu_threads, with_contiguous_rows
from oslo.kernels.attention_mask import AttentionMask, causal_band
from oslo.kernels.dropout import dropout_reference, seed_for
from oslo.kernels.softmax import masked_softmax, masked_softmax_reference

# cuDNN builds a plan for each new shape, which takes tens of milliseconds. Lengths that are multiples of this are few.
_CUDNN_LENGTH_MULTIPLE = 128


def attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float, mask: AttentionMask, p: float = 0.0, seed: Tensor | None = None
) -> Tensor:
    """`dropout(softmax(q @ k.T * scale + mask), p) @ v`, for each head.

    Args:
        q: (batch, heads, queries, head_dim).
        k: (batch, kv_heads, keys, head_dim). Each KV head serves `heads / kv_heads` consecutive query heads.
        v: as `k`.
        scale: the factor of the scores.
        mask: the keys that each query sees.
        p: the dropout probability of the weights.
        seed: fixes the native kernel's dropout mask. By default it is drawn.

    Returns:
        (batch, queries, heads, head_dim).
    """
    batch, heads, queries, head_dim = q.shape
    if k.shape != v.shape or k.ndim != 4 or (k.shape[0], k.shape[3]) != (batch, head_dim) or heads % k.shape[1]:
        raise ValueError(f"Queries of {tuple(q.shape)} cannot attend to {tuple(k.shape)} and {tuple(v.shape)}.")
    dtype = autocast_dtype(q) or q.dtype
    if not dtype == q.dtype == k.dtype == v.dtype:
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    if not (q.is_cpu and mask.has_kernel("attention", q, k, v)):
        return attention_in_torch(q, k, v, scale, mask, p)

    q, k, v = map(with_contiguous_rows, (q, k, v))
    mask_tensor = mask.with_dense_documents().tensor_for_kernel((batch, heads, queries, k.shape[2]))
    sinks = None if mask.sinks is None else checked("sinks", mask.sinks.float(), (heads,))
    settings = (scale, mask.softcap, mask.is_causal, mask.window, p)
    return apply(_Attention, q, k, v, mask_tensor, sinks, seed_for(p, seed), settings)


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
    """`attention`, by way of the score matrix. Returns its output, and the weights: (batch, heads, queries, keys)."""
    k, v = _repeat_kv(k, q.shape[1]), _repeat_kv(v, q.shape[1])
    score_dtype = torch.promote_types(q.dtype, torch.float32)
    scores = (q.to(score_dtype) @ k.to(score_dtype).mT).to(score_dtype)  # autocast lowers the product again
    weights = dropout_reference(softmax(scores, scale, mask.with_dense_documents()).to(v.dtype), p, seed)
    return (weights @ v).transpose(1, 2), weights


def attention_reference(
    q: Tensor, k: Tensor, v: Tensor, scale: float, mask: AttentionMask, p: float = 0.0, seed: Tensor | None = None
) -> Tensor:
    """`attention` in PyTorch's plain operations."""
    output, _ = attention_with_weights(q, k, v, scale, mask, p, seed, masked_softmax_reference)
    return output


def attention_in_torch(q: Tensor, k: Tensor, v: Tensor, scale: float, mask: AttentionMask, p: float = 0.0) -> Tensor:
    """`attention` by PyTorch's variable-length attention or its SDPA, which is the path of every GPU."""
    if mask.softcap or mask.sinks is not None:
        if not q.is_cpu:  # a CPU gets here only after another warning
            native.warn_of_fallback("attention stores its scores, since PyTorch's takes no soft cap or sinks")
        output, _ = attention_with_weights(q, k, v, scale, mask, p)
        return output
    if takes_varlen(q, k, mask, p):
        return varlen_attention(q, k, v, scale, mask)
    attn_mask, is_causal = _sdpa_mask(mask.with_dense_documents(), q, keys=k.shape[2])
    if torch.is_grad_enabled() and attn_mask is not None and _may_hide_all_keys(attn_mask):
        # SDPA keeps each row's log-sum-exp for the backward pass. Beside the lowest number, that loses the count of
        # keys, so the gradients of such a row are that many times too large.
        if not q.is_cpu:  # a CPU gets here only after another warning
            native.warn_of_fallback("attention stores its scores, since its mask may hide all keys from a query")
        output, _ = attention_with_weights(q, k, v, scale, mask, p)
        return output
    return sdpa(q, k, v, scale, attn_mask, is_causal, p)


def _sdpa_mask(mask: AttentionMask, q: Tensor, keys: int) -> tuple[Tensor | None, bool]:
    """SDPA's `attn_mask` and `is_causal`. It takes one or the other, and puts the first query at the first key."""
    tensor = None if mask.tensor is None else torch.atleast_2d(mask.tensor)
    if tensor is not None and tensor.dtype not in (torch.bool, q.dtype):
        lowest = max(torch.finfo(tensor.dtype).min, torch.finfo(q.dtype).min)
        tensor = tensor.clamp(min=lowest).to(q.dtype)
    if not mask.is_causal:
        return tensor, False

    queries = q.shape[2]
    has_window = 0 < mask.window < keys
    if not has_window and queries == 1:  # it stands at the last key, and sees them all
        return tensor, False
    if not has_window and queries == keys and tensor is None:
        return None, True

    band = causal_band(queries, keys, mask.window, q.device)
    if tensor is None:
        return band, False
    if tensor.dtype == torch.bool:
        return tensor & band, False
    return tensor.where(band, tensor + torch.finfo(tensor.dtype).min), False


def _may_hide_all_keys(mask: Tensor) -> bool:
    """Whether the mask is additive, and may leave some query with no key, as it does under left padding."""
    if not mask.is_floating_point():
        return False
    if torch.compiler.is_compiling():  # a graph cannot look at the values
        return True
    return bool((mask.amax(-1) < torch.finfo(mask.dtype).min / 2).any())


def _repeat_kv(x: Tensor, heads: int) -> Tensor:
    """(batch, kv_heads, keys, head_dim) -> (batch, heads, keys, head_dim)."""
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], dim=1)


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
        sinks: Tensor | None,
        seed: Tensor | None,
        settings: tuple[float, ...],
    ) -> Tensor:
        out = _empty_token_major(q, q.shape[1])
        native.launch("attention_forward", (q, k, v, mask, sinks, seed), (out,), *settings)
        ctx.save_for_backward(q, k, v, mask, sinks, seed)
        ctx.settings = settings
        return out

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, mask, sinks, seed = ctx.saved_tensors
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
        inputs = (with_contiguous_rows(dout), q, k, v, mask, sinks, seed)
        native.launch("attention_backward", inputs, (dq, dk, dv, dsinks), *ctx.settings)
        if gradient_heads != kv_heads:
            groups = (kv_heads, heads // kv_heads)
            dk = dk.unflatten(2, groups).sum(3)
            dv = dv.unflatten(2, groups).sum(3)
        return dq.transpose(1, 2), dk.transpose(1, 2), dv.transpose(1, 2), None, add_partial_sums(dsinks), None, None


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
