"""Finds the place in a call's KV cache where the native step reads the earlier tokens and writes the new one."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache, DynamicCache

from oslo.decoding.layout import NativeContext
from oslo.decoding.roomy import Buffers, make_room, stored_tensors
from oslo.kernels import native
from oslo.kernels.paged_attention import ReadableInPlace


class CacheUse(NamedTuple):
    """How one attention branch uses the cache."""

    layer: int
    kv_heads: int
    head_dim: int
    window: int  # of its mask, or 0
    tables: int  # which of a call's tables for RoPE it takes


class Room(NamedTuple):
    """The cache's layers for a run of blocks, with room for the next tokens. It serves one call of the model.

    Attributes:
        contexts: the native form of each attention branch's `NativeContext`.
        past: the tokens that each row has seen, with padding.
        buffers: of a `DynamicCache`.
        slots: of a paged cache.
        held: all other memory that the step reads by address, which then cannot be freed.
    """

    contexts: object
    past: int
    buffers: Sequence[Buffers] = ()
    slots: Tensor | None = None
    held: Sequence[object] = ()

    def advance(self, tokens: int) -> None:
        """Makes the cache show the tokens that the step has written."""
        for buffers in self.buffers:
            buffers.seen = self.past + tokens


class CacheAccess:
    """Finds room in a call's cache for one run of blocks."""

    def __init__(self, uses: Sequence[CacheUse], dtype: torch.dtype) -> None:
        self._uses = uses
        self._dtype = dtype
        self._pages: tuple[list[weakref.ref[Tensor]], object] | None = (
            None  # a paged cache's storages, and their contexts
        )
        # A paged cache learns a layer's size from its first keys.
        self._examples = [torch.empty(0, use.kv_heads, 1, use.head_dim, dtype=dtype, device="cpu") for use in uses]

    def takes(self, cache: Cache, rows: int) -> bool:
        """Whether `room` can be called. It changes nothing."""
        if isinstance(cache, ReadableInPlace) or not self._uses:
            return True
        if type(cache) is not DynamicCache or cache.offloading:
            return False
        if not all(0 <= use.layer < len(cache.layers) for use in self._uses):
            return False
        past = self.past(cache)
        return all(self._fits(cache.layers[use.layer], use, rows, past) for use in self._uses)

    def past(self, cache: Cache) -> int:
        """The tokens that each row has seen, with padding. Zero if no branch attends, since none then counts them."""
        return int(cache.get_seq_length(self._uses[0].layer)) if self._uses else 0

    def room(self, cache: Cache, tokens: int, held: Sequence[object]) -> Room:
        if not self._uses:
            return Room(_native_form([]), past=0, held=held)
        if isinstance(cache, ReadableInPlace):
            return self._paged_room(cache, held)
        all_buffers, contexts = [], []
        for use in self._uses:
            layer: Any = cache.layers[use.layer]  # `takes` has found it to be dynamic
            own_window = layer.sliding_window if layer.is_sliding else 0
            window = min(filter(None, (use.window, own_window)), default=0)
            buffers = make_room(layer, tokens)
            all_buffers.append(buffers)
            contexts.append(NativeContext(buffers.keys, buffers.values, buffers.dropped, window, use.tables))
        return Room(_native_form(contexts), all_buffers[0].seen, all_buffers, held=held)

    def _fits(self, layer: Any, use: CacheUse, rows: int, past: int) -> bool:
        tensors = stored_tensors(layer)
        if tensors is None or layer.get_seq_length() != past:
            return False
        shape = (rows, use.kv_heads, tensors[0].shape[2], use.head_dim)
        return all(type(x) is Tensor and x.is_cpu and x.dtype == self._dtype and x.shape == shape for x in tensors)

    def _paged_room(self, cache: ReadableInPlace, held: Sequence[object]) -> Room:
        pages = [cache.pages(k, k, use.layer) for k, use in zip(self._examples, self._uses, strict=True)]
        storages = [page.storage for page in pages]
        known = self._pages
        if known is None or not all(ref() is storage for ref, storage in zip(known[0], storages, strict=True)):
            contexts = []
            for storage, use in zip(storages, self._uses, strict=True):
                keys, values = storage.unflatten(1, (2, use.kv_heads, use.head_dim)).permute(1, 2, 0, 3).split(1)
                contexts.append(NativeContext(keys, values, 0, use.window, use.tables))
            known = self._pages = list(map(weakref.ref, storages)), _native_form(contexts)
        slots = pages[0].slots
        return Room(known[1], slots.shape[1] - 1, slots=slots, held=[*held, *storages])


def _native_form(contexts: Sequence[NativeContext]) -> object:
    return native.required_library("cpu").DecodeStep.contexts(contexts)
