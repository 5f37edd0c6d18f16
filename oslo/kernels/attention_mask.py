"""Which keys each query attends to. A causal mask is kept as a rule, so that it needs no (queries, keys) tensor."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from oslo.compat.torch_private import LazyTensor
from oslo.kernels import native
from oslo.kernels.arguments import with_contiguous_rows
from oslo.transfer import upload


@dataclass(frozen=True)
class Documents:
    """Runs of tokens that attend only within themselves. The padding on the left of a row is a run too.

    Attributes:
        numbers: (batch, length), the run that each token is in.
        offsets: (runs + 1), in int32. Where each run starts in the flattened rows, and where the last ends.
        longest: the length of the longest run.
        is_padding: (batch, length), the tokens that attend to nothing and get zeros. None if there are none.
        is_start: (batch, length), on the host.
    """

    numbers: Tensor
    offsets: Tensor
    longest: int
    is_padding: Tensor | None
    is_start: Tensor

    @classmethod
    def starting_at(cls, is_start: Tensor, is_padding: Tensor | None, device: torch.device) -> Self:
        """Takes boolean tensors of shape (batch, length), on the host. Each row's first token must be a start."""
        offsets = F.pad(is_start.flatten().nonzero()[:, 0], (0, 1), value=is_start.numel())
        return cls(
            numbers=upload(is_start.cumsum(1), device),
            offsets=upload(offsets.int(), device),
            longest=int(offsets.diff().max()),
            is_padding=None if is_padding is None else upload(is_padding, device),
            is_start=is_start,
        )

    @cached_property
    def dense(self) -> Tensor:
        """(batch, 1, length, length), boolean: whether a query and a key are in the same run. Built once."""
        return self.between(slice(None), slice(None))

    def between(self, queries: slice, keys: slice) -> Tensor:
        """That part of `dense`."""
        is_visible = self.numbers[:, queries, None] == self.numbers[:, None, keys]
        if self.is_padding is not None:
            is_visible &= ~self.is_padding[:, None, keys]
        return is_visible[:, None]

    def first_key(self, query: int) -> int:
        """The earliest key that the query at this position sees in any row."""
        positions = torch.arange(query + 1, device="cpu")
        return int((self.is_start[:, : query + 1] * positions).amax(1).min())


def causal_band(queries: int, keys: int, window: int, device: torch.device) -> Tensor:
    """(queries, keys), boolean: the keys at or before each query, and at most `window` of them unless that is 0."""
    query_positions = torch.arange(keys - queries, keys, device=device)
    distance = query_positions[:, None] - torch.arange(keys, device=device)
    return (distance >= 0) & (distance < (window or keys))


def within_band(tensor: Tensor | None, band: Tensor) -> Tensor:
    """A boolean or additive mask that also hides the keys outside the band."""
    if tensor is None:
        return band
    return tensor & band if tensor.dtype == torch.bool else tensor.where(band, tensor + torch.finfo(tensor.dtype).min)


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """A boolean mask as eager attention takes it."""
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, torch.finfo(dtype).min)


class CausalMask(LazyTensor):
    """To transformers, a mask of shape (batch, 1, length, length), which it hands to each attention module.

    oslo's attention reads `window` and `documents`. The tensor is built only if other code computes with it.
    """

    window: int  # 0 for none
    documents: Documents | None  # None if each row is one document

    @classmethod
    def of(
        cls, rows: int, length: int, documents: Documents | None, dtype: torch.dtype, device: torch.device, window: int
    ) -> Self:
        """`dtype` is boolean, or for eager attention floating."""
        mask = cls.with_shape((rows, 1, length, length), dtype, device)
        mask.window = window if window < length else 0
        mask.documents = documents
        return mask

    @property
    def is_plain(self) -> bool:
        """Whether it is what SDPA computes for `is_causal=True` and no mask."""
        return not self.window and self.documents is None

    def build(self) -> Tensor:
        length = self.shape[-1]
        band = causal_band(length, length, self.window, self.device)
        is_visible = band if self.documents is None else band & self.documents.dense
        return (additive(is_visible, self.dtype) if self.dtype.is_floating_point else is_visible).expand(self.shape)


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

    def with_dense_documents(self) -> "AttentionMask":
        """The same mask for code that knows no documents, which become its tensor."""
        return self if self.documents is None else self._replace(tensor=self.documents.dense, documents=None)

    def as_additive(self, dtype: torch.dtype) -> "AttentionMask":
        """The same keys, by a tensor that is added to the scores. A query that sees none then takes all alike."""
        mask = self.with_dense_documents()
        if mask.tensor is None or mask.tensor.is_floating_point():
            return mask
        return mask._replace(tensor=additive(mask.tensor, dtype))

    def for_tile(self, tile: range, queries: int, keys: int, device: torch.device) -> tuple[slice, "AttentionMask"]:
        """For some of the queries: the keys that they may see, and their mask over those, which is only a tensor."""
        own = slice(tile.start, tile.stop)
        earlier = keys - queries  # the keys before the first query
        first, stop = 0, keys
        # Under an additive mask, a query that sees no key takes the mean of all values, the later ones included.
        if self.is_causal and earlier >= 0 and (self.tensor is None or self.tensor.dtype == torch.bool):
            stop = earlier + tile.stop
            first = max(earlier + tile.start + 1 - (self.window or keys), 0)
            if self.documents is not None:
                first = max(first, self.documents.first_key(tile.start))
        seen = slice(first, stop)

        tensor = None
        if self.documents is not None:
            tensor = self.documents.between(own, seen)
        elif self.tensor is not None:
            tensor = self.tensor.expand(*self.tensor.shape[:-2], queries, keys)[..., own, seen]
        if self.is_causal:
            band = causal_band(len(tile), max(earlier + tile.stop - first, 0), self.window, device)
            tensor = within_band(tensor, F.pad(band, (0, stop - first - band.shape[1])))
        return seen, self._replace(tensor=tensor, is_causal=False, window=0, documents=None)

    def has_kernel(self, operation: str, x: Tensor, *others: Tensor | None) -> bool:
        """`native.supports`, for an operation that takes these tensors and this mask."""
        mask = self.tensor
        if mask is None:
            return native.supports(operation, x, *others)
        if mask.requires_grad:
            native.warn_of_fallback("the attention kernels give no gradient for a mask")
            return False
        if mask.device != x.device:
            raise RuntimeError(f"The mask is on {mask.device}, but attention is on {x.device}.")
        return native.supports(operation, x, *others, None if mask.dtype == torch.bool else mask)

    def tensor_for_kernel(self, shape: tuple[int, ...]) -> Tensor | None:
        """`tensor` as a view of `shape`, (batch, heads, queries, keys), whose rows are contiguous."""
        if self.tensor is None:
            return None
        whole_rows = self.tensor.expand(*self.tensor.shape[:-1], shape[-1])
        return with_contiguous_rows(whole_rows).expand(shape)
