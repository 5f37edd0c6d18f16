"""One rank's part in each step: it runs the scheduled calls and, on the last stage, chooses the tokens."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor

from oslo.inference.answers import Answers
from oslo.inference.cache_size import CacheSize
from oslo.inference.grammar import Constraints
from oslo.inference.graphs import runs_calls
from oslo.inference.lora import Adapters
from oslo.inference.model_runner import CallChunks, PagedRunner
from oslo.inference.probes import RunnerChoice, choose_runner
from oslo.inference.request import Capacity, Output, Step
from oslo.inference.stages import OverlappedStage, stage_to_overlap
from oslo.runtime.state import ParallelModel


def gives_results(model: ParallelModel) -> bool:
    """Whether this is the rank that answers for its replica."""
    mesh = model._placed().mesh
    return mesh.is_pipeline_last_stage() and mesh.tensor.rank == 0


class InferenceEngine:
    """Every rank of a replica builds one, calls `allocate`, and gives `step` the same steps of a `Scheduler`.

    Args:
        choice: what `choose_runner` has found of the model before.
    """

    def __init__(
        self,
        model: ParallelModel,
        adapters: Adapters,
        constraints: Constraints | None = None,
        choice: RunnerChoice | None = None,
    ) -> None:
        self._model = model
        self._answers = Answers(model, constraints)
        if model._decoder is not None and adapters.names:
            model._decoder.settings.row_adapters = adapters
        choice = choice or choose_runner(model, adapters)
        self.needs = choice.needs
        self.runner = choice.build(model, adapters)
        self._run_call: Callable[[CallChunks], Tensor] = self.runner.run
        self._has_head = model.mpu is None or model.mpu.is_pipeline_last_stage()
        self._stage: OverlappedStage | None = None
        if isinstance(self.runner, PagedRunner) and (stage := stage_to_overlap(model)) is not None:
            adapters.select([None])  # for the one row with which the stage measures its hidden states
            self._stage = OverlappedStage(model, stage, self.runner.options)
            self.runner.forward = self._stage.forward

    def allocate(self, size: CacheSize) -> Capacity:
        """Sets the size of the cache, which the first step makes."""
        places = size.places(self.needs)
        self._run_call = runs_calls(self.runner)
        if not isinstance(self.runner, PagedRunner):
            return Capacity(places, is_paged=False, shares_prefixes=False)
        self.runner.storage.resize(places)
        in_flight = self._model._placed().mesh.pipeline.size if self._stage else 1
        return Capacity(places, True, True, in_flight, size.prefill_tokens, self.needs.steps_differ)

    def step(self, step: Step) -> list[Output]:
        """The outputs of this step's chunks or, if stages overlap, of those that have now passed the last stage.

        Each tensor rank of the last stage returns them, and other stages return none.
        """
        return self.run(step, self.runner.plan(step))

    def run(self, step: Step, scheduled: list[CallChunks]) -> list[Output]:
        """`step`, given its calls."""
        self._answers.end(step.ended)
        # Weights that an engine gathers in a call are kept for training, so they may not be inference tensors.
        lends_weights = self._model.mpu is not None and self._model.mpu.gradient.size > 1
        with torch.no_grad() if lends_weights else torch.inference_mode():
            with self._stage.step(scheduled) if self._stage else nullcontext(scheduled) as calls:
                results = [(call, self._run_call(call)) for call in calls]
            if not self._has_head:
                return []
            outputs = self._answers.start(step.started)
            for call, logits in results:
                outputs += self._answers.outputs(call, logits)
        return outputs
