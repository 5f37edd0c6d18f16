"""Runs a batch through the interleaved or the zero-bubble schedule, as one backward pass.

These schedules mix forward and backward passes in ways that cannot be handed to a caller one by one. So the model
returns a loss that is not computed yet, and the whole schedule runs inside that loss's `backward`, on stand-ins for the
parameters. DDP, DeepSpeed and loss scaling then see what they expect: one backward pass, which brings each parameter
one gradient.
"""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from oslo.compat.derivatives import first_order_only
from oslo.compat.torch_private import substituted
from oslo.kernels.postponed import postponing
from oslo.parallel.pipeline.failure import Failure
from oslo.parallel.pipeline.stage import Stage
from oslo.parallel.pipeline.two_chunks_order import (
    FORWARD,
    INPUT_GRADIENT,
    WEIGHT_GRADIENT,
    Message,
    Pass,
    Transfer,
    plan,
)

# Runs a chunk on a micro-batch, and gives its term of the loss: all of it in the last chunk, unless there are experts.
Compute = Callable[[int, int], Tensor | None]
_OPEN_SENDS = 4  # each keeps a tensor alive


class _InBackward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, run: Callable[[Tensor], Sequence[Tensor | None]], loss: Tensor, *parameters: Tensor
    ) -> Tensor:
        ctx.run = run
        return loss.data  # filled in later

    @staticmethod
    @first_order_only
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        run, ctx.run = ctx.run, None
        with torch.enable_grad():
            return None, None, *run(factor)


def pending_loss(model: nn.Module, stage: Stage, compute: Compute, sizes: Sequence[int], failure: Failure) -> Tensor:
    """The batch's loss, which has its value once `backward` has run. `sizes` are the elements of hidden states in
    each micro-batch.
    """
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    tied = stage.tied_layer.weight if stage.tied_layer is not None else None
    loss = torch.zeros((), dtype=torch.float32, device=stage.mesh.device)

    def run(factor: Tensor) -> list[Tensor | None]:
        stand_ins = {parameter: nn.Parameter(parameter.detach()) for parameter in trained}
        for parameter in trained:
            if parameter is not tied:  # so that accumulating over batches needs no second set of gradients
                stand_ins[parameter].grad, parameter.grad = parameter.grad, None
        with ExitStack() as stack:
            for module in model.modules():
                for name, parameter in list(module.named_parameters(recurse=False)):
                    if parameter in stand_ins:
                        stack.enter_context(substituted(module, name, stand_ins[parameter]))
            loss.data.copy_(_Run(model, stage, compute, sizes, factor).follow_plan(failure))

        grads = {parameter: stand_in.grad for parameter, stand_in in stand_ins.items()}
        for stand_in in stand_ins.values():
            stand_in.grad = None  # or autograd would have to copy it
        if tied in grads and stage.mesh.ends is not None:
            dist.all_reduce(grads[tied], group=stage.mesh.ends.group)
        return list(grads.values())

    # The loss must require a gradient on a rank whose parameters are all frozen, too.
    return _InBackward.apply(run, loss.requires_grad_(), *trained)


class _Run:
    def __init__(self, model: nn.Module, stage: Stage, compute: Compute, sizes: Sequence[int], factor: Tensor) -> None:
        self._model, self._stage, self._compute, self._sizes, self._factor = model, stage, compute, sizes, factor
        self._axis = stage.mesh.pipeline
        self._messages: dict[Message, tuple[Tensor, list[dist.Work]]] = {}  # with the work that will fill each
        self._sends: deque[tuple[Tensor, list[dist.Work]]] = deque()
        self._graphs: dict[tuple[int, int], tuple[Tensor | None, ...]] = {}  # a chunk's input, output and loss
        self._postponed: dict[tuple[int, int], list[Callable[[], None]]] = {}
        self._loss = torch.zeros((), dtype=torch.float32, device=stage.mesh.device)

    def follow_plan(self, failure: Failure) -> Tensor:
        """Returns the loss, on every rank."""
        for step in plan(self._stage.schedule, self._axis.size, len(self._sizes))[self._axis.rank]:
            if isinstance(step, Transfer):
                self._transfer(step)
                continue
            if not failure.error:
                with failure.caught():
                    self._pass(step)
            if failure.error:
                self._pass_zeros(step)
        while self._sends:
            _arrived(*self._sends.popleft())
        failure.raise_on_all()
        dist.broadcast(self._loss, self._stage.last_rank, group=self._axis.group)
        return self._loss

    def _pass(self, step: Pass) -> None:
        if step.kind == FORWARD:
            self._forward(step)
        elif step.kind == WEIGHT_GRADIENT:
            jobs = self._postponed.pop((step.chunk, step.micro_batch))
            while jobs:
                jobs.pop()()
        else:
            self._backward(step)

    def _pass_zeros(self, step: Pass) -> None:
        """Takes and gives the messages of a pass, and computes nothing."""
        if step.needs in self._messages:
            self._take(step.needs)
        if step.kind != WEIGHT_GRADIENT and 0 <= step.gives.chunk < len(self._stage.chunks):
            self._messages[step.gives] = self._stage.zeros(self._sizes[step.micro_batch]), []

    def _transfer(self, step: Transfer) -> None:
        if step.is_send:
            tensor = self._take(step.message).contiguous().view(-1)
        else:
            size = self._sizes[step.message.micro_batch]
            tensor = torch.empty(size, dtype=self._stage.dtype, device=self._stage.mesh.device)
        kind: Any = dist.isend if step.is_send else dist.irecv
        works = dist.batch_isend_irecv([dist.P2POp(kind, tensor, self._axis.ranks[step.peer], self._axis.group)])
        if not step.is_send:
            self._messages[step.message] = tensor, works
            return
        self._sends.append((tensor, works))
        if len(self._sends) > _OPEN_SENDS:
            _arrived(*self._sends.popleft())

    def _take(self, message: Message) -> Tensor:
        return _arrived(*self._messages.pop(message))

    def _forward(self, step: Pass) -> None:
        ends: dict[str, Tensor] = {}

        def enter(placeholder: Tensor, block: int) -> Tensor:
            ends["input"] = self._take(step.needs).view(placeholder.shape).requires_grad_()
            return ends["input"]

        def leave(hidden: Tensor, block: int) -> None:
            ends["output"] = hidden.to(self._stage.dtype)
            self._messages[step.gives] = ends["output"].detach(), []

        with self._stage.only(self._model, step.chunk), self._stage.connected(enter, leave, step.chunk):
            loss = self._compute(step.chunk, step.micro_batch)
        if loss is not None:
            self._loss += loss.detach()
        self._graphs[step.chunk, step.micro_batch] = ends.get("input"), ends.get("output"), loss

    def _backward(self, step: Pass) -> None:
        received, output, loss = self._graphs.pop((step.chunk, step.micro_batch))
        roots = {} if output is None else {output: self._take(step.needs).view(output.shape)}
        roots |= {} if loss is None else {loss: self._factor}
        with postponing() if step.kind == INPUT_GRADIENT else nullcontext() as jobs:
            if trained := [root for root in roots if root.requires_grad]:
                torch.autograd.backward(trained, [roots[root] for root in trained])
        if jobs is not None:
            self._postponed[step.chunk, step.micro_batch] = jobs
        if received is not None:
            self._messages[step.gives] = torch.zeros_like(received) if received.grad is None else received.grad, []


def _arrived(tensor: Tensor, works: list[dist.Work]) -> Tensor:
    for work in works:
        work.wait()
    return tensor
