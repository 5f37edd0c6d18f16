"""Finds the place in a call's KV cache where the native step reads the earlier tokens and writes the new one.

transformers' `DynamicCache` copies every layer for each token, so its layers are given room to be written in place. A
roomy layer has longer buffers and no `keys` or `values`. Whoever asks for those, or sets anything, or copies the layer,
first turns it back into the plain layer that it stands for, with contiguous tensors of exactly its tokens. So nobody
else ever sees the buffers, and nothing can make them stale. Recurrent states are written in place,
as transformers writes them.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer

from oslo.decoding.layout import NativeKeys, NativeStates
from oslo.decoding.uses import BlockInStep, KeyUse, Room, StateUse, each_with_source, narrowest, native_contexts
from oslo.mixers.flat.storage import Storage
from oslo.mixers.latent_attention import expansion_of, keeps_latents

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
    joint: Tensor | None  # if the keys and the values lie side by side in it
    dtypes: tuple[torch.dtype, torch.dtype]  # the layer's own. Under autocast they may differ, and both get the wider

    def has_room(self, tokens: int) -> bool:
        return self.seen + tokens - self.dropped <= self.keys.shape[2]

    def kept(self) -> tuple[Tensor, Tensor]:
        """What the plain layer would hold, as views where the dtypes allow."""
        stop = self.seen - self.dropped
        start = 0 if self.most_kept is None else max(0, stop - self.most_kept)
        return self.keys[:, :, start:stop].to(self.dtypes[0]), self.values[:, :, start:stop].to(self.dtypes[1])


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


def _make_room(layer: Any, tokens: int, is_joint: bool) -> Buffers:
    """The layer's buffers, with room for so many more tokens. Whoever writes some adds them to `seen`."""
    if type(layer) in _PLAIN_CLASS:
        if layer.buffers.has_room(tokens) and (layer.buffers.joint is not None) == is_joint:
            return layer.buffers
        keys, values = layer.buffers.kept()
        tokens = max(tokens, _LEAST_SPARE, keys.shape[2] // _SPARE_SHARE)
    else:  # nothing to spare yet: beam search, for one, replaces the tensors after each token
        keys, values = layer.keys, layer.values
    seen = layer.get_seq_length()
    most_kept = layer.sliding_window - 1 if layer.is_sliding and not layer.record_past else None
    dtypes = keys.dtype, values.dtype
    keys, values = (x.to(torch.promote_types(*dtypes)) for x in (keys, values))
    joint = _longer(torch.cat([keys, values], dim=-1), tokens) if is_joint else None
    widths = [keys.shape[-1], values.shape[-1]]
    longer = (_longer(keys, tokens), _longer(values, tokens)) if joint is None else joint.split(widths, dim=-1)
    buffers = Buffers(longer[0], longer[1], seen - keys.shape[2], seen, most_kept, joint, dtypes)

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


class CacheAccess:
    """Finds room in a call's cache for one run of blocks. `dtype` is that of their weights."""

    def __init__(
        self, members: Sequence[BlockInStep], keys: Sequence[KeyUse], states: Sequence[StateUse], dtype: torch.dtype
    ) -> None:
        self._given = [(member.window, member.tables) for member in members]
        self._keys = keys
        self._states = states
        self._stored = [(use, use.layer) for use in keys if use.layer is not None]
        self._layers = [*(layer for _, layer in self._stored), *(use.layer for use in states)]
        self._dtype = dtype

    def takes(self, cache: Cache, rows: int, adapted: Collection[nn.Module]) -> bool:
        """Whether `room` can be called. It changes nothing. `adapted` is as in `Storage`."""
        if not self._layers:
            return True
        if type(cache) is not DynamicCache or cache.offloading:
            return False
        if not all(0 <= layer < len(cache.layers) for layer in self._layers):
            return False
        past = self.past(cache)
        has_keys = all(self._holds_keys(cache.layers[layer], use, rows, past, adapted) for use, layer in self._stored)
        return has_keys and all(_holds_states(cache.layers[use.layer], use, rows) for use in self._states)

    def past(self, cache: Cache) -> int:
        """The tokens that each row has seen, with padding. Zero if there is no mixer, since none then counts them."""
        return int(cache.get_seq_length(self._layers[0])) if self._layers else 0

    def room(self, cache: Cache, tokens: int, held: Sequence[object]) -> Room:
        past = self.past(cache)
        layers: Any = cache.layers if self._layers else ()  # `takes` has found what they are
        all_buffers = []

        def stored_keys(use: KeyUse) -> NativeKeys:
            layer = layers[use.layer]
            buffers = _make_room(layer, tokens, use.is_latent)
            all_buffers.append(buffers)
            keys, values = (buffers.keys, buffers.values) if buffers.joint is None else (buffers.joint, buffers.keys)
            expansion = expansion_of(use.module, Storage(self._dtype, keys.device)) if use.is_latent else None
            window = layer.sliding_window if layer.is_sliding else 0
            return NativeKeys(keys, values, buffers.dropped, window, 0, 0, expansion)

        def advance(added: int) -> None:
            for buffers in all_buffers:
                buffers.seen = past + added
            for layer in with_states:
                layer.cumulative_length_linear.add_(added)

        keys = []
        for use, found in zip(self._keys, each_with_source(self._keys, stored_keys), strict=True):
            window, tables = self._given[use.block]
            keys.append(found._replace(window=narrowest(found.window, use.window, window), tables=tables))
        with_states = [layers[use.layer] for use in self._states]
        states = [NativeStates(layer.conv_states[0].mT, layer.recurrent_states[0]) for layer in with_states]
        return Room(native_contexts(keys, states), (held, keys, states), past, advance=advance)

    def _holds_keys(self, layer: Any, use: KeyUse, rows: int, past: int, adapted: Collection[nn.Module]) -> bool:
        tensors = _stored_tensors(layer)
        if tensors is None or layer.get_seq_length() != past:
            return False
        widths = use.key_width, use.value_width
        if use.is_latent:  # transformers keeps the latents as its keys, and the shared features as its values
            widths = use.value_width, use.key_width - use.value_width
            if not keeps_latents(use.module, Storage(self._dtype, tensors[0].device, adapted)):
                return False
        shapes = [(rows, use.kv_heads, tensors[0].shape[2], width) for width in widths]
        return all(map(_is_plain, tensors, shapes))


def _holds_states(layer: Any, use: StateUse, rows: int) -> bool:
    """A layer that records its past, so that tokens can be taken back, does not write in place."""
    if type(layer) is not LinearAttentionLayer or layer.record_past or not layer.has_previous_state[0]:
        return False
    state: Any = layer.recurrent_states[0]
    has_state = use.shape is None or (_is_plain(state, (rows, *use.shape)) and state.is_contiguous())
    return has_state and _is_plain(layer.conv_states[0], (rows, use.channels, use.taps))


def _is_plain(x: object, shape: tuple[int, ...]) -> bool:
    return type(x) is Tensor and x.is_cpu and x.dtype in (torch.float32, torch.bfloat16) and x.shape == shape
