"""Which keys each query attends to."""

from typing import NamedTuple

import torch
from torch import Tensor

from oslo.kernels import native
from oslo.kernels.arguments import with_contiguous_rows
from oslo.kernels.causal_mask import Documents, causal_band


class AttentionMask(NamedTuple):
    """A query sees the keys that both `tensor` and the causal rule allow. csrc/common/masking.h has the edge cases.

    Attributes:
        tensor: broadcasts to (batch, heads, queries, keys). Boolean, where False hides a key; or floating, and then
            added to the scores, which is how ALiBi arrives.
        is_causal: whether a query sees no later key. The last query stands at the last key.
        window: if causal, the most keys that a query sees, as in sliding-window attention. 0 means all.
        documents: if given, a query sees only the keys of its own. There is then no `tensor`.
        softcap: unless 0, the scaled scores become `softcap * tanh(scores / softcap)` before they are masked.
        sinks: (heads), a logit for each query head that takes part in the softmax and has no value.
    """

    tensor: Tensor | None = None
    is_causal: bool = False
    window: int = 0
    documents: Documents | None = None
    softcap: float = 0.0
    sinks: Tensor | None = None

    def causal_band(self, queries: int, keys: int, device: torch.device) -> Tensor:
        """(queries, keys), boolean: the keys that the causal rule and the window allow."""
        return causal_band(queries, keys, self.window, device)

    def with_dense_documents(self) -> "AttentionMask":
        """The same mask for code that knows no documents, which become its tensor."""
        return self if self.documents is None else self._replace(tensor=self.documents.dense, documents=None)

    def has_kernel(self, operation: str, *tensors: Tensor) -> bool:
        """`native.supports`, for an operation that takes these tensors and this mask."""
        mask = self.tensor
        if mask is None:
            return native.supports(operation, *tensors)
        if mask.requires_grad:
            native.warn_of_fallback("the attention kernels give no gradient for a mask")
            return False
        if mask.device != tensors[0].device:
            raise RuntimeError(f"The mask is on {mask.device}, but attention is on {tensors[0].device}.")
        return native.supports(operation, *tensors, None if mask.dtype == torch.bool else mask)

    def tensor_for_kernel(self, shape: tuple[int, ...]) -> Tensor | None:
        """`tensor` as a view of `shape`, (batch, heads, queries, keys), whose rows are contiguous."""
        if self.tensor is None:
            return None
        whole_rows = self.tensor.expand(*self.tensor.shape[:-1], shape[-1])
        return with_contiguous_rows(whole_rows).expand(shape)
