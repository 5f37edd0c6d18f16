"""Scale + mask + softmax, for when attention's weights themselves are wanted."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from oslo.compat.derivatives import first_order_only
from oslo.kernels import buffers, native, selfcheck
from oslo.kernels.arguments import apply, wide_dtype
from oslo.kernels.attention_mask import AttentionMask, causal_band


def masked_softmax(x: Tensor, scale: float, mask: AttentionMask) -> Tensor:
    """`softmax(x * scale + mask)` over the keys. A query from which a boolean mask hides every key gets zeros.

    Args:
        x: (batch, heads, queries, keys), the products of queries and keys.
        scale: their factor.
        mask: the keys that each query sees.

    Returns:
        The weights, with the shape and dtype of `x`.
    """
    if x.ndim != 4:
        raise ValueError(f"Scores must be (batch, heads, queries, keys), not {tuple(x.shape)}.")
    if mask.sinks is not None:
        native.warn_of_fallback("the softmax kernel takes no attention sinks")
        return masked_softmax_reference(x, scale, mask)
    if not mask.has_kernel("softmax", x):
        return masked_softmax_reference(x, scale, mask)
    if mask.softcap:
        x = torch.tanh(x * (scale / mask.softcap))
        scale = mask.softcap
    return apply(_MaskedSoftmax, x.contiguous(), mask.tensor_for_kernel(x.shape), scale, mask.is_causal, mask.window)


def masked_softmax_reference(x: Tensor, scale: float, mask: AttentionMask) -> Tensor:
    """`masked_softmax` in PyTorch's operations."""
    scores = x.to(wide_dtype(x)) * scale
    if mask.softcap:
        scores = mask.softcap * torch.tanh(scores / mask.softcap)
    is_additive = mask.tensor is not None and mask.tensor.dtype != torch.bool
    if mask.is_causal:
        hidden_score = torch.finfo(scores.dtype).min if is_additive else -torch.inf
        scores = scores.where(causal_band(x.shape[-2], x.shape[-1], mask.window, x.device), hidden_score)
    if mask.tensor is not None:
        scores = scores + mask.tensor if is_additive else scores.where(mask.tensor, -torch.inf)
    if mask.sinks is not None:
        sinks = mask.sinks.view(-1, 1, 1).expand(*scores.shape[:-1], 1)
        return torch.cat([scores, sinks.to(scores.dtype)], dim=-1).softmax(-1)[..., :-1].to(x.dtype)
    sees_no_key = (scores == -torch.inf).all(-1, keepdim=True)
    return scores.masked_fill(sees_no_key, 0).softmax(-1).masked_fill(sees_no_key, 0).to(x.dtype)


class _MaskedSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Tensor | None, scale: float, is_causal: bool, window: int) -> Tensor:
        y = buffers.empty(x)
        native.launch("softmax_forward", (x, mask), (y,), scale, is_causal, window)
        ctx.save_for_backward(y)
        ctx.settings = (scale, is_causal, window)
        return y

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (y,) = ctx.saved_tensors
        dx = buffers.empty(dy)
        native.launch("softmax_backward", (dy.contiguous(), y), (dx,), *ctx.settings)
        return dx, None, None, None, None


@selfcheck.cases_for("softmax")
def _self_check_cases(draw: selfcheck.KernelInputs, keys: int) -> Iterator[selfcheck.KernelCase]:
    def run(softmax: selfcheck.Operation, x: Tensor, mask: Tensor) -> Tensor | tuple[Tensor, ...]:
        return softmax(x, 0.5, AttentionMask(mask, is_causal=True, window=keys - 7))

    boolean = draw.integers(3, 2, 1, 3, keys) > 0
    additive = draw.parameter(2, 1, 3, keys).detach()
    for mask in (boolean, additive):
        x = draw.activation(2, 2, 3, keys)
        yield selfcheck.KernelCase(partial(run, masked_softmax), partial(run, masked_softmax_reference), [x, mask])
