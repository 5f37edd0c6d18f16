"""Follows any order of passes on one rank, and sees to it that each pass's messages travel, even if it fails."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import compress
from typing import NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from oslo.kernels.postponed import postponing
from oslo.nested import tensors_in
from oslo.parallel.pipeline.failure import EarlierStageFailed, Failure, RowShapes
from oslo.parallel.pipeline.link import Link, Mailbox
from oslo.parallel.pipeline.manifests import HIDDEN, Cargo, Manifests
from oslo.parallel.pipeline.orders import FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT, Order, Pass, StageMessage, Transfer
from oslo.parallel.pipeline.stage import Stage

Result = TypeVar("Result")
# Takes a chunk and a micro-batch, and gives a tensor or None for each root of its backward pass but what it sends.
Roots = Callable[[int, int], Sequence[Tensor | None]]
# Puts the received tensors that have a gradient into the graph.
Attach = Callable[[list[Tensor]], Sequence[Tensor]]


class _Graph(NamedTuple):
    """The ends of one chunk's autograd graph for one micro-batch."""

    # Both are the hidden states, and then the shared tensors that have a gradient.
    received: list[Tensor]  # from the chunk before, if there is one
    sent: list[Tensor]  # for the chunk after
    roots: Sequence[Tensor | None]


class Runner:
    """One call's passes on this rank. `rows` are those of each micro-batch.

    An order may list its transfers, which then start between the passes and need a mailbox. Otherwise each message
    travels at the moment that a pass takes or gives it, and no size has to be known beforehand.

    Attributes:
        riders: tensors that are received with the present pass's message, and sent on with the one that it gives.
    """

    def __init__(self, stage: Stage, failure: Failure, rows: Sequence[int]) -> None:
        self._stage = stage
        self._rank = stage.mesh.pipeline.rank
        self._failure = failure
        self._rows = rows
        self._mailbox: Mailbox | None = None
        self._manifests = None if stage.is_plain else Manifests(stage.mesh.pipeline, stage.mesh.device)
        self._link = Link(stage.mesh.pipeline)
        self._elements: dict[int, int] = {}  # of the hidden states of each micro-batch that has been computed
        # Both are by chunk and micro-batch.
        self._graphs: dict[tuple[int, int], _Graph] = {}
        self._postponed: dict[tuple[int, int], list[Callable[[], None]]] = {}

        # Of the present pass.
        self._due: dict[StageMessage, Transfer] = {}  # what it has yet to take and to give, in order
        self._holds_send = False
        self._is_last = False
        self.riders: Sequence[Tensor] = ()

    @classmethod
    def with_mailbox(cls, stage: Stage, failure: Failure, rows: Sequence[int]) -> Self:
        """Unless manifests describe the messages, it measures them first, in a pass on stubs."""
        runner = cls(stage, failure, rows)
        contents = runner._manifests or [failure.row_shapes().hidden_elements * count for count in rows]
        runner._mailbox = Mailbox(stage, contents)
        return runner

    def follow(self, order: Order) -> Iterator[Pass]:
        """Yields each pass, for the caller to compute. What it leaves undone is then settled with zeros."""
        for step in order:
            if isinstance(step, Pass):
                self._begin([step], is_last=step is order[-1])
                yield step
                self.settle()
            else:
                assert self._mailbox is not None
                self._mailbox.start(step)
        if self._mailbox is not None:
            self._mailbox.finish_sends()
        self._finish()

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
    def relay(self, compute: Callable[[], Result], span: range | None = None) -> Result:
        """Runs the model's `forward` over all of this rank's chunks. Only the last stage's output has real values.

        Args:
            span: the blocks that it calls, if it is only an encoder's or a decoder's.
        """
        stage = self._stage
        self._begin([Pass(FORWARD, chunk, 0) for chunk, owner in enumerate(stage.owners) if owner == self._rank])
        if span is not None:
            receiving = set(map(stage.chunk_of, stage.cuts_in(span)))
            self._due = {message: transfer for message, transfer in self._due.items() if message.chunk in receiving}
        with self._failure.caught():
            output, _ = self.forward(compute, None, 0, lambda received: received, span)
        self.settle()
        self._finish()
        self._failure.raise_on_all()
        return output

    def forward(
        self,
        compute: Callable[[], Result],
        chunk: int | None,
        micro_batch: int,
        attach: Attach,
        span: range | None = None,
    ) -> tuple[Result, list[Tensor]]:
        """Calls `compute`, the model's `forward`, between the chunk's neighbours. With no chunk, all this rank's run.

        Returns:
            The result of `compute` and, if there is a graph, the tensors that were sent on and await a gradient.
        """
        stage = self._stage
        has_graph = torch.is_grad_enabled()
        sent: list[Tensor] = []

        def enter(placeholder: Tensor, block: int) -> Tensor:
            message = StageMessage(True, stage.chunk_of(block + 1), micro_batch)
            tensors = self.take(message, [placeholder])
            if self._manifests is None:
                return attach(tensors)[0]
            call.shared = _attached(self._manifests, message, tensors, attach)
            return call.shared[HIDDEN]

        def leave(hidden: Tensor, block: int) -> None:
            message = StageMessage(True, stage.chunk_of(block), micro_batch)
            if self._manifests is None:
                hidden = hidden.to(stage.dtype)
            else:
                self._manifests.note(message, {HIDDEN: hidden, **call.shared})
            shared = list(tensors_in(call.shared))
            self.give(message, [tensor.detach() for tensor in (hidden, *shared)])
            if has_graph:
                sent.extend([hidden, *(tensor for tensor in shared if tensor.requires_grad)])

        with stage.connected(enter, leave, chunk, span) as call:
            result = compute()
        self._elements[micro_batch] = call.elements
        return result, sent

    def take(self, message: StageMessage, like: Sequence[Tensor]) -> list[Tensor]:
        """Waits for a message that the present pass needs. Unless it has a manifest, it has the shapes of `like`."""
        transfer = self._due[message]
        if self._mailbox is not None:
            del self._due[message]
            tensors = self._mailbox.take(message)
            return tensors if self._manifests else [tensors[0].view(like[0].shape)]
        tensors = self._manifests.buffers(transfer) if self._manifests else list(map(self._stage.empty, like))
        self._link.receive([*tensors, *self.riders], transfer.peer - self._rank)
        self._note_done(message)
        return tensors

    def give(self, message: StageMessage, tensors: list[Tensor]) -> None:
        transfer = self._due[message]
        if self._mailbox is not None:
            self._mailbox.put(message, tensors)
        else:
            if self._manifests:
                self._manifests.announce(transfer)
            self._link.send([*tensors, *self.riders], transfer.peer - self._rank, self._holds_send)
        self._note_done(message)

    def _note_done(self, message: StageMessage) -> None:
        """The caller of 1F1B need not come back after the last pass, so its last message ends all the sends."""
        del self._due[message]
        if self._is_last and not self._due:
            self._link.flush()

    def give_gradients(self, message: StageMessage, gradients: Sequence[Tensor | None]) -> None:
        """Takes one for each tensor that was attached. Zeros travel for a None."""
        present = [gradient for gradient in gradients if gradient is not None]
        if len(present) < len(gradients):
            present = [zero if one is None else one for one, zero in zip(gradients, self._zeros(message), strict=True)]
        self.give(message, present)

    def settle(self) -> None:
        """Takes what the present pass has not, and gives zeros for what it owes, so that no neighbour hangs."""
        for message, transfer in list(self._due.items()):
            if transfer.is_send:
                self.give(message, self._zeros(message))
            else:
                self.take(message, () if self._manifests else self._zeros(message))

    def _zeros(self, message: StageMessage) -> list[Tensor]:
        if self._manifests:
            return self._manifests.zeros(message)
        index = message.micro_batch
        is_known = not message.is_forward and index in self._elements
        elements = self._elements[index] if is_known else self._rows[index] * self.row_shapes().hidden_elements
        return [self._stage.zeros(elements)]

    def _finish(self) -> None:
        if self._manifests:
            self._manifests.finish()

    def row_shapes(self) -> RowShapes:
        """After an error. If even the stubs fail, no size is known, and that error is raised at once."""
        assert self._failure.error is not None
        try:
            return self._failure.row_shapes()
        except Exception:
            self._link.flush()  # the next stage needs these hidden states to reach the same error
            if isinstance(self._failure.error, EarlierStageFailed):  # which names no cause
                raise
            raise self._failure.error from None

    def _begin(self, passes: Sequence[Pass], is_last: bool = True) -> None:
        """Between two chunks that one `forward` computes, nothing is due."""
        owners = self._stage.owners
        transfers = [transfer for step in passes for transfer in step.transfers(owners)]
        if len(passes) > 1:
            transfers = [transfer for transfer in transfers if transfer.peer != self._rank]
        self._due = {transfer.message: transfer for transfer in transfers}
        self._holds_send = passes[-1].holds_send
        self._is_last = is_last
        self.riders = ()

    def _record(self, step: Pass, forward: Roots) -> None:
        received: list[Tensor] = []

        def attach(tensors: list[Tensor]) -> list[Tensor]:
            received.extend(tensor.requires_grad_(torch.is_grad_enabled()) for tensor in tensors)
            return received

        roots, sent = self.forward(partial(forward, step.chunk, step.micro_batch), step.chunk, step.micro_batch, attach)
        if torch.is_grad_enabled():
            self._graphs[step.chunk, step.micro_batch] = _Graph(received, sent, roots)

    def _backward(self, step: Pass, gradients: Roots) -> None:
        graph = self._graphs.pop((step.chunk, step.micro_batch))
        pairs = list(zip(graph.roots, gradients(step.chunk, step.micro_batch), strict=True))
        if graph.sent:
            pairs += zip(graph.sent, self.take(step.needs, graph.sent), strict=True)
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
        if graph.received:
            self.give_gradients(step.gives, [tensor.grad for tensor in graph.received])


def _attached(manifests: Manifests, message: StageMessage, tensors: list[Tensor], attach: Attach) -> Cargo:
    """What a forward message holds, by argument."""
    if not tensors:
        raise EarlierStageFailed
    has_gradient = [slot.has_gradient for slot in manifests.slots(message)]
    attached = iter(attach(list(compress(tensors, has_gradient))))
    pairs = zip(tensors, has_gradient, strict=True)
    return manifests.unpacked(message, [next(attached) if is_attached else tensor for tensor, is_attached in pairs])
