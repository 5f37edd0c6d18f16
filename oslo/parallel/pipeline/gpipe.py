"""The GPipe schedule: all micro-batches forward, and later all of them backward.

In between, every stage has the output of the whole batch, with a graph. So any loss works, even one that compares rows
or calls the model again. The price is that a stage keeps the activations of all the micro-batches at once.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers.utils import ModelOutput

from oslo.parallel.data.engine import Engine
from oslo.parallel.pipeline.orders import BACKWARD, FORWARD, wave
from oslo.parallel.pipeline.runner import Runner
from oslo.parallel.pipeline.single_backward import SingleBackward
from oslo.parallel.pipeline.stage import Stage
from oslo.parallel.pipeline.work import Work


class WholeBatch:
    """One call of a staged model that returns an ordinary output.

    Args:
        loss_of: computes a loss from the whole batch's logits. It runs on the last stage, and only its result is sent.
    """

    def __init__(
        self,
        model: nn.Module,
        stage: Stage,
        work: Work,
        engine: Engine,
        loss_of: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self._loss_of = loss_of
        self._scored: tuple[list[Tensor], Tensor] | None = None  # each micro-batch's logits, and their loss
        self._stage = stage
        self._work = work
        self._runner = Runner.with_mailbox(stage, work.failure, work.rows)
        self._node = SingleBackward(model, stage, engine, work.failure)
        self._output_class: type[ModelOutput] = ModelOutput
        self._parts: dict[str, list[Tensor]] = {}  # on the last stage, each output's value for each micro-batch
        self._names: list[str] = []  # of those outputs
        self._output_gradients: dict[str, Tensor | None] = {}

    def run(self) -> ModelOutput:
        """The output, on every stage. It has a graph if gradients are enabled, and never a cache."""
        with self._node.passes():
            self._run_half(FORWARD)
        values = {}
        if not self._work.failure.error:
            with self._work.failure.caught():
                values = self._joined_outputs()
        self._work.failure.raise_on_all()

        values = self._shared(values)
        if (auxiliary := self._work.auxiliary_loss) is not None:
            values["aux_loss"] = auxiliary.value
            if "loss" in values:
                values["loss"] = values["loss"] + auxiliary.coefficient * auxiliary.value
        if torch.is_grad_enabled():
            names = list(values)
            outputs = self._node.outputs(list(values.values()), lambda gradients: self._backward(names, gradients))
            values = dict(zip(names, outputs, strict=True))
        return self._output_class(**values)

    def _run_half(self, kind: str) -> None:
        order = wave(kind, tuple(self._stage.owners), self._stage.mesh.pipeline.rank, len(self._work.rows))
        self._runner.run(order, self._forward, self._gradients)

    def _is_last(self, chunk: int) -> bool:
        return chunk == len(self._stage.chunks) - 1

    def _forward(self, chunk: int, micro_batch: int) -> list[Tensor | None]:
        output, router_term = self._work.forward(chunk, micro_batch)
        if not self._is_last(chunk):
            return [router_term]
        tensors = {name: value for name, value in output.items() if isinstance(value, Tensor)}
        self._output_class = type(output)
        self._names = list(tensors)
        for name, value in tensors.items():
            self._parts.setdefault(name, []).append(value.detach())
        return [router_term, *tensors.values()]

    def _joined_outputs(self) -> dict[str, Tensor]:
        """On the last stage, joins the micro-batches' rows and adds up their losses."""
        if self._loss_of is not None and self._names:
            logits = [part.requires_grad_() for part in self._parts["logits"]]
            self._parts.clear()
            loss = self._loss_of(torch.cat(logits))
            self._scored = logits, loss
            return {"loss": loss.detach().clone()}
        values = {}
        for name in self._names:
            parts = self._parts.pop(name)
            values[name] = torch.cat(parts) if parts[0].ndim else torch.stack(parts).sum()
        return values

    def _shared(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        """Sends the last stage's values to the others."""
        mesh = self._stage.mesh
        outline: list[Any] = [self._output_class, {name: value.to("meta") for name, value in values.items()}]
        dist.broadcast_object_list(outline, self._stage.last_rank, group=mesh.pipeline.group)
        self._output_class, outlines = outline
        for name, like in outlines.items():
            if name not in values:
                values[name] = torch.empty_like(like, device=mesh.device)
            dist.broadcast(values[name], self._stage.last_rank, group=mesh.pipeline.group)
        return values

    def _backward(self, names: list[str], gradients: Sequence[Tensor | None]) -> None:
        """Every stage has computed the same loss from the outputs, so each has their gradients."""
        self._output_gradients = dict(zip(names, gradients, strict=True))
        if self._scored is not None:
            with self._work.failure.caught():
                self._output_gradients = {"logits": self._gradient_of_logits(self._output_gradients["loss"])}
        self._run_half(BACKWARD)
        self._output_gradients = {}

    def _gradient_of_logits(self, loss_gradient: Tensor | None) -> Tensor:
        assert self._scored is not None
        logits, loss = self._scored
        self._scored = None
        loss.backward(loss_gradient)  # and not `autograd.grad`, since the loss may have parameters of its own
        return torch.cat([torch.zeros_like(part) if part.grad is None else part.grad for part in logits])

    def _gradients(self, chunk: int, micro_batch: int) -> list[Tensor | None]:
        gradients = [self._router_gradient()]
        if not self._is_last(chunk):
            return gradients
        for name in self._names:
            gradient = self._output_gradients.get(name)
            if gradient is not None and gradient.ndim:
                gradient = gradient.split(list(self._work.rows))[micro_batch]
            gradients.append(gradient)
        return gradients

    def _router_gradient(self) -> Tensor | None:
        """The auxiliary loss is an output of its own, and also a term of `loss`."""
        if self._work.auxiliary_loss is None:
            return None
        direct = self._output_gradients["aux_loss"]
        of_loss = self._output_gradients.get("loss")
        if of_loss is None:
            return direct
        through_loss = of_loss * self._work.auxiliary_loss.coefficient
        return through_loss if direct is None else through_loss + direct
