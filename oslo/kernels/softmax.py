"""Scale + mask + softmax, for when attention's weights themselves are wanted."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from oslo.compat.derivatives import first_order_only
from oslo.kernels import buffers, native
from oslo.kernels.arguments import apply, with_contiguous_rows


class Visibility(NamedTuple):
    """Which keys each query sees. csrc/common/masking.h has the rules."""

    mask: Tensor | None = None  # broadcasts to (batch, heads, queries, keys); bool, or added to the scores
    is_causal: bool = False  # the last query stands at the last key
    window: int = 0  # if causal, the most keys that a query sees; 0 for all

    def band(self, queries: int, keys: int, device: torch.device) -> Tensor:
        """(queries, keys): what being causal shows."""
        behind = torch.arange(keys - queries, keys, device=device)[:, None] - torch.arange(keys, device=device)
        return (behind >= 0) & (behind < (self.window or keys))

    def has_kernel(self, operation: str, *tensors: Tensor) -> bool:
        mask = self.mask
        if mask is not None and mask.requires_grad:
            native.warn_of_fallback("the attention kernels give no gradient for a mask")
            return False
        if mask is not None and mask.device != tensors[0].device:
            raise RuntimeError(f"The mask is on {mask.device}, but attention is on {tensors[0].device}.")
        return native.supports(operation, *tensors, None if mask is None or mask.dtype == torch.bool else mask)

    def mask_for_kernel(self, shape: tuple[int, ...]) -> Tensor | None:
        if self.mask is None:
            return None
        return with_contiguous_rows(self.mask.expand(*self.mask.shape[:-1], shape[-1])).expand(shape)


def masked_softmax_reference(x: Tensor, scale: float, visibility: Visibility) -> Tensor:
    mask, scores = visibility.mask, x.to(torch.promote_types(x.dtype, torch.float32)) * scale
    is_added = mask is not None and mask.dtype != torch.bool
    if visibility.is_causal:
        band = visibility.band(x.shape[-2], x.shape[-1], x.device)
        scores = scores.where(band, torch.finfo(scores.dtype).min if is_added else -torch.inf)
    if mask is not None:
        scores = scores + mask if is_added else scores.where(mask, -torch.inf)
    is_blind = (scores == -torch.inf).all(-1, keepdim=True)
    return scores.masked_fill(is_blind, 0).softmax(-1).masked_fill(is_blind, 0).to(x.dtype)


class _MaskedSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Tensor | None, scale: float, is_causal: bool, window: int) -> Tensor:
        y = buffers.empty(x)
        native.launch("softmax_forward", (x, mask), (y,), scale, is_causal, window)
        ctx.save_for_backward(y)
        ctx.settings = scale, is_causal, window
        return y

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        dx = buffers.empty(dy)
        native.launch("softmax_backward", (dy.contiguous(), *ctx.saved_tensors), (dx,), *ctx.settings)
        return dx, None, None, None, None


def masked_softmax(x: Tensor, scale: float, visibility: Visibility) -> Tensor:
    """x: (batch, heads, queries, keys)."""
    if x.ndim != 4:
        raise ValueError(f"Scores must be (batch, heads, queries, keys), not {tuple(x.shape)}.")
    if not visibility.has_kernel("softmax", x):
        return masked_softmax_reference(x, scale, visibility)
    mask = visibility.mask_for_kernel(x.shape)
    return apply(_MaskedSoftmax, x.contiguous(), mask, scale, visibility.is_causal, visibility.window)
