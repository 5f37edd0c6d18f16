"""The 1F1B schedule, as an iterator that hands each micro-batch's `backward` to the caller.

Once a stage fails, or the caller leaves the loop, the rest of the schedule runs without the caller. Every rank then
gets the error, where otherwise the stage's neighbours would wait for it until the timeout.
"""

import weakref
from collections.abc import Generator, Iterator
from functools import partial
from typing import Any, NoReturn, Self

import torch
from transformers.utils import ModelOutput

from oslo.nested import edited
from oslo.parallel.data.engine import Engine
from oslo.parallel.pipeline.link import Link
from oslo.parallel.pipeline.micro_batch import MicroBatch
from oslo.parallel.pipeline.one_f_one_b_order import Slot, one_forward_one_backward
from oslo.parallel.pipeline.stage import Stage
from oslo.parallel.pipeline.tied import TiedGradient
from oslo.parallel.pipeline.work import Work

LOOP = """
    for micro_output in model(**batch):
        micro_output.loss.backward()    # or engine.backward(micro_output.loss)
    optimizer.step()
"""
_SKIPPED = (
    "backward was not called for a micro-batch, so this step's gradients are incomplete. "
    f"To evaluate, call the model under torch.no_grad(). To train:\n{LOOP}"
)


class MicroBatches(Iterator[Any]):
    """Yields each micro-batch's output. Their losses add up to the loss of the whole batch."""

    def __init__(self, stage: Stage, outputs: Generator[Any, None, None], count: int) -> None:
        self._stage = stage
        self._count = count
        self._outputs = outputs
        stage.loop = weakref.ref(outputs)
        stage.is_abandoned = True  # until the loop starts

    @classmethod
    def scheduled(cls, stage: Stage, work: Work, engine: Engine, returns_tuples: bool) -> Self:
        """Nothing is computed until the caller loops over the result."""
        engine.expect_micro_batches()
        return cls(stage, _Schedule(stage, work, engine, returns_tuples).run(), len(work.rows))

    @classmethod
    def of_one(cls, stage: Stage, output: Any) -> Self:
        """The same loop, for an output that covers the whole batch."""

        def outputs() -> Generator[Any, None, None]:
            stage.is_abandoned = False
            yield output

        return cls(stage, outputs(), 1)

    def __next__(self) -> Any:
        return next(self._outputs)

    def fail(self, error: Exception) -> NoReturn:
        """Raises, on every stage, an error that the caller met while it held a micro-batch."""
        self._outputs.throw(error)
        raise error

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, key: Any) -> NoReturn:
        self._stage.is_abandoned = False  # one error is enough
        raise TypeError(f"With pipeline stages, a training call returns micro-batches, one by one:\n{LOOP}")

    def __getattr__(self, name: str) -> NoReturn:
        if name.endswith(("loss", "logits")):
            self._stage.is_abandoned = False
        raise AttributeError(
            f"With pipeline stages, a training call returns micro-batches, which have no {name!r} as a whole. "
            f"Loop over them, or call the model under torch.no_grad() to evaluate:\n{LOOP}"
        )


def check_last_loop_ended(stage: Stage) -> None:
    """Raises if the caller left the last training call's micro-batches unfinished."""
    if stage.loop is not None and (loop := stage.loop()) is not None:
        loop.close()
    if stage.is_out_of_step:
        raise RuntimeError(
            "This rank failed, left a loop over micro-batches or skipped a backward, and other ranks did not. They "
            f"are still waiting for it, so the job has to start again. Run the whole loop on every rank:\n{LOOP}"
        )
    if stage.is_abandoned:
        stage.is_abandoned = False
        raise RuntimeError(
            "The loop over the last training call's micro-batches did not run to its end, so that step's gradients "
            f"are incomplete. Clear them, and finish each loop before calling the model again:\n{LOOP}"
        )


class _Schedule:
    def __init__(self, stage: Stage, work: Work, engine: Engine, returns_tuples: bool) -> None:
        self._stage = stage
        self._work = work
        self._engine = engine
        self._returns_tuples = returns_tuples
        self._failure = work.failure
        self._link = Link(stage.mesh.pipeline)
        self._has_left = False  # the caller has left the loop

    def run(self) -> Generator[Any, None, None]:
        stage, failure = self._stage, self._failure
        axis = stage.mesh.pipeline
        count = len(self._work.rows)
        tied = TiedGradient(stage, is_needed=not self._engine.accumulates_micro_batches)
        in_flight: dict[int, MicroBatch] = {}

        stage.is_abandoned = False
        self._engine.begin_micro_batches()
        try:
            for slot in one_forward_one_backward(axis.rank, axis.size, count):
                is_final = slot.micro_batch == count - 1
                if slot.is_forward:
                    in_flight[slot.micro_batch] = self._forward(slot, tied, is_final)
                    continue
                micro = in_flight.pop(slot.micro_batch)
                if failure.error or self._has_left:
                    micro.discard_gradient(slot)
                    micro.give_up()
                    continue

                with torch.enable_grad():
                    output = micro.await_gradient(slot)
                self._engine.before_backward([output[name] for name in self._work.losses], is_final)
                try:
                    with failure.caught():
                        yield self._for_caller(output, micro)
                        if not micro.is_done:
                            raise RuntimeError(_SKIPPED)
                except GeneratorExit:
                    if (is_final and micro.is_done) or not failure.whole_stage_stops():
                        return
                    self._has_left = True
                    stage.is_abandoned = True
                micro.give_up()
            tied.give_up()
            self._engine.finish_gradients(is_complete=not (failure.error or self._has_left))
        finally:
            self._engine.end_micro_batches()
        failure.raise_on_all(self._has_left)

    def _forward(self, slot: Slot, tied: TiedGradient, is_final: bool) -> MicroBatch:
        failure = self._failure
        micro = MicroBatch(self._stage, self._link, self._work.losses)
        if not failure.error:
            compute = partial(self._work.forward, self._stage.mesh.pipeline.rank, slot.micro_batch)
            with failure.caught(), torch.set_grad_enabled(not self._has_left), tied.micro_batch(is_final) as anchor:
                micro.forward(slot, compute, anchor)
        if failure.error:
            try:
                shapes = failure.shapes_after_error()
            except Exception:
                self._link.flush()  # the next stage needs these hidden states to reach the same error
                raise
            micro.forward_zeros(slot, shapes, self._work.rows[slot.micro_batch])
        return micro

    def _for_caller(self, output: ModelOutput, micro: MicroBatch) -> Any:
        """Each micro-batch shows an equal share of the auxiliary loss, and has the gradient of its own term."""
        auxiliary = self._work.auxiliary_loss
        if auxiliary is not None:
            assert micro.router_term is not None
            share = auxiliary.value / len(self._work.rows)
            loss = output["loss"] + auxiliary.coefficient * (micro.router_term + share)
            output = edited(output, loss=loss, aux_loss=share)
        return output.to_tuple() if self._returns_tuples else output
