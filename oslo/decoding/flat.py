"""Finds the pages and the states of a flat batch: the very ones that the fused modules use, since steps alternate."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor
from transformers import Cache

from oslo.decoding.layout import NativeFlatRows, NativeKeys, NativeStates
from oslo.decoding.uses import BlockInStep, KeyUse, Room, StateUse, each_with_source, narrowest, native_contexts
from oslo.families.formula import member
from oslo.mixers.flat.cache import FlatCache, FlatMask
from oslo.mixers.flat.storage import Storage
from oslo.mixers.latent_attention import expansion_of, keeps_latents
from oslo.mixers.recurrent.forward import states_of

# With more of prompts' tokens than this, the fused modules are faster: they take a prompt's attention and recurrences
# in tiles, where the step takes them token by token.
MOST_PROMPT_TOKENS = 128


def is_for_step(cache: Cache, x: Tensor) -> bool:
    """Whether these tokens or hidden states, (rows, length, ...), are few enough. It is the same on all ranks."""
    if not isinstance(cache, FlatCache):
        return x.shape[1] == 1 and len(x) > 0
    tokens, chunks = len(cache.tokens.chunks), len(cache.tokens.offsets) - 1
    return x.shape[:2] == (1, tokens) and tokens - chunks <= MOST_PROMPT_TOKENS


def answers_in(cache: Cache) -> object:
    """What lasts from one token of an answer to the next."""
    return cache.storage if isinstance(cache, FlatCache) else cache


class _Contexts(NamedTuple):
    places: Mapping[int, int]  # the storage's own, which it replaces when it discards its contents
    in_native_form: object


class FlatAccess:
    """For one run of blocks.

    Args:
        is_whole_pass: whether no other attention runs in a pass, so that the blocks always have the same pages.
    """

    def __init__(
        self, members: Sequence[BlockInStep], keys: Sequence[KeyUse], states: Sequence[StateUse], is_whole_pass: bool
    ) -> None:
        self._tables = [one.tables for one in members]
        self._keys = keys
        self._states = states
        self._is_whole_pass = is_whole_pass
        self._known: weakref.WeakKeyDictionary[Storage, _Contexts] = weakref.WeakKeyDictionary()

    def takes(self, cache: FlatCache, mask_of: Callable[[int], object]) -> bool:
        """Whether `room` can be called. It changes nothing. `mask_of` is given a block's place among the step's."""
        if self._states and cache.slots is None:
            return False
        return self._contexts_of(cache.storage) is not None or all(
            isinstance(mask_of(use.block), FlatMask) and (not use.is_latent or keeps_latents(use.module, cache.storage))
            for use in self._keys
        )

    def room(self, cache: FlatCache, mask_of: Callable[[int], FlatMask], held: Sequence[object]) -> Room:
        storage = cache.storage
        contexts = self._contexts_of(storage)
        if contexts is None:
            contexts = self._new_contexts(cache, mask_of)
            if self._is_whole_pass:
                self._known[storage] = _Contexts(storage.places, contexts)
        pages = [cache.tables[pool] for pool in sorted(cache.tables)]
        rows = NativeFlatRows(cache.tokens.chunks, cache.tokens.positions, pages, *cache.slots or ())
        return Room(contexts, (held, storage), flat=rows)

    def _contexts_of(self, storage: Storage) -> object:
        known = self._known.get(storage)
        return known.in_native_form if known is not None and known.places is storage.places else None

    def _new_contexts(self, cache: FlatCache, mask_of: Callable[[int], FlatMask]) -> object:
        storage = cache.storage

        def stored_keys(use: KeyUse) -> NativeKeys:
            window = narrowest(use.window, mask_of(use.block).window)
            pages = cache.pages(use.module, window, use.kv_heads, use.key_width, use.value_width, use.is_latent)
            expansion = expansion_of(use.module, storage) if use.is_latent else None
            pool = sorted(cache.tables).index(storage.pool_of(window))
            return NativeKeys(pages.keys, pages.values, 0, window, 0, pool, expansion)

        found = zip(self._keys, each_with_source(self._keys, stored_keys), strict=True)
        keys = [one._replace(tables=self._tables[use.block]) for use, one in found]
        modules = [use.module for use in self._states]
        states = [states_of(one, member(one, "formula"), member(one, "division"), storage) for one in modules]
        return native_contexts(keys, [NativeStates(*one) for one in states])
