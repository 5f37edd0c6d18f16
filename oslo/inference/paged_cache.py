"""Keys and values in blocks, behind transformers' `Cache` interface.

A rank keeps one tensor for each layer that it holds, with a row (a slot) for each token. A call writes its new tokens
to their slots. Each layer then gathers the slots of the call's requests into one buffer that all layers reuse, padded
on the left. So the model's own attention runs unchanged, and padding is never stored. In decoding on a CPU, the native
step or a fused attention module reads the slots in place instead.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from oslo.inference.request import BLOCK_TOKENS, Chunk
from oslo.kernels.paged_attention import PADDING_SLOT, Pages, ReadableInPlace

FIRST_SLOT = PADDING_SLOT + 1  # of block 0
_SLOTS_OF_FIRST_BLOCK = FIRST_SLOT + np.arange(BLOCK_TOKENS)


class KvPool:
    """Learns each layer's size from its first keys and values, so it has only this rank's layers and heads."""

    def __init__(self, blocks: int) -> None:
        self.slots = FIRST_SLOT + blocks * BLOCK_TOKENS
        self.layers: dict[int, Tensor] = {}  # (slots, features of a token's keys and then of its values)
        self.key_features: dict[int, int] = {}
        self.feigned_padding = 0  # added to the length that a cache reports, to see whether the model heeds it
        self.gathers = 0  # how often a layer's tokens have been copied out for attention

    @property
    def bytes_per_token(self) -> int:
        return sum(layer[0].nbytes for layer in self.layers.values())

    def add_layer(self, index: int, keys: Tensor, values: Tensor) -> None:
        """keys, values: (rows, heads, tokens, head_dim)."""
        self.key_features[index] = keys.shape[1] * keys.shape[3]
        self.layers[index] = self._storage(keys, self.key_features[index] + values.shape[1] * values.shape[3])

    def resize(self, blocks: int) -> None:
        """Discards the contents."""
        self.slots = FIRST_SLOT + blocks * BLOCK_TOKENS
        self.layers = {index: self._storage(layer, layer.shape[1]) for index, layer in self.layers.items()}

    def _storage(self, like: Tensor, features: int) -> Tensor:
        storage = like.new_empty(self.slots, features)  # on a CPU, a page takes memory only once it is written
        storage[PADDING_SLOT] = 0  # padding is masked, but a NaN there would still spread
        return storage


def slots_of(chunks: Sequence[Chunk], length: int) -> np.ndarray:
    """(rows, length): the slot of each request's tokens up to its chunk's end, padded on the left."""
    slots = np.full((len(chunks), length), PADDING_SLOT, np.int64)
    for row, chunk in zip(slots, chunks, strict=True):
        by_block = np.add.outer(np.multiply(chunk.blocks, BLOCK_TOKENS), _SLOTS_OF_FIRST_BLOCK)
        row[-chunk.stop :] = by_block.ravel()[: chunk.stop]
    return slots


class _Buffer:
    """Tokens as the pool stores them, with views of them as attention takes them: (rows, heads, length, head_dim)."""

    def __init__(self, keys: Tensor, values: Tensor, length: int) -> None:
        features = [part.shape[1] * part.shape[3] for part in (keys, values)]
        self.flat = keys.new_empty(len(keys) * length, sum(features))
        key_part, value_part = self.flat.view(len(keys), length, -1).split(features, 2)
        self.keys = key_part.unflatten(2, (keys.shape[1], -1)).transpose(1, 2)
        self.values = value_part.unflatten(2, (values.shape[1], -1)).transpose(1, 2)


class PagedCache(Cache, ReadableInPlace):
    """The pool as one call of the model sees it.

    Args:
        slots: (rows, length), of each row's tokens.
        new_tokens: how many of those, at the end of each row, the call reads.
    """

    def __init__(self, pool: KvPool, slots: Tensor, new_tokens: int) -> None:
        super().__init__(layers=[])
        self._pool = pool
        self._length = slots.shape[1]
        self._new_tokens = new_tokens
        self._slots = slots
        self._all_slots = slots.flatten()
        self._new_slots = slots[:, -new_tokens:].flatten()
        self._buffers: dict[tuple[torch.Size, torch.Size], tuple[_Buffer, _Buffer]] = {}
        self._updated: set[int] = set()

    def pages(self, k: Tensor, v: Tensor, layer_idx: int) -> Pages:
        return Pages(self._storage_to_update(k, v, layer_idx), self._slots)

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """The results are valid until the next layer's update."""
        storage = self._storage_to_update(key_states, value_states, layer_idx)
        shapes = key_states.shape, value_states.shape
        if shapes not in self._buffers:
            self._buffers[shapes] = (
                _Buffer(key_states, value_states, self._new_tokens),
                _Buffer(key_states, value_states, self._length),
            )
        new, gathered = self._buffers[shapes]
        new.keys.copy_(key_states)
        new.values.copy_(value_states)
        storage.index_copy_(0, self._new_slots, new.flat)
        torch.index_select(storage, 0, self._all_slots, out=gathered.flat)
        self._pool.gathers += 1
        return gathered.keys, gathered.values

    def _storage_to_update(self, keys: Tensor, values: Tensor, layer_idx: int) -> Tensor:
        if layer_idx not in self._pool.layers:
            self._pool.add_layer(layer_idx, keys, values)
        self._updated.add(layer_idx)
        return self._pool.layers[layer_idx]

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return self._length if layer_idx in self._updated else self._length - self._new_tokens

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.get_query_offset(layer_idx) + self._pool.feigned_padding

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self._length, 0

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return -1
