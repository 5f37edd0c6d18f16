"""The 1F1B schedule, as an iterator that hands each micro-batch's `backward` to the caller.

Backward, a stage receives the gradient of its hidden states together with the last stage's results (losses and
logits), so that the caller sees the same output on every stage.

Once a stage fails, or the caller leaves the loop, the rest of the schedule runs without the caller. Every rank then
gets the error, where otherwise the stage's neighbours would wait for it until the timeout.
"""

import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, NoReturn, Self

import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from oslo.compat.derivatives import first_order_only
from oslo.compat.torch_private import substituted
from oslo.nested import edited
from oslo.parallel.data.engine import Engine
from oslo.parallel.pipeline.orders import BACKWARD, FORWARD, Pass, StageMessage, one_forward_one_backward
from oslo.parallel.pipeline.runner import Runner
from oslo.parallel.pipeline.single_backward import OnBackward
from oslo.parallel.pipeline.stage import Stage
from oslo.parallel.pipeline.work import Work, result_buffers, results, with_results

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


class _SumBothEnds(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, summed: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        ctx.summed = summed
        return weight.detach(), weight.new_zeros(())

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, None]:
        return ctx.summed(grad), None


class _TiedGradient:
    """Keeps a tied embedding and head equal: both get one gradient, summed over micro-batches and over both stages.

    The sum happens inside the last backward pass, since ZeRO and DDP take each gradient as soon as it is written.
    Until then the micro-batches compute with a stand-in, which collects their gradients.
    """

    def __init__(self, stage: Stage, is_needed: bool) -> None:
        """`is_needed` is False under an engine that adds up the micro-batches' gradients itself."""
        self._stage = stage
        self._layer: nn.Module | None = None  # None if there is nothing to sum
        if is_needed and (weight := stage.tied_weight) is not None and weight.requires_grad:
            self._layer = stage.tied_layer
            self._stand_in = weight.detach().requires_grad_()
        self._is_summed = False

    def _summed(self, grad: Tensor) -> Tensor:
        """The last micro-batch's gradient, with those of the earlier ones and of the other end."""
        earlier = self._stand_in.grad
        self._stand_in.grad = None
        total = grad.clone(memory_format=torch.contiguous_format) if earlier is None else earlier.add_(grad)
        self._stage.sum_over_tied(total)
        self._is_summed = True
        return total

    def give_up(self) -> None:
        """Joins the sum, for which the other end may be waiting, if this stage's last backward pass did not."""
        if self._layer is not None and not self._is_summed:
            self._summed(torch.zeros_like(self._stand_in))

    @contextmanager
    def micro_batch(self, is_final: bool) -> Iterator[Tensor]:
        """Yields an anchor, a scalar that requires a gradient. Whatever takes it as an input runs backward before
        the sum does: the other end cannot join the sum until it has had this stage's gradient.
        """
        anchor = torch.zeros((), device=self._stage.mesh.device, requires_grad=True)
        if self._layer is None:
            yield anchor
            return
        weight = self._stand_in
        if is_final:
            weight, anchor = _SumBothEnds.apply(self._layer.weight, self._summed)
        with ExitStack() as stack:
            for layer in (self._layer, *self._stage.tied_twins):
                stack.enter_context(substituted(layer, "weight", weight))
            yield anchor


class _InFlight(NamedTuple):
    """A micro-batch between its forward pass and its backward pass."""

    output: ModelOutput
    router_term: Tensor | None
    sent: list[Tensor]  # to the next stage, and awaiting their gradients
    anchor: Tensor


