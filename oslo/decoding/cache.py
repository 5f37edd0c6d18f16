"""Lets the native step write into a KV cache in place.

transformers' `DynamicCache` copies every layer for each token. Here a layer's `keys` and `values` become views of
longer buffers, so a token only moves the end of the view. The cache stays the ordinary object that it was: whoever
replaces those tensors, as beam search and `crop` do, just makes the next token start new buffers.
"""

import math
import weakref
from collections.abc import Sequence
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from oslo.decoding.layout import Context
from oslo.kernels import native
from oslo.kernels.paged_attention import ReadableInPlace

_LEAST_ROOM = 512  # tokens. Memory that is never written costs nothing


class CacheUse(NamedTuple):
    """How one block uses the cache."""

    layer: int
    kv_heads: int
    head_dim: int
    window: int  # of its mask, or 0
    tables: int  # which of a call's tables for RoPE it takes


class Room:
    """The cache's layers for a run of blocks, with room for the next tokens.

    Attributes:
        contexts: the native form of each block's `Context`.
        slots: of a paged cache.
        past: the tokens that each row has seen, with padding.
    """

    contexts: Any
    slots: Tensor | None = None
    past: int

    def advance(self, cache: Cache, tokens: int) -> None:
        """Makes the cache show the tokens that the step has written."""


class _Buffers(Room):
    def __init__(self, layers: Sequence[Any], uses: Sequence[CacheUse], room: int) -> None:
        self.uses = uses
        self.library = native.library("cpu")
        self.past = layers[0].get_seq_length()
        self.end = self.past + room
        self._buffers = []
        for layer, use in zip(layers, uses, strict=True):
            own_window = layer.sliding_window if layer.is_sliding else 0
            window = min(filter(None, (use.window, own_window)), default=0)
            dropped = self.past - layer.keys.shape[2]
            keys, values = _with_room(layer.keys, room), _with_room(layer.values, room)
            self._buffers.append(Context(keys, values, dropped, window, use.tables))
            # At once, so that only one layer is ever held twice.
            layer.keys = keys[:, :, :-room]
            layer.values = values[:, :, :-room]
        self._shown = _tensors_of(layers)
        self.contexts = native.required_library("cpu").DecodeStep.contexts(self._buffers)

    def is_shown_by(self, layers: Sequence[Any]) -> bool:
        return len(layers) == len(self._buffers) and all(map(is_, _tensors_of(layers), self._shown))

    def advance(self, cache: Cache, tokens: int) -> None:
        self.past += tokens
        layers = [cache.layers[use.layer] for use in self.uses]
        for layer, buffers in zip(layers, self._buffers, strict=True):
            stop = self.past - buffers.dropped
            count = stop
            if layer.is_sliding:
                layer.cumulative_length = self.past
                count = stop if layer.record_past else min(stop, layer.sliding_window - 1)
            layer.keys = buffers.keys.narrow(2, stop - count, count)
            layer.values = buffers.values.narrow(2, stop - count, count)
        self._shown = _tensors_of(layers)


class _Pages(Room):
    def __init__(self, storages: Sequence[Tensor], uses: Sequence[CacheUse]) -> None:
        self.storages = [weakref.ref(storage) for storage in storages]
        contexts = []
        for storage, use in zip(storages, uses, strict=True):
            keys, values = storage.unflatten(1, (2, use.kv_heads, use.head_dim)).permute(1, 2, 0, 3).split(1)
            contexts.append(Context(keys, values, 0, use.window, use.tables))
        self.contexts = native.required_library("cpu").DecodeStep.contexts(contexts)


# By the first of the run's cache layers, so that they end with the cache, and a copy of the cache has none.
_buffers: weakref.WeakKeyDictionary[object, _Buffers] = weakref.WeakKeyDictionary()


class CacheAccess:
    """Finds room in a call's cache for one run of blocks."""

    def __init__(self, uses: Sequence[CacheUse], dtype: torch.dtype) -> None:
        self._uses = uses
        self._dtype = dtype
        self._pages: _Pages | None = None
        # A paged cache learns a layer's size from its first keys.
        self._examples = [torch.empty(0, use.kv_heads, 1, use.head_dim, dtype=dtype, device="cpu") for use in uses]

    def takes(self, cache: Any, rows: int) -> bool:
        """Whether `room` can be called. It changes nothing."""
        if isinstance(cache, ReadableInPlace):
            return True
        if type(cache) is not DynamicCache or cache.offloading or len(cache.layers) <= self._uses[-1].layer:
            return False
        layers = [cache.layers[use.layer] for use in self._uses]
        if not all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers):
            return False
        if (known := self._known_buffers(layers)) is not None and known.is_shown_by(layers):
            return len(layers[0].keys) == rows
        past = layers[0].get_seq_length()
        return past > 0 and all(self._fits(*pair, rows, past) for pair in zip(layers, self._uses, strict=True))

    def past(self, cache: Any) -> int:
        """The tokens that each row has seen, with padding."""
        return int(cache.get_seq_length(self._uses[0].layer))

    def room(self, cache: Any, tokens: int = 1) -> Room:
        if isinstance(cache, ReadableInPlace):
            return self._paged_room(cache)
        layers = [cache.layers[use.layer] for use in self._uses]
        known = self._known_buffers(layers)
        is_intact = known is not None and known.is_shown_by(layers)
        if known is not None and is_intact and known.past + tokens <= known.end:
            return known
        # Room is wasted on a cache that someone replaces after each token.
        is_replaced = known is not None and not is_intact
        room = tokens if is_replaced else max(tokens, _LEAST_ROOM, layers[0].keys.shape[2])
        _buffers.pop(layers[0], None)
        del known
        _buffers[layers[0]] = _Buffers(layers, self._uses, room)
        return _buffers[layers[0]]

    def _known_buffers(self, layers: Sequence[Any]) -> _Buffers | None:
        known = _buffers.get(layers[0])
        return known if known and known.uses is self._uses and known.library is native.library("cpu") else None

    def _fits(self, layer: Any, use: CacheUse, rows: int, past: int) -> bool:
        if layer.get_seq_length() != past or (layer.is_sliding and layer.sliding_window < 2):
            return False
        shape = (rows, use.kv_heads, layer.keys.shape[2], use.head_dim)
        tensors = (layer.keys, layer.values)
        return all(type(x) is Tensor and x.is_cpu and x.dtype == self._dtype and x.shape == shape for x in tensors)

    def _paged_room(self, cache: ReadableInPlace) -> Room:
        pages = [cache.pages(k, k, use.layer) for k, use in zip(self._examples, self._uses, strict=True)]
        storages = [page.storage for page in pages]
        known = self._pages
        if known is None or not all(held() is storage for held, storage in zip(known.storages, storages, strict=True)):
            known = self._pages = _Pages(storages, self._uses)
        known.slots = pages[0].slots
        known.past = known.slots.shape[1] - 1
        return known


def _tensors_of(layers: Sequence[Any]) -> list[Tensor]:
    return [tensor for layer in layers for tensor in (layer.keys, layer.values)]


def _with_room(tensor: Tensor, room: int) -> Tensor:
    """(rows, heads, length, head_dim) -> a copy that is longer by `room`."""
    rows, heads, length, head_dim = tensor.shape
    shape = (rows, heads, length + room, head_dim)
    # NumPy's zeros are the system's untouched pages. Saving a view saves them too, so they must hold no old data.
    zeros = np.zeros(math.prod(shape), f"int{8 * tensor.element_size()}")
    longer = torch.from_numpy(zeros).view(tensor.dtype).view(shape)
    longer[:, :, :length] = tensor
    return longer
