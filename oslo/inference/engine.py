"""One rank's part in each step: it runs the scheduled calls and, on one rank of the replica, chooses the tokens.

The stages of a pipeline work on different requests at once. At step t, stage s computes the calls that were scheduled
at step t - s. The step ends with one exchange, in which each stage passes its hidden states to the next. So a token
takes as many steps as there are stages, and no stage is idle while there are that many answers under way.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from oslo.inference.answers import Answers
from oslo.inference.grammar import Constraints
from oslo.inference.lora import Adapters
from oslo.inference.model_runner import Call, PagedRunner
from oslo.inference.probes import choose_runner
from oslo.inference.request import Output, Step
from oslo.inference.scheduler import Capacity
from oslo.modeling.mixin import ParallelMixin
from oslo.parallel.pipeline.link import NEXT, PREVIOUS, Link
from oslo.parallel.pipeline.stage import Stage
from oslo.runtime.one_token import decoded_or
from oslo.runtime.state import ParallelModel


def gives_results(model: ParallelModel) -> bool:
    """Whether this is the rank that answers for its replica."""
    mesh = model._placed().mesh
    return mesh.is_pipeline_last_stage() and mesh.tensor.rank == 0


class InferenceEngine:
    """Every rank of a replica builds one, calls `allocate`, and gives `step` the same steps of a `Scheduler`."""

    def __init__(self, model: ParallelModel, adapters: Adapters, constraints: Constraints | None = None) -> None:
        self._model = model
        self._answers = Answers(model, constraints)
        if model._decoder is not None:
            model._decoder.settings.row_adapters = adapters
        self.runner = choose_runner(model, adapters)
        self._stage: _OverlappedStage | None = None
        stage = model._placed().stage
        if isinstance(self.runner, PagedRunner) and stage is not None and stage.is_plain and len(stage.own_chunks) == 1:
            adapters.select([None])  # for the one row with which the stage measures its hidden states
            self._stage = _OverlappedStage(model, stage, self.runner.options)
            self.runner.forward = self._stage.forward

    @property
    def bytes_per_token(self) -> int:
        """Of the paged cache on this rank. Zero if there is none."""
        return self.runner.pool.bytes_per_token if isinstance(self.runner, PagedRunner) else 0

    @torch.inference_mode()
    def allocate(self, blocks: int, context: int) -> Capacity:
        """Makes the cache, for requests of up to `context` tokens."""
        if not isinstance(self.runner, PagedRunner):
            return Capacity(blocks, is_paged=False)
        self.runner.pool.resize(blocks)
        if self._model.device.type == "cuda":  # on a CPU, padding costs its full time and gains nothing
            self.runner.padded_up_to = context
        return Capacity(blocks, steps_in_flight=self._model._placed().mesh.pipeline.size if self._stage else 1)

    @torch.inference_mode()
    def step(self, step: Step) -> list[Output]:
        """The outputs of this step's chunks or, if stages overlap, of those that have now passed the last stage."""
        self._answers.end(step.ended)
        scheduled = self.runner.plan(step)
        with self._stage.step(scheduled) if self._stage else nullcontext(scheduled) as calls:
            results = [(call, self.runner.run(call)) for call in calls]
        if not self._model._placed().mesh.is_pipeline_last_stage():
            return []
        outputs = self._answers.start(step.started)
        for call, logits in results:
            wanted = [row[len(row) - chunk.wanted_logits :] for chunk, row in zip(call, logits, strict=True)]
            outputs += self._answers.outputs(call, torch.cat(wanted))
        return outputs if gives_results(self._model) else []


class _OverlappedStage:
    """This rank's stage, which is one chunk. `options` are the arguments that every call of the model gets."""

    def __init__(self, model: ParallelModel, stage: Stage, options: dict[str, bool]) -> None:
        self._model = model
        self._stage = stage
        self._link = Link(stage.mesh.pipeline)
        self._coming: deque[list[Call]] = deque([] for _ in range(stage.mesh.pipeline.rank))  # now on earlier stages
        self._received = self._stage.zeros(0)  # the hidden states that this step's calls have yet to take, flat
        self._produced: list[Tensor] = []
        self._token_elements = self._measure_token(options)

    @contextmanager
    def step(self, scheduled: list[Call]) -> Iterator[list[Call]]:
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
            return decoded_or(self._model, self._own_forward, **arguments)

    def _own_forward(self, **arguments: Any) -> ModelOutput:
        """transformers' `forward`, without the part of oslo's that takes a call through all stages."""
        return super(ParallelMixin, self._model).forward(**arguments)  # type: ignore[misc]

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
        else:
            self._link.flush()

    def _buffer_for(self, calls: list[Call]) -> Tensor:
        return self._stage.zeros(self._token_elements * sum(len(chunk.tokens) for call in calls for chunk in call))

    @torch.inference_mode()
    def _measure_token(self, options: dict[str, bool]) -> int:
        """The elements of one token's hidden states, from a pass in which nothing travels."""
        sizes = []

        def note(hidden: Tensor, block: int) -> Tensor:
            sizes.append(hidden.numel())
            return hidden

        with self._stage.connected(note, note):
            self._own_forward(input_ids=torch.tensor([[0]], device=self._model.device), **options)
        return sizes[0]