class _Schedule:
    def __init__(self, stage: Stage, work: Work, engine: Engine, returns_tuples: bool) -> None:
        self._stage = stage
        self._work = work
        self._engine = engine
        self._returns_tuples = returns_tuples
        self._runner = Runner(stage, work.failure, work.rows)
        self._in_flight: dict[int, _InFlight] = {}
        self._is_done = False  # the present backward pass has reached the start of this stage

    def run(self) -> Generator[Any, None, None]:
        stage, failure = self._stage, self._work.failure
        axis = stage.mesh.pipeline
        count = len(self._work.rows)
        tied = _TiedGradient(stage, is_needed=not self._engine.accumulates_micro_batches)
        has_left = False  # the caller has left the loop

        stage.is_abandoned = False
        self._engine.begin_micro_batches()
        try:
            for step in self._runner.follow(one_forward_one_backward(axis.rank, axis.size, count)):
                is_final = step.micro_batch == count - 1
                if step.kind == FORWARD:
                    if not failure.error:
                        with failure.caught(), torch.set_grad_enabled(not has_left):
                            self._forward(step, tied, is_final)
                    continue
                if failure.error or has_left:
                    self._runner.riders = self._unread_results(step.micro_batch)
                    continue

                with torch.enable_grad():
                    output, router_term = self._await_gradient(step)
                self._engine.before_backward([output[name] for name in self._work.losses], is_final)
                try:
                    with failure.caught():
                        yield self._for_caller(output, router_term)
                        if not self._is_done:
                            raise RuntimeError(_SKIPPED)
                except GeneratorExit:
                    if (is_final and self._is_done) or not failure.whole_stage_stops():
                        return
                    has_left = True
                    stage.is_abandoned = True
            tied.give_up()
            self._engine.finish_gradients(is_complete=not (failure.error or has_left))
        finally:
            self._engine.end_micro_batches()
        failure.raise_on_all(has_left)

    def _forward(self, step: Pass, tied: _TiedGradient, is_final: bool) -> None:
        pass_back = partial(self._pass_back, Pass(BACKWARD, step.chunk, step.micro_batch).gives)

        def attach(received: list[Tensor]) -> Sequence[Tensor]:
            return OnBackward.apply(pass_back, "micro-batch", received, anchor)

        compute = partial(self._work.forward, step.chunk, step.micro_batch)
        with tied.micro_batch(is_final) as anchor:
            (output, router_term), sent = self._runner.forward(compute, step.chunk, step.micro_batch, attach)
        self._in_flight[step.micro_batch] = _InFlight(output, router_term, sent, anchor)

    def _await_gradient(self, step: Pass) -> tuple[ModelOutput, Tensor | None]:
        """The output to hand to the caller, and the routers' term.

        Before the last stage, the gradient arrives first, together with the last stage's results. Calling backward
        on any of them injects it. It already carries whatever factor the caller puts on the loss.
        """
        runner = self._runner
        micro = self._in_flight.pop(step.micro_batch)
        values = results(micro.output, self._work.losses, self._stage)
        self._is_done = False
        # The caller's tensors and those that travel on are apart, since it may scale a loss in place.
        if not micro.sent:
            runner.riders = [value.detach().clone() for value in values.values()]
        else:
            runner.riders = list(values.values())
            inject = partial(self._inject, runner.take(step.needs, micro.sent))
            copies = [value.clone() for value in runner.riders]
            copies = OnBackward.apply(inject, "micro-batch", copies, micro.anchor, *micro.sent)
            values = dict(zip(values, copies, strict=True))
        return with_results(micro.output, values), micro.router_term

    def _inject(self, gradients: list[Tensor], _: object) -> list[Tensor]:
        self._is_done = self._stage.is_first
        return gradients

    def _pass_back(self, message: StageMessage, gradients: Sequence[Tensor | None]) -> list[Tensor]:
        """Sends from inside the backward pass, which may go on to wait for the first stage's tied gradient."""
        self._is_done = True
        self._runner.give_gradients(message, gradients)
        return []  # the anchor is the only input

    def _unread_results(self, index: int) -> list[Tensor]:
        """What travels with the gradient of a micro-batch that the caller will not get."""
        if index in self._in_flight:
            return list(results(self._in_flight.pop(index).output, self._work.losses, self._stage).values())
        outline = {}
        for name, value in self._runner.row_shapes().output.items():
            if isinstance(value, Tensor):
                outline[name] = value.expand(self._work.rows[index], *value.shape[1:]) if value.ndim else value
        return list(result_buffers(outline, self._work.losses, self._stage).values())

    def _for_caller(self, output: ModelOutput, router_term: Tensor | None) -> Any:
        """Each micro-batch shows an equal share of the auxiliary loss, and has the gradient of its own term."""
        auxiliary = self._work.auxiliary_loss
        if auxiliary is not None:
            assert router_term is not None
            share = auxiliary.value / len(self._work.rows)
            loss = output["loss"] + auxiliary.coefficient * (router_term + share)
            output = edited(output, loss=loss, aux_loss=share)
        return output.to_tuple() if self._returns_tuples else output
