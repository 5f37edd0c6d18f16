"""The stages of a pipeline work on different requests at once.

At step t, stage s computes the calls that were scheduled at step t - s. The step ends with one exchange, in which each
stage passes its hidden states to the next. So a token takes as many steps as there are stages, and no stage is idle
while there are that many answers under way.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from oslo.inference.model_runner import CallChunks
from oslo.modeling.mixin import ParallelMixin
from oslo.parallel.pipeline.link import NEXT, PREVIOUS, Link
from oslo.parallel.pipeline.stage import Stage
from oslo.runtime.one_token import decoded_or
from oslo.runtime.state import ParallelModel


def stage_to_overlap(model: ParallelModel) -> Stage | None:
    """This rank's, if it is one chunk and only hidden states travel. Any other call goes through all stages in turn."""
    stage = None if model._placement is None else model._placement.stage
    return stage if stage is not None and stage.is_plain and len(stage.own_chunks) == 1 else None


def forward_alone(model: ParallelModel, stage: Stage, **arguments: Any) -> ModelOutput:
    """A pass of this stage in which nothing travels, for a probe."""
    with stage.connected(lambda placeholder, _: torch.ones_like(placeholder), lambda *_: None):
        return _own_forward(model, **arguments)


def _own_forward(model: ParallelModel, **arguments: Any) -> ModelOutput:
    """transformers' `forward`, without the part of oslo's that takes a call through all stages."""
    return super(ParallelMixin, model).forward(**arguments)  # type: ignore[misc]


class OverlappedStage:
    """This rank's stage, which is one chunk. `options` are the arguments that every call of the model gets."""

    def __init__(self, model: ParallelModel, stage: Stage, options: dict[str, bool]) -> None:
        self._model = model
        self._stage = stage
        self._link = Link(stage.mesh.pipeline)
        self._coming: deque[list[CallChunks]] = deque(
            [] for _ in range(stage.mesh.pipeline.rank)
        )  # now on earlier stages
        self._received = self._stage.zeros(0)  # the hidden states that this step's calls have yet to take, flat
        self._produced: list[Tensor] = []
        self._token_elements = self._measure_token(options)

    @contextmanager
    def step(self, scheduled: list[CallChunks]) -> Iterator[list[CallChunks]]:
        """Yields the calls that are due on this stage. The exchange is made even if one fails, so no stage hangs."""
        self._coming.append(scheduled)
        due = self._coming.popleft()
        self._produced = []
        try:
            yield due
        except Exception:
            self._produced = [self._buffer_for(due)]
            self._exchange()
            raise
        self._exchange()

    def forward(self, **arguments: Any) -> ModelOutput:
        """One of the calls that are due. Only the last stage's output means anything."""
        with self._stage.connected(self._enter, self._leave):
            return decoded_or(self._model, partial(_own_forward, self._model), **arguments)

    def _enter(self, placeholder: Tensor, block: int) -> Tensor:
        hidden = self._received[: placeholder.numel()]
        self._received = self._received[placeholder.numel() :]
        return hidden.view(placeholder.shape)

    def _leave(self, hidden: Tensor, block: int) -> None:
        self._produced.append(hidden.to(self._stage.dtype, copy=True).flatten())

    def _exchange(self) -> None:
        if self._produced and not self._stage.is_last:
            self._link.send([torch.cat(self._produced)], NEXT, hold=True)
        if self._coming and self._coming[0]:
            self._received = self._buffer_for(self._coming[0])
            self._link.receive([self._received], PREVIOUS)
        self._link.flush()

    def _buffer_for(self, calls: list[CallChunks]) -> Tensor:
        return self._stage.zeros(self._token_elements * sum(len(chunk.tokens) for call in calls for chunk in call))

    @torch.no_grad()
    def _measure_token(self, options: dict[str, bool]) -> int:
        """The elements of one token's hidden states, from a pass in which nothing travels."""
        sizes = []

        def note(hidden: Tensor, block: int) -> Tensor:
            sizes.append(hidden.numel())
            return hidden

        with self._stage.connected(note, note):
            _own_forward(self._model, input_ids=torch.tensor([[0]], device=self._model.device), **options)
        return sizes[0]
