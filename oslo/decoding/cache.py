"""Finds the place in a call's KV cache where the native step reads the earlier tokens and writes the new one.

transformers' `DynamicCache` copies every layer for each token, so its layers are given room to be written in place. A
roomy layer has longer buffers and no `keys` or `values`. Whoever asks for those, or sets anything, or copies the layer,
first turns it back into the plain layer that it stands for, with contiguous tensors of exactly its tokens. So nobody
else ever sees the buffers, and nothing can make them stale.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from oslo.decoding.layout import NativeContext
from oslo.kernels import native

_LEAST_SPARE = 16  # tokens
_SPARE_SHARE = 4  # full buffers grow by a quarter
_SHOWS_TENSORS = frozenset({"keys", "values", "__dict__", "__reduce_ex__"})


@dataclass(slots=True)
class Buffers:
    keys: Tensor  # (rows, kv_heads, capacity, head_dim)
    values: Tensor
    dropped: int  # the tokens that a row has seen before the first in the buffers
    seen: int  # all that a row has seen, with padding
    most_kept: int | None  # by a sliding layer

    def has_room(self, tokens: int) -> bool:
        return self.seen + tokens - self.dropped <= self.keys.shape[2]

    def kept(self) -> tuple[Tensor, Tensor]:
        """Views of what the plain layer would hold."""
        stop = self.seen - self.dropped
        start = 0 if self.most_kept is None else max(0, stop - self.most_kept)
        return self.keys[:, :, start:stop], self.values[:, :, start:stop]


class RoomyLayer(DynamicLayer):
    buffers: Buffers

    def __getattribute__(self, name: str) -> Any:
        if name in _SHOWS_TENSORS:
            _make_plain(self)
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: object) -> None:
        _make_plain(self)
        setattr(self, name, value)

    def get_seq_length(self) -> int:
        return self.buffers.seen


class RoomySlidingWindowLayer(RoomyLayer, DynamicSlidingWindowLayer):
    @property
    def cumulative_length(self) -> int:  # type: ignore[override]  # a write makes the layer plain first
        return self.buffers.seen


_ROOMY_CLASS: dict[type, type] = {DynamicLayer: RoomyLayer, DynamicSlidingWindowLayer: RoomySlidingWindowLayer}
_PLAIN_CLASS = {roomy: plain for plain, roomy in _ROOMY_CLASS.items()}


def _stored_tensors(layer: Any) -> tuple[Tensor, Tensor] | None:
    """The keys and the values, or their buffers, with the layer left as it is. None if it cannot be given room."""
    if type(layer) in _PLAIN_CLASS:
        return layer.buffers.keys, layer.buffers.values
    if type(layer) not in _ROOMY_CLASS or not layer.get_seq_length() or (layer.is_sliding and layer.sliding_window < 2):
        return None
    return (layer.keys, layer.values) if layer.keys.shape[2] <= layer.get_seq_length() else None


def _make_room(layer: Any, tokens: int) -> Buffers:
    """The layer's buffers, with room for so many more tokens. Whoever writes some adds them to `seen`."""
    if type(layer) in _PLAIN_CLASS:
        if layer.buffers.has_room(tokens):
            return layer.buffers
        keys, values = layer.buffers.kept()
        tokens = max(tokens, _LEAST_SPARE, keys.shape[2] // _SPARE_SHARE)
    else:  # nothing to spare yet: beam search, for one, replaces the tensors after each token
        keys, values = layer.keys, layer.values
    seen = layer.get_seq_length()
    most_kept = layer.sliding_window - 1 if layer.is_sliding and not layer.record_past else None
    buffers = Buffers(_longer(keys, tokens), _longer(values, tokens), seen - keys.shape[2], seen, most_kept)

    _attributes_of(layer).update(keys=None, values=None, buffers=buffers)
    object.__setattr__(layer, "__class__", _ROOMY_CLASS.get(type(layer), type(layer)))
    return buffers


def _make_plain(layer: object) -> None:
    """Leaves the layer as transformers would have it. Several threads may do that at once, to copy one cache."""
    attributes = _attributes_of(layer)
    if (buffers := attributes.get("buffers")) is not None:
        keys, values = buffers.kept()
        attributes.update(keys=_exact(keys), values=_exact(values))
        if isinstance(layer, DynamicSlidingWindowLayer):
            attributes.update(cumulative_length=buffers.seen)
    object.__setattr__(layer, "__class__", _PLAIN_CLASS.get(type(layer), type(layer)))
    attributes.pop("buffers", None)


def give_back_room(cache: object) -> None:
    """Frees what the cache's layers have to spare."""
    if type(cache) is DynamicCache:
        for layer in cache.layers:
            if type(layer) in _PLAIN_CLASS:
                _make_plain(layer)


def _attributes_of(layer: object) -> dict[str, Any]:
    return object.__getattribute__(layer, "__dict__")


def _longer(tensor: Tensor, tokens: int) -> Tensor:
    """(rows, heads, length, head_dim) -> a copy that is longer by `tokens`, which are not initialised."""
    rows, heads, length, head_dim = tensor.shape
    longer = tensor.new_empty(rows, heads, length + tokens, head_dim)
    longer[:, :, :length] = tensor
    return longer


def _exact(view: Tensor) -> Tensor:
    """A contiguous tensor that fills its storage, since `torch.save` writes all of that."""
    return view if view.nbytes == view.untyped_storage().nbytes() else view.clone(memory_format=torch.contiguous_format)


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

    def takes(self, cache: Cache, rows: int) -> bool:
        """Whether `room` can be called. It changes nothing."""
        if not self._uses:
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
        all_buffers, contexts = [], []
        for use in self._uses:
            layer: Any = cache.layers[use.layer]  # `takes` has found it to be dynamic
            own_window = layer.sliding_window if layer.is_sliding else 0
            window = min(filter(None, (use.window, own_window)), default=0)
            buffers = _make_room(layer, tokens)
            all_buffers.append(buffers)
            contexts.append(NativeContext(buffers.keys, buffers.values, buffers.dropped, window, use.tables))
        return Room(_native_form(contexts), all_buffers[0].seen, all_buffers, held=held)

    def _fits(self, layer: Any, use: CacheUse, rows: int, past: int) -> bool:
        tensors = _stored_tensors(layer)
        if tensors is None or layer.get_seq_length() != past:
            return False
        shape = (rows, use.kv_heads, tensors[0].shape[2], use.head_dim)
        return all(type(x) is Tensor and x.is_cpu and x.dtype == self._dtype and x.shape == shape for x in tensors)


def _native_form(contexts: Sequence[NativeContext]) -> object:
    return native.required_library("cpu").DecodeStep.contexts(contexts)
