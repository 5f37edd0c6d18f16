"""Follows any order of passes on one rank, and sees to it that each pass's messages travel, even if it fails."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from oslo.kernels.postponed import postponing
from oslo.parallel.pipeline.failure import Failure, RowShapes
from oslo.parallel.pipeline.link import Link, Mailbox
from oslo.parallel.pipeline.orders import FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT, Message, Order, Pass, Transfer
from oslo.parallel.pipeline.stage import Stage

Result = TypeVar("Result")
# Takes a chunk and a micro-batch, and gives a tensor or None for each root of its backward pass but the hidden states.
Roots = Callable[[int, int], Sequence[Tensor | None]]


class _Graph(NamedTuple):
    """The ends of one chunk's autograd graph for one micro-batch."""

    received: list[Tensor]  # the hidden states from the chunk before, if there is one
    sent: Tensor | None  # the hidden states for the chunk after
    roots: Sequence[Tensor | None]


class Runner:
    """One call's passes on this rank. `rows` are those of each micro-batch.

    An order may list its transfers, which then start between the passes and need a `mailbox`. Otherwise each message
    travels at the moment that a pass takes or gives it, and no size has to be known beforehand.

    Attributes:
        riders: tensors that are received with the present pass's message, and sent on with the one that it gives.
    """

    def __init__(self, stage: Stage, failure: Failure, rows: Sequence[int], mailbox: Mailbox | None = None) -> None:
        self._stage = stage
        self._rank = stage.mesh.pipeline.rank
        self._failure = failure
        self._rows = rows
        self._mailbox = mailbox
        self._link = Link(stage.mesh.pipeline)
        self._elements: dict[int, int] = {}  # of the hidden states of each micro-batch that has been computed
        # Both are by chunk and micro-batch.
        self._graphs: dict[tuple[int, int], _Graph] = {}
        self._postponed: dict[tuple[int, int], list[Callable[[], None]]] = {}

        # Of the present pass.
        self._due: dict[Message, Transfer] = {}  # what it has yet to take and to give, in order
        self._holds_send = False
        self.riders: Sequence[Tensor] = ()

    @classmethod
    def with_mailbox(cls, stage: Stage, failure: Failure, rows: Sequence[int]) -> Self:
        """Measures the messages first, in a pass on stubs."""
        per_row = failure.row_shapes().hidden_elements
        return cls(stage, failure, rows, Mailbox(stage, [per_row * count for count in rows]))

    def follow(self, order: Order) -> Iterator[Pass]:
        """Yields each pass, for the caller to compute. What it leaves undone is then settled with zeros."""
        for step in order:
            if isinstance(step, Pass):
                self._begin([step])
                yield step
                self.settle()
            else:
                assert self._mailbox is not None
                self._mailbox.start(step)
        if self._mailbox is not None:
            self._mailbox.finish_sends()

    def run(self, order: Order, forward: Roots, gradients: Roots) -> None:
        """Follows the order and computes its passes, until one raises. That error goes to the call's `Failure`.

        Args:
            forward: runs a chunk on a micro-batch, and gives the roots.
            gradients: gives the gradient of each of those roots.
        """
        for step in self.follow(order):
            if self._failure.error:
                continue
            with self._failure.caught():
                if step.kind == FORWARD:
                    self._record(step, forward)
                elif step.kind == WEIGHT_GRADIENT:
                    products = self._postponed.pop((step.chunk, step.micro_batch))
                    while products:
                        products.pop()()
                else:
                    self._backward(step, gradients)

    @torch.no_grad()
    def relay(self, compute: Callable[[], Result]) -> Result:
        """Runs the model's `forward` over all of this rank's chunks. Only the last stage's output has real values."""
        self._begin([Pass(FORWARD, chunk, 0) for chunk, owner in enumerate(self._stage.owners) if owner == self._rank])
        with self._failure.caught():
            output, _ = self.forward(compute, None, 0, lambda received: received)
        self.settle()
        self._failure.raise_on_all()
        return output

    def forward(
        self, compute: Callable[[], Result], chunk: int | None, micro_batch: int, attach: Callable[[Tensor], Tensor]
    ) -> tuple[Result, Tensor | None]:
        """Calls `compute`, the model's `forward`, between the chunk's neighbours.

        Args:
            chunk: None is all of this rank's.
            attach: puts the hidden states that arrive into the graph.

        Returns:
            The result of `compute` and, if there is a graph, the hidden states that were sent on.
        """
        stage = self._stage
        has_graph = torch.is_grad_enabled()
        sent: Tensor | None = None

        def enter(placeholder: Tensor, block: int) -> Tensor:
            return attach(self.take(Message(True, stage.chunk_of(block + 1), micro_batch), placeholder))

        def leave(hidden: Tensor, block: int) -> None:
            nonlocal sent
            hidden = hidden.to(stage.dtype)
            self.give(Message(True, stage.chunk_of(block), micro_batch), hidden.detach())
            if has_graph:
                sent = hidden

        with stage.connected(enter, leave, chunk) as call:
            result = compute()
        self._elements[micro_batch] = call.elements
        return result, sent

    def take(self, message: Message, like: Tensor) -> Tensor:
        """Waits for a message that the present pass needs, which has the shape of `like`."""
        if self._mailbox is not None:
            del self._due[message]
            return self._mailbox.take(message).view(like.shape)
        tensor = self._stage.empty(like)
        self._link.receive([tensor, *self.riders], self._due[message].peer - self._rank)
        del self._due[message]
        return tensor

    def give(self, message: Message, tensor: Tensor) -> None:
        if self._mailbox is not None:
            self._mailbox.put(message, tensor)
        else:
            self._link.send([tensor, *self.riders], self._due[message].peer - self._rank, self._holds_send)
        del self._due[message]

    def settle(self) -> None:
        """Takes what the present pass has not, and gives zeros for what it owes, so that no neighbour hangs."""
        for message, transfer in list(self._due.items()):
            index = message.micro_batch
            is_known = not message.is_forward and index in self._elements
            elements = self._elements[index] if is_known else self._rows[index] * self.row_shapes().hidden_elements
            move = self.give if transfer.is_send else self.take
            move(message, self._stage.zeros(elements))

    def row_shapes(self) -> RowShapes:
        """After an error. If even the stubs fail, no size is known, and that error is raised at once."""
        assert self._failure.error is not None
        try:
            return self._failure.row_shapes()
        except Exception:
            self._link.flush()  # the next stage needs these hidden states to reach the same error
            raise self._failure.error from None

    def _begin(self, passes: Sequence[Pass]) -> None:
        """Between two chunks that one `forward` computes, nothing is due."""
        owners = self._stage.owners
        transfers = [transfer for step in passes for transfer in step.transfers(owners)]
        if len(passes) > 1:
            transfers = [transfer for transfer in transfers if transfer.peer != self._rank]
        self._due = {transfer.message: transfer for transfer in transfers}
        self._holds_send = passes[-1].holds_send
        self.riders = ()

    def _record(self, step: Pass, forward: Roots) -> None:
        received: list[Tensor] = []

        def attach(hidden: Tensor) -> Tensor:
            received.append(hidden)
            return hidden.requires_grad_(torch.is_grad_enabled())

        roots, sent = self.forward(partial(forward, step.chunk, step.micro_batch), step.chunk, step.micro_batch, attach)
        if torch.is_grad_enabled():
            self._graphs[step.chunk, step.micro_batch] = _Graph(received, sent, roots)

    def _backward(self, step: Pass, gradients: Roots) -> None:
        graph = self._graphs.pop((step.chunk, step.micro_batch))
        pairs = list(zip(graph.roots, gradients(step.chunk, step.micro_batch), strict=True))
        if graph.sent is not None:
            pairs.append((graph.sent, self.take(step.needs, graph.sent)))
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
        for received in graph.received:
            if received.grad is not None:
                self.give(step.gives, received.grad)
