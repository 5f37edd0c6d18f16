"""The iterator that a training call returns: it runs 1F1B and hands each micro-batch's `backward` to the caller."""

import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from oslo.compat.derivatives import first_order_only
from oslo.parallel.pipeline.failure import Failure, RowShapes
from oslo.parallel.pipeline.inference import result_buffers, results, with_results
from oslo.parallel.pipeline.link import NEXT, PREVIOUS, Link
from oslo.parallel.pipeline.one_f_one_b_order import Slot, one_forward_one_backward
from oslo.parallel.pipeline.stage import Stage
from oslo.parallel.pipeline.tied import TiedGradient

LOOP = """
    for micro_output in model(**batch):
        micro_output.loss.backward()    # or engine.backward(micro_output.loss)
    optimizer.step()
"""
_SKIPPED = (
    "backward was not called for a micro-batch, so this step's gradients are incomplete. "
    f"To evaluate, call the model under torch.no_grad(). To train:\n{LOOP}"
)


class Replicas(Protocol):
    """The data-parallel engine around a model, which must reduce gradients after the last micro-batch alone."""

    def begin(self) -> None: ...
    def before_backward(self, losses: list[Tensor], is_final: bool) -> None: ...
    def end(self) -> None: ...


class _OnBackward(torch.autograd.Function):
    """Returns `values`. Backward, it calls `action` with their gradients, and gives the result to `source`."""

    @staticmethod
    def forward(ctx: Any, action: Callable[..., Any], source: Tensor | None, anchor: Tensor, *values: Tensor) -> Any:
        ctx.action = action
        ctx.set_materialize_grads(False)
        return tuple(value.detach() for value in values)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        action, ctx.action = ctx.action, None
        if action is None:
            raise RuntimeError("With pipeline stages, call backward once for each micro-batch: add its losses first.")
        grad = action(*grads)
        return None, grad if ctx.needs_input_grad[1] else None, None, *[None] * len(grads)


class _MicroBatch:
    """One micro-batch on one stage, from its forward slot to the end of its backward pass."""

    def __init__(self, stage: Stage, link: Link, losses: Sequence[str]) -> None:
        self._stage, self._link, self._losses = stage, link, losses
        self.is_done = False
        self._has_received, self._has_sent = stage.is_first, stage.is_last  # or has no need to
        self._has_failed = False

    def forward(self, slot: Slot, compute: Callable[[int], ModelOutput], anchor: Tensor) -> None:
        def enter(placeholder: Tensor, block: int) -> Tensor:
            self._received = self._stage.empty(placeholder)
            self._link.receive([self._received], PREVIOUS)
            self._has_received = True
            return _OnBackward.apply(self._pass_back, None, anchor, self._received)[0]

        def leave(hidden: Tensor, block: int) -> None:
            self._sent = hidden.to(self._stage.dtype)
            self._link.send([self._sent], NEXT, slot.holds_send)
            self._has_sent = True

        self._anchor = anchor
        with self._stage.connected(enter, leave):
            self._output = compute(slot.micro_batch)

    def forward_zeros(self, slot: Slot, shapes: RowShapes, rows: int) -> None:
        """On a stage that has failed, makes the transfers that `forward` has not."""
        self._has_failed = True
        self._received = self._sent = self._stage.zeros(rows * shapes.hidden_elements)
        if not self._has_received:
            self._link.receive([self._received], PREVIOUS)
        if not self._has_sent:
            self._link.send([self._sent], NEXT, slot.holds_send)
        tensors = {name: value for name, value in shapes.output.items() if isinstance(value, Tensor)}
        whole = {name: value.expand(rows, *value.shape[1:]) if value.ndim else value for name, value in tensors.items()}
        self._results = list(result_buffers(whole, self._losses, self._stage).values())

    def discard_gradient(self, slot: Slot) -> None:
        """As `await_gradient`, for a micro-batch that the caller will not get."""
        if not self._has_failed:
            self.await_gradient(slot)
            return
        self._holds_send = slot.holds_send
        if not self._stage.is_last:
            self._link.receive([self._stage.empty(self._sent), *self._results], NEXT)

    def await_gradient(self, slot: Slot) -> ModelOutput:
        """The output to hand to the caller.

        Before the last stage, the gradient arrives first, together with the last stage's results. Calling backward
        on any of them injects it. It already carries whatever factor the caller puts on the loss.
        """
        self._holds_send = slot.holds_send
        values = results(self._output, self._losses, self._stage)
        self._results = [value.detach() for value in values.values()]
        if not self._stage.is_last:
            grad = self._stage.empty(self._sent)
            self._link.receive([grad, *self._results], NEXT)

            def inject(*_: Tensor) -> Tensor:
                self.is_done = self._stage.is_first
                return grad

            # Copies, since the caller may scale a loss in place before it is passed back.
            copies = [value.clone() for value in self._results]
            values = dict(zip(values, _OnBackward.apply(inject, self._sent, self._anchor, *copies), strict=True))
            del self._sent
        else:
            self._results = [value.clone() for value in self._results]
        output = with_results(self._output, values)
        del self._output, self._anchor
        return output

    def _pass_back(self, grad: Tensor | None) -> None:
        self.is_done = True
        if not self._stage.is_first:
            grad = torch.zeros_like(self._received) if grad is None else grad
            self._link.send([grad, *self._results], PREVIOUS, self._holds_send)

    def give_up(self) -> None:
        """Sends what the previous stage is waiting for."""
        if not self.is_done:
            self._pass_back(None)


