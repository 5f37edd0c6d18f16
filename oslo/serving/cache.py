"""A key-value cache that rows can join and leave. They end together, so the shorter ones are padded on the left."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicLayer

_SPARE = 64  # positions, at least, that a buffer has room for beyond those in use


class GrowingLayer(DynamicLayer):
    """Writes each token in place, where transformers' layer would copy all that it holds."""

    is_initialized: bool
    keys: Tensor
    values: Tensor
    _buffers: list[Tensor]

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.fill([(key_states, value_states)], key_states.shape[2])
            return self.keys, self.values
        start, stop = self.keys.shape[2], self.keys.shape[2] + key_states.shape[2]
        if stop > self._buffers[0].shape[2]:
            self.fill([(self.keys, self.values)], start, stop)
        keys, values = self._buffers
        keys.narrow(2, start, stop - start).copy_(key_states)
        values.narrow(2, start, stop - start).copy_(value_states)
        self.keys, self.values = keys.narrow(2, 0, stop), values.narrow(2, 0, stop)
        return self.keys, self.values

    def fill(self, parts: Sequence[tuple[Tensor, Tensor]], length: int, room: int = 0) -> None:
        """With the last `length` positions of the parts' rows. Each part is (rows, heads, its length, width)."""
        room, self._buffers = max(room, length), []
        for tensors in zip(*parts, strict=True):
            first, row = tensors[0], 0
            buffer = first.new_empty(
                sum(map(len, tensors)), first.shape[1], room + max(_SPARE, room // 8), first.shape[3]
            )
            for tensor in tensors:
                padding, rows = max(length - tensor.shape[2], 0), buffer[row : row + len(tensor)]
                rows[:, :, :padding] = 0  # masked, but a NaN there would still spread
                rows[:, :, padding:length] = tensor[:, :, padding - length :]
                row += len(tensor)
            self._buffers.append(buffer)
        self.keys, self.values = (buffer[:, :, :length] for buffer in self._buffers)
        self.device, self.is_initialized = self.keys.device, True


def new_cache() -> Cache:
    cache = DynamicCache()
    cache.layer_class_to_replicate = GrowingLayer
    return cache


def gathered(sources: Sequence[tuple[Cache, Sequence[int]]], length: int) -> Cache:
    """Those rows of those caches, which are used up layer by layer, so that no more than one is held twice."""
    cache = new_cache()
    while sources[0][0].layers:
        layers = [(source.layers.pop(0), rows) for source, rows in sources]
        cache.layers.append(layer := GrowingLayer())
        layer.fill([(one.keys[run], one.values[run]) for one, rows in layers for run in _runs(rows)], length)
    return cache


def _runs(rows: Sequence[int]) -> list[slice]:
    starts = [row for row in rows if row - 1 not in rows]
    return [
        slice(start, stop + 1) for start, stop in zip(starts, (row for row in rows if row + 1 not in rows), strict=True)
    ]
