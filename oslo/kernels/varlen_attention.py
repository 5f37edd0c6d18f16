"""Causal flash attention on rows laid end to end, which needs no mask for documents or windows, and takes sinks.

A sink is one more logit in the softmax, with no value. With `lse`, the log-sum-exp of a query's scores:

    output = sigmoid(lse - sink) * output without the sink
    lse    = logaddexp(lse, sink)

Flash attention's backward pass builds the weights again as `exp(scores - lse)`. So, given these two, it is exact.
"""

from typing import Any

import torch
from torch import Tensor

from oslo.compat import varlen
from oslo.compat.derivatives import first_order_only
from oslo.kernels.arguments import apply, with_contiguous_rows
from oslo.kernels.attention_mask import AttentionMask


def takes_varlen(q: Tensor, k: Tensor, mask: AttentionMask, p: float) -> bool:
    """Whether SDPA would need a dense mask or could not compute the call, and flash attention does without."""
    queries, keys = q.shape[2], k.shape[2]
    is_past_sdpa = mask.documents is not None or 0 < mask.window < keys or queries < keys or mask.sinks is not None
    is_rule_alone = mask.is_causal and mask.tensor is None and 1 < queries <= keys and not (mask.softcap or p)
    return is_past_sdpa and is_rule_alone and q.numel() > 0 and varlen.supports(q)


def varlen_attention(q: Tensor, k: Tensor, v: Tensor, scale: float, mask: AttentionMask) -> Tensor:
    """`attention.attention`, where `takes_varlen` holds. Returns (batch, queries, heads, head_dim)."""
    batch, _, queries, _ = q.shape
    keys = k.shape[2]
    documents = mask.documents
    if documents is None:
        rows = torch.arange(batch + 1, dtype=torch.int32, device=q.device)
        sequences = varlen.Sequences(rows * queries, rows * keys, queries, keys)
    else:
        sequences = varlen.Sequences(documents.offsets, documents.offsets, documents.longest, documents.longest)
    q, k, v = (with_contiguous_rows(x.transpose(1, 2).flatten(0, 1)) for x in (q, k, v))
    output = apply(_FlashAttention, q, k, v, mask.sinks, (sequences, scale, mask.window)).unflatten(0, (batch, queries))
    if documents is None or documents.is_padding is None:
        return output
    return output.masked_fill(documents.is_padding[:, :, None, None], 0)


class _FlashAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, settings: Any) -> Tensor:
        output, lse = varlen.forward(q, k, v, *settings)  # lse: (heads, queries)
        if sinks is not None:
            output = output.mul_((lse - sinks[:, None]).sigmoid().t()[:, :, None])
            lse = lse.logaddexp(sinks[:, None].to(lse.dtype))
        ctx.save_for_backward(q, k, v, output, lse, sinks)
        ctx.settings = settings
        return output

    @staticmethod
    @first_order_only
    def backward(ctx: Any, doutput: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, output, lse, sinks = ctx.saved_tensors
        dsinks = None
        if ctx.needs_input_grad[3]:
            sink_weights = (sinks[:, None] - lse).exp()
            dsinks = -(sink_weights * (doutput.to(lse.dtype) * output).sum(-1).t()).sum(1)
        return *varlen.backward(doutput.contiguous(), (q, k, v, output, lse), *ctx.settings), dsinks, None
