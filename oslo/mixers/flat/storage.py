"""The tensors in which a rank keeps all its requests' keys, values and recurrent states.

A module's tensors are made when it first asks for them, so a rank has only its own layers and heads. They never move
after that. On a CPU, a part takes memory only once it is written.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from oslo.kernels.paged_attention import PAGE_TOKENS

# A pool is a set of numbered places: pages, or slots for states. Each window has a pool of pages, named by its size.
WHOLE_CONTEXT = 0  # the pool of pages for attention without a window
STATES = -1
SPARE = 0  # the place in each pool that no request has. Padding and idle rows are there


class Copy(NamedTuple):
    """Gives a place of a pool the contents of another, or zeros."""

    pool: int
    source: int | None
    target: int


class States(NamedTuple):
    """One recurrent mixer's, in fp32.

    Attributes:
        inputs: (slots, taps, channels), the convolution's last inputs, oldest first.
        recurrent: (slots, heads, *a head's state), as `kernels.recurrent` has it. None for a convolution alone.
    """

    inputs: Tensor
    recurrent: Tensor | None


class Storage:
    """`places` says how many each pool has. A window that is not in it goes by the pool of the whole context.

    Attributes:
        dtype: of keys and values.
        adapted: the layers to which some rows of a call add an adapter and others do not.
        steps_differ: whether a mixer leaves another state after a token of an answer than after the same in a prompt.
    """

    def __init__(self, dtype: torch.dtype, device: torch.device, adapted: Collection[nn.Module] = ()) -> None:
        self.dtype = dtype
        self.device = device
        self.adapted = adapted
        self.steps_differ = False
        self.resize({WHOLE_CONTEXT: 0})

    def resize(self, places: Mapping[int, int]) -> None:
        """Discards the contents."""
        self.places = dict(places)
        self._pages: dict[Hashable, tuple[Tensor, Tensor]] = {}
        self._states: dict[nn.Module, States] = {}
        self._derived: dict[nn.Module, Tensor] = {}
        self._tensors: dict[int, list[Tensor]] = defaultdict(list)  # by window, or under STATES
        self._zeroed: set[int] = set()  # slots, which a module that has yet to make its states must clear too

    def pool_of(self, window: int) -> int:
        return window if window in self.places else WHOLE_CONTEXT

    def bytes_per_place(self) -> Counter[int]:
        """Of a page for each window that a module has asked for, and of a slot for states."""
        return Counter({kind: sum(x[0].nbytes for x in tensors) for kind, tensors in self._tensors.items()})

    def pages(
        self, owner: Hashable, window: int, kv_heads: int, key_width: int, value_width: int, is_latent: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The keys and the values of `Pages`."""
        if owner not in self._pages:
            keys = self._new(window, (kv_heads, PAGE_TOKENS, key_width), self.dtype)
            shape = kv_heads, PAGE_TOKENS, value_width
            self._pages[owner] = keys, keys[..., :value_width] if is_latent else self._new(window, shape, self.dtype)
        return self._pages[owner]

    def all_pages(self) -> Collection[tuple[Tensor, Tensor]]:
        return self._pages.values()

    def states(self, module: nn.Module, taps: int, channels: int, recurrent: tuple[int, ...] | None) -> States:
        """`recurrent` is the shape of one request's state."""
        if module not in self._states:
            inputs = self._new(STATES, (taps, channels), torch.float32)
            state = None if recurrent is None else self._new(STATES, recurrent, torch.float32)
            self._states[module] = States(inputs, state)
        return self._states[module]

    def all_states(self) -> list[Tensor]:
        return [tensor for states in self._states.values() for tensor in states if tensor is not None]

    def derived(self, layer: nn.Module, compute: Callable[[], Tensor]) -> Tensor:
        """Something that follows from a layer's weights, which stay as they are for as long as the contents do."""
        if layer not in self._derived:
            self._derived[layer] = compute()
        return self._derived[layer]

    def copy(self, copies: Iterable[Copy]) -> None:
        for pool, source, target in copies:
            if source is None:
                self._zeroed.add(target)
            kinds = [kind for kind in self._tensors if self._pool_of_kind(kind) == pool]
            for tensor in (tensor for kind in kinds for tensor in self._tensors[kind]):
                tensor[target] = 0 if source is None else tensor[source]

    def _pool_of_kind(self, kind: int) -> int:
        return STATES if kind == STATES else self.pool_of(kind)

    def _new(self, kind: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        count = 1 + self.places.get(self._pool_of_kind(kind), 0)
        tensor = torch.empty(count, *shape, dtype=dtype, device=self.device)
        tensor[[SPARE, *self._zeroed] if kind == STATES else SPARE] = 0
        self._tensors[kind].append(tensor)
        return tensor
