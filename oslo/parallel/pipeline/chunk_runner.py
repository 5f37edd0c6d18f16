"""Follows a list of passes and transfers on one rank. The GPipe, interleaved and zero-bubble schedules share it."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from oslo.distributed.collectives import wait_for_transfer
from oslo.kernels.postponed import postponing
from oslo.parallel.pipeline.stage import Stage
from oslo.parallel.pipeline.two_chunks_order import FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT, Message, Pass, Transfer
from oslo.parallel.pipeline.work import Work

_OPEN_SENDS = 4  # each keeps a tensor alive

# Both take a chunk and a micro-batch. The first runs the forward pass, and gives the tensors that the backward pass
# starts from, besides the hidden states. The second gives the gradient of each of those, or None.
Forward = Callable[[int, int], Sequence[Tensor | None]]
Gradients = Callable[[int, int], Sequence[Tensor | None]]


class _InTransit(NamedTuple):
    tensor: Tensor  # flat
    requests: list[dist.Work]

    def wait(self, group: dist.ProcessGroup) -> Tensor:
        for request in self.requests:
            wait_for_transfer(request, self.tensor, group)
        return self.tensor


class _Graph(NamedTuple):
    """The ends of one chunk's autograd graph for one micro-batch."""

    received: Tensor | None  # the hidden states from the chunk before
    sent: Tensor | None  # the hidden states for the chunk after
    results: Sequence[Tensor | None]


class ChunkRunner:
    def __init__(self, model: nn.Module, stage: Stage, work: Work, forward: Forward, gradients: Gradients) -> None:
        self._model = model
        self._stage = stage
        self._group = stage.mesh.pipeline.group
        self._failure = work.failure
        self._run_forward = forward
        self._gradients = gradients
        per_row = work.failure.row_shapes().hidden_elements
        self._elements = [per_row * rows for rows in work.rows]  # of each micro-batch's hidden states

        self._messages: dict[Message, _InTransit] = {}
        self._sends: deque[_InTransit] = deque()
        # Both are by chunk and micro-batch.
        self._graphs: dict[tuple[int, int], _Graph] = {}
        self._postponed: dict[tuple[int, int], list[Callable[[], None]]] = {}

    def follow(self, steps: Iterable[Pass | Transfer]) -> None:
        """After an error, which goes to the work's `failure`, it only makes the transfers, with zeros."""
        for step in steps:
            if isinstance(step, Transfer):
                self._transfer(step)
                continue
            if not self._failure.error:
                with self._failure.caught():
                    self._pass(step)
            if self._failure.error:
                self._pass_zeros(step)
        while self._sends:
            self._sends.popleft().wait(self._group)

    def _pass(self, step: Pass) -> None:
        if step.kind == FORWARD:
            self._forward(step)
        elif step.kind == WEIGHT_GRADIENT:
            products = self._postponed.pop((step.chunk, step.micro_batch))
            while products:
                products.pop()()
        else:
            self._backward(step)

    def _pass_zeros(self, step: Pass) -> None:
        """Takes and gives the messages of a pass, and computes nothing."""
        if step.needs in self._messages:
            self._take(step.needs)
        if step.kind != WEIGHT_GRADIENT and 0 <= step.gives.chunk < len(self._stage.chunks):
            self._give(step.gives, self._stage.zeros(self._elements[step.micro_batch]))

    def _take(self, message: Message) -> Tensor:
        return self._messages.pop(message).wait(self._group)

    def _give(self, message: Message, tensor: Tensor) -> None:
        self._messages[message] = _InTransit(tensor, [])

    def _transfer(self, step: Transfer) -> None:
        axis = self._stage.mesh.pipeline
        peer = axis.ranks[step.peer]
        if step.is_send:
            tensor = self._take(step.message).contiguous().view(-1)
            requests = dist.batch_isend_irecv([dist.P2POp(dist.isend, tensor, peer, axis.group)])
            self._sends.append(_InTransit(tensor, requests))
            if len(self._sends) > _OPEN_SENDS:
                self._sends.popleft().wait(self._group)
        else:
            elements = self._elements[step.message.micro_batch]
            tensor = torch.empty(elements, dtype=self._stage.dtype, device=self._stage.mesh.device)
            requests = dist.batch_isend_irecv([dist.P2POp(dist.irecv, tensor, peer, axis.group)])
            self._messages[step.message] = _InTransit(tensor, requests)

    def _forward(self, step: Pass) -> None:
        received: Tensor | None = None
        sent: Tensor | None = None

        def enter(placeholder: Tensor, block: int) -> Tensor:
            nonlocal received
            received = self._take(step.needs).view(placeholder.shape).requires_grad_(torch.is_grad_enabled())
            return received

        def leave(hidden: Tensor, block: int) -> None:
            nonlocal sent
            sent = hidden.to(self._stage.dtype)
            self._give(step.gives, sent.detach())

        with self._stage.only(self._model, step.chunk), self._stage.connected(enter, leave, step.chunk):
            results = self._run_forward(step.chunk, step.micro_batch)
        if torch.is_grad_enabled():
            self._graphs[step.chunk, step.micro_batch] = _Graph(received, sent, results)

    def _backward(self, step: Pass) -> None:
        graph = self._graphs.pop((step.chunk, step.micro_batch))
        pairs = list(zip(graph.results, self._gradients(step.chunk, step.micro_batch), strict=True))
        if graph.sent is not None:
            pairs.append((graph.sent, self._take(step.needs).view(graph.sent.shape)))
        roots, root_gradients = [], []
        for root, gradient in pairs:
            if root is not None and root.requires_grad and gradient is not None:
                roots.append(root)
                root_gradients.append(gradient)

        # Zero-bubble computes the weights' gradients later, in a pass of their own.
        with postponing() if step.kind == INPUT_GRADIENT else nullcontext() as postponed:
            if roots:
                torch.autograd.backward(roots, root_gradients)
        if postponed is not None:
            self._postponed[step.chunk, step.micro_batch] = postponed
        if graph.received is not None:
            gradient = graph.received.grad
            self._give(step.gives, torch.zeros_like(graph.received) if gradient is None else gradient)