class MicroBatches(Iterator[Any]):
    """Yields each micro-batch's output. Their losses add up to the loss of the whole batch."""

    def __init__(
        self,
        stage: Stage,
        compute: Callable[[int], ModelOutput],
        rows: Sequence[int],
        losses: Sequence[str],
        replicas: Replicas,
        finish: Callable[[ModelOutput], Any],
        failure: Failure,
    ) -> None:
        """`rows` has those of each micro-batch."""
        self._stage, self._count = stage, len(rows)
        self._outputs = _run(stage, compute, rows, losses, replicas, finish, failure)
        stage.loop, stage.is_abandoned = weakref.ref(self._outputs), True  # until it starts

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


def _run(
    stage: Stage,
    compute: Callable[[int], ModelOutput],
    rows: Sequence[int],
    losses: Sequence[str],
    replicas: Replicas,
    finish: Callable[[ModelOutput], Any],
    failure: Failure,
) -> Generator[Any, None, None]:
    """Once this stage fails, or the caller leaves the loop, the rest of the schedule runs without the caller. Every
    rank then gets the error, where otherwise its neighbours would wait for it until the timeout.
    """
    axis, count = stage.mesh.pipeline, len(rows)
    link, tied = Link(axis), TiedGradient(stage)
    in_flight: dict[int, _MicroBatch] = {}
    has_left = False

    def forward(slot: Slot, is_final: bool) -> None:
        micro = in_flight[slot.micro_batch] = _MicroBatch(stage, link, losses)
        if not failure.error:
            with failure.caught(), torch.set_grad_enabled(not has_left), tied.micro_batch(is_final) as anchor:
                micro.forward(slot, compute, anchor)
        if failure.error:
            try:
                shapes = failure.shapes()
            except Exception:
                link.flush()  # the next stage needs these hidden states to reach the same error
                raise
            micro.forward_zeros(slot, shapes, rows[slot.micro_batch])

    stage.is_abandoned = False
    replicas.begin()
    try:
        for slot in one_forward_one_backward(axis.rank, axis.size, count):
            is_final = slot.micro_batch == count - 1
            if slot.is_forward:
                forward(slot, is_final)
                continue
            micro = in_flight.pop(slot.micro_batch)
            if failure.error or has_left:
                micro.discard_gradient(slot)
                micro.give_up()
                continue
            with torch.enable_grad():
                output = micro.await_gradient(slot)
            replicas.before_backward([output[name] for name in losses], is_final)
            try:
                with failure.caught():
                    yield finish(output)
                    if not micro.is_done:
                        raise RuntimeError(_SKIPPED)
            except GeneratorExit:
                if (is_final and micro.is_done) or not failure.whole_stage_stops():
                    return
                has_left = stage.is_abandoned = True
            micro.give_up()
        tied.give_up()
    finally:
        replicas.end()
    failure.raise_on_all(has_left)
