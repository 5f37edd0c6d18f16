"""What the mixers of a step keep in a cache, whichever its kind, and the room that a cache has found for them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import nn

from oslo.decoding.layout import NativeContexts, NativeFlatRows, NativeKeys, NativeStates
from oslo.kernels import native


class KeyUse(NamedTuple):
    """One attention branch's.

    Attributes:
        layer: its index in transformers' cache. None if it reads the keys that an earlier block stores.
        is_latent: a key is a latent and then the shared features, and its value is that latent.
        shared_as: the name under which it leaves its keys for later blocks, or finds them.
        window: its own, or 0.
        block: its place among the step's.
    """

    module: nn.Module
    layer: int | None
    kv_heads: int
    key_width: int
    value_width: int
    is_latent: bool = False
    shared_as: str | None = None
    window: int = 0
    block: int = 0


class StateUse(NamedTuple):
    """One recurrence's. `shape` is that of a row's recurrent state, if it has one."""

    module: nn.Module
    layer: int
    taps: int
    channels: int
    shape: tuple[int, ...] | None
    block: int = 0


class BlockInStep(NamedTuple):
    """A block, and what the model gives it."""

    block: nn.Module
    window: int = 0  # of its mask, if the step is given padding alone
    tables: int = 0  # which of a call's tables for RoPE it takes


class Room(NamedTuple):
    """A cache's memory for a run of blocks, with room for the next tokens. It serves one call of the model.

    Attributes:
        contexts: from `native_contexts`.
        held: all other memory that the step reads by address, which then cannot be freed.
        past: the tokens that each sequence has seen, with padding. A flat batch has positions instead.
        advance: given how many tokens the step has added to each sequence, makes the cache show them.
    """

    contexts: object
    held: Sequence[object]
    past: int = 0
    flat: NativeFlatRows | None = None
    advance: Callable[[int], None] = lambda tokens: None


def narrowest(*windows: int) -> int:
    """0 stands for none."""
    return min(filter(None, windows), default=0)


def each_with_source(uses: Sequence[KeyUse], find: Callable[[KeyUse], NativeKeys]) -> list[NativeKeys]:
    """What `find` gives for each use that stores keys. Any other gets the same as the one whose keys it reads."""
    found: list[NativeKeys] = []
    shared: dict[str | None, NativeKeys] = {}
    for use in uses:
        if use.layer is not None:
            shared[use.shared_as] = find(use)
        found.append(shared[use.shared_as])
    return found


def native_contexts(keys: Sequence[NativeKeys], states: Sequence[NativeStates]) -> object:
    """It has the tensors' addresses, and keeps none alive."""
    return native.required_library("cpu").DecodeStep.contexts(NativeContexts(keys, states))
