"""One micro-batch on one stage under 1F1B, from its forward slot to the end of its backward pass.

Forward, a stage receives hidden states and sends its own on. Backward, it receives their gradient together with the
last stage's results (losses and logits), so that the caller sees the same output on every stage.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from oslo.compat.derivatives import first_order_only
from oslo.parallel.pipeline.failure import RowShapes
from oslo.parallel.pipeline.inference import result_buffers, results, with_results
from oslo.parallel.pipeline.link import NEXT, PREVIOUS, Link
from oslo.parallel.pipeline.one_f_one_b_order import Slot
from oslo.parallel.pipeline.stage import Stage
from oslo.parallel.pipeline.work import ChunkResult


class _OnBackward(torch.autograd.Function):
    """Returns `values`. Backward, it calls `action` with their gradients, and gives the result to `source`.

    `anchor` is a scalar that requires a gradient, so that the node is in the graph even if nothing else does.
    """

    @staticmethod
    def forward(ctx: Any, action: Callable[..., Any], source: Tensor | None, anchor: Tensor, *values: Tensor) -> Any:
        ctx.action = action
        ctx.set_materialize_grads(False)
        return tuple(value.detach() for value in values)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        action = ctx.action
        ctx.action = None
        if action is None:
            raise RuntimeError("With pipeline stages, call backward once for each micro-batch: add its losses first.")
        grad = action(*grads)
        source_grad = grad if ctx.needs_input_grad[1] else None
        return None, source_grad, None, *[None] * len(grads)


class MicroBatch:
    def __init__(self, stage: Stage, link: Link, losses: Sequence[str]) -> None:
        self._stage = stage
        self._link = link
        self._losses = losses
        self.is_done = False  # its backward pass has reached the start of this stage
        self.router_term: Tensor | None = None
        self._must_receive = not stage.is_first
        self._must_send = not stage.is_last
        self._has_failed = False

    def forward(self, slot: Slot, compute: Callable[[], ChunkResult], anchor: Tensor) -> None:
        def enter(placeholder: Tensor, block: int) -> Tensor:
            self._received = self._stage.empty(placeholder)
            self._link.receive([self._received], PREVIOUS)
            self._must_receive = False
            (hidden,) = _OnBackward.apply(self._pass_back, None, anchor, self._received)
            return hidden

        def leave(hidden: Tensor, block: int) -> None:
            self._sent = hidden.to(self._stage.dtype)
            self._link.send([self._sent], NEXT, slot.holds_send)
            self._must_send = False

        self._anchor = anchor
        with self._stage.connected(enter, leave):
            self._output, self.router_term = compute()

    def forward_zeros(self, slot: Slot, shapes: RowShapes, rows: int) -> None:
        """On a stage that has failed, makes the transfers that `forward` has not."""
        self._has_failed = True
        self._received = self._sent = self._stage.zeros(rows * shapes.hidden_elements)
        if self._must_receive:
            self._link.receive([self._received], PREVIOUS)
        if self._must_send:
            self._link.send([self._sent], NEXT, slot.holds_send)
        outline = {}
        for name, value in shapes.output.items():
            if isinstance(value, Tensor):
                outline[name] = value.expand(rows, *value.shape[1:]) if value.ndim else value
        self._results = list(result_buffers(outline, self._losses, self._stage).values())

    def await_gradient(self, slot: Slot) -> ModelOutput:
        """The output to hand to the caller.

        Before the last stage, the gradient arrives first, together with the last stage's results. Calling backward
        on any of them injects it. It already carries whatever factor the caller puts on the loss.
        """
        self._holds_send = slot.holds_send
        values = results(self._output, self._losses, self._stage)
        if self._stage.is_last:
            # Copies, since the caller may scale a loss in place before it is passed back.
            self._results = [value.detach().clone() for value in values.values()]
        else:
            self._results = list(values.values())
            values = dict(zip(values, self._receive_results(), strict=True))
        output = with_results(self._output, values)
        del self._output, self._anchor
        return output

    def _receive_results(self) -> Sequence[Tensor]:
        """Copies of the last stage's results, whose backward pass starts from the hidden states that were sent."""
        sent = self._sent
        del self._sent
        grad = self._stage.empty(sent)
        self._link.receive([grad, *self._results], NEXT)

        def inject(*_: Tensor) -> Tensor:
            self.is_done = self._stage.is_first
            return grad

        return _OnBackward.apply(inject, sent, self._anchor, *(value.clone() for value in self._results))

    def discard_gradient(self, slot: Slot) -> None:
        """Takes the place of `await_gradient` for a micro-batch that the caller will not get."""
        if not self._has_failed:
            self.await_gradient(slot)
            return
        self._holds_send = slot.holds_send
        if not self._stage.is_last:
            self._link.receive([self._stage.empty(self._sent), *self._results], NEXT)

    def _pass_back(self, grad: Tensor | None) -> None:
        self.is_done = True
        if not self._stage.is_first:
            grad = torch.zeros_like(self._received) if grad is None else grad
            self._link.send([grad, *self._results], PREVIOUS, self._holds_send)

    def give_up(self) -> None:
        """Sends what the previous stage is waiting for, unless the backward pass has."""
        if not self.is_done:
            self._pass_back(None)
