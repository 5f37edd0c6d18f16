"""Rows in which a prompt stands once, followed by each of its completions.

    | prompt | completion | completion | prompt | completion | completion | a sequence alone | padding |

Linear layers see the tokens in that order. Attention and recurrences take the prompts first, and then the completions
side by side, each with its prompt's keys or last state.
"""

import enum
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from oslo.compat.derivatives import with_backward
from oslo.kernels import buffers
from oslo.mixers.rows import Rows
from oslo.transfer import upload

SEGMENTS = "segment_starts"  # the model's argument: (batch, length) on the host, with a `Segment` where one begins


class Segment(enum.IntEnum):
    PROMPT = 1
    COMPLETION = 2  # of the last prompt before it
    ALONE = 3
    PADDING = 4


class Bundle(NamedTuple):
    """The prompts of one length and their completions, which are padded on the right. Sequences alone have no prompts.

    Attributes:
        prompts: their number and their length.
        completions: their number and the longest's length.
        parents: (completions), the prompt of each.
    """

    prompts: tuple[int, int]
    completions: tuple[int, int]
    parents: Tensor


# Takes the tensors of a bundle's prompts or None, those of its completions, and `parents`. Each tensor is (sequences,
# length, ...). It returns a result for the prompts, if there are any, and one for the completions.
MixBundle = Callable[[Sequence[Tensor] | None, Sequence[Tensor], Tensor], Sequence[Tensor]]


@dataclass(frozen=True)
class _Gather:
    """Puts tokens in another order, with zeros for the padding. Its gradient is the `_Gather` that puts them back."""

    sources: Tensor
    padding: Tensor

    @classmethod
    def of(cls, sources: np.ndarray, device: torch.device) -> Self:
        """-1 stands for padding."""
        return cls(*(upload(torch.from_numpy(x), device) for x in (sources.clip(min=0), np.flatnonzero(sources < 0))))

    def __call__(self, x: Tensor) -> Tensor:
        gathered = buffers.empty(x, (len(self.sources), *x.shape[1:]))
        return torch.index_select(x, 0, self.sources, out=gathered).index_fill_(0, self.padding, 0)


class SharedPrompts(Rows):
    def __init__(self, segment_starts: Tensor, device: torch.device) -> None:
        super().__init__()
        self._bundles: list[Bundle] = []
        tokens: list[np.ndarray] = []
        for prompts, completions, parents in _bundles_in(segment_starts):
            prompt_tokens, completion_tokens = _side_by_side(prompts), _side_by_side(completions)
            parent_of = upload(torch.tensor(parents, device="cpu"), device)
            self._bundles.append(Bundle(prompt_tokens.shape, completion_tokens.shape, parent_of))
            tokens += [prompt_tokens.ravel(), completion_tokens.ravel()]
        self._sizes = [part.size for part in tokens]
        order = np.concatenate(tokens)
        places = np.full(segment_starts.numel(), -1)
        is_token = order >= 0
        places[order[is_token]] = is_token.nonzero()[0]
        self._to_bundles, self._to_rows = _Gather.of(order, device), _Gather.of(places, device)

    def by_bundles(self, mix: MixBundle, *tensors: Tensor) -> Tensor:
        """The tensors and the result are (batch, length, ...)."""
        parts = [with_backward(x.flatten(0, 1), self._to_bundles, self._to_rows).split(self._sizes) for x in tensors]
        outputs: list[Tensor] = []
        for index, bundle in enumerate(self._bundles):
            prompts = [of[2 * index].unflatten(0, bundle.prompts) for of in parts] if bundle.prompts[0] else None
            completions = [of[2 * index + 1].unflatten(0, bundle.completions) for of in parts]
            outputs += (y.flatten(0, 1) for y in mix(prompts, completions, bundle.parents))
        return with_backward(torch.cat(outputs), self._to_rows, self._to_bundles).unflatten(0, tensors[0].shape[:2])

    def recur(self, mixed: Callable[[list[Tensor], Any], Tensor], *tensors: Tensor) -> Tensor:
        """`mixed` is a recurrence over whole sequences, which takes their tensors and a cache or None."""
        return self.by_bundles(partial(_recur, mixed), *tensors)


def _bundles_in(segment_starts: Tensor) -> Iterator[tuple[list[range], list[range], list[int]]]:
    """The tokens of each bundle's prompts and of its completions, in the flattened rows, and its `parents`."""
    kinds = segment_starts.flatten().numpy()
    starts = kinds.nonzero()[0].tolist()
    by_length: dict[int, tuple[list[range], list[range], list[int]]] = defaultdict(lambda: ([], [], []))
    prompt_length = 0
    for tokens in map(range, starts, [*starts[1:], len(kinds)]):
        kind = kinds[tokens.start]
        if kind == Segment.PROMPT:
            prompt_length = len(tokens)
            by_length[prompt_length][0].append(tokens)
        elif kind != Segment.PADDING:
            prompts, completions, parents = by_length[prompt_length if kind == Segment.COMPLETION else 0]
            completions.append(tokens)
            parents.append(len(prompts) - 1)
    yield from by_length.values()


def _side_by_side(sequences: list[range]) -> Any:
    """(sequences, the longest's length): their tokens, and -1 after each one's end."""
    bounds = np.array([(one.start, one.stop) for one in sequences], dtype=np.int64).reshape(-1, 2)
    tokens = bounds[:, :1] + np.arange(max(map(len, sequences), default=0))
    return np.where(tokens < bounds[:, 1:], tokens, -1)


def _recur(
    mixed: Callable[[list[Tensor], Any], Tensor],
    prompts: Sequence[Tensor] | None,
    completions: Sequence[Tensor],
    parents: Tensor,
) -> Sequence[Tensor]:
    if prompts is None:
        return [mixed(list(completions), None)]
    states = _LastStates()
    of_prompts = mixed(list(prompts), states)
    return of_prompts, mixed(list(completions), states.of_rows(parents))


@dataclass
class _LastStates:
    """Has the methods of transformers' cache that a recurrence calls, and keeps the graph of what it is given."""

    inputs: Tensor | None = None  # (sequences, at most the convolution's taps, channels)
    recurrent: Tensor | None = None

    def of_rows(self, rows: Tensor) -> Self:
        return type(self)(*(None if x is None else x.index_select(0, rows) for x in (self.inputs, self.recurrent)))

    def get_conv_state(self, layer_idx: int) -> Tensor | None:
        return self.inputs

    def update_conv_state(self, new: Tensor, layer_idx: int, conv_kernel_size: int) -> Tensor:
        """new: (sequences, channels, length) -> the same, after the earlier inputs."""
        seen = new.mT if self.inputs is None else torch.cat([self.inputs, new.mT], dim=1)
        self.inputs = seen[:, -conv_kernel_size:]
        return seen.mT

    def get_recurrent_state(self, layer_idx: int) -> Tensor | None:
        return self.recurrent

    def update_recurrent_state(self, state: Tensor, layer_idx: int) -> None:
        self.recurrent = state

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        return 0
