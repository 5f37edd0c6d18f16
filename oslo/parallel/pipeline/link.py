"""The two ways in which tensors travel between stages: a `Link` blocks, and a `Mailbox` does not."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from oslo.distributed.axis import Axis
from oslo.distributed.collectives import wait_for_transfer
from oslo.parallel.pipeline.orders import Message, Transfer
from oslo.parallel.pipeline.stage import Stage

PREVIOUS = -1
NEXT = 1
_OPEN_SENDS = 4  # each keeps a tensor alive


class Link:
    """This stage's connection to the others. A `side` is the peer's pipeline rank minus this stage's.

    Both ends know every shape beforehand, so nothing but the tensors travels and no GPU waits for the host.
    """

    def __init__(self, axis: Axis) -> None:
        self._axis = axis
        self._held: list[dist.P2POp] = []

    def send(self, tensors: Sequence[Tensor], side: int, hold: bool = False) -> None:
        """Sends the tensors now or, with `hold`, in one batch with the next receive."""
        self._held += self._operations(dist.isend, [tensor.detach().contiguous() for tensor in tensors], side)
        if not hold:
            self.flush()

    def flush(self) -> None:
        """Sends what is held."""
        self._run([])

    def receive(self, tensors: Sequence[Tensor], side: int) -> None:
        """Fills the tensors from the peer, and sends what is held at the same time."""
        self._run(self._operations(dist.irecv, tensors, side))

    def _run(self, receives: list[dist.P2POp]) -> None:
        operations = self._held + receives
        self._held = []
        if operations:
            for work in dist.batch_isend_irecv(operations):
                wait_for_transfer(work, operations[0].tensor, self._axis.group)

    def _operations(
        self, kind: Callable[..., dist.Work | None], tensors: Sequence[Tensor], side: int
    ) -> list[dist.P2POp]:
        peer = self._axis.ranks[self._axis.rank + side]
        return [dist.P2POp(kind, tensor, peer, self._axis.group) for tensor in tensors]


class _InTransit(NamedTuple):
    tensor: Tensor
    requests: list[dist.Work]


class Mailbox:
    """Keeps each message between its pass and its transfer. `elements` is its size for each micro-batch."""

    def __init__(self, stage: Stage, elements: Sequence[int]) -> None:
        self._stage = stage
        self._axis = stage.mesh.pipeline
        self._elements = elements
        self._messages: dict[Message, _InTransit] = {}
        self._sends: deque[_InTransit] = deque()

    def put(self, message: Message, tensor: Tensor) -> None:
        self._messages[message] = _InTransit(tensor, [])

    def take(self, message: Message) -> Tensor:
        """Waits until it has arrived. One that has travelled is flat."""
        return self._arrived(self._messages.pop(message))

    def start(self, transfer: Transfer) -> None:
        peer = self._axis.ranks[transfer.peer]
        if transfer.is_send:
            tensor = self.take(transfer.message).contiguous().view(-1)
            requests = dist.batch_isend_irecv([dist.P2POp(dist.isend, tensor, peer, self._axis.group)])
            self._sends.append(_InTransit(tensor, requests))
            self.finish_sends(leaving=_OPEN_SENDS)
        else:
            elements = self._elements[transfer.message.micro_batch]
            tensor = torch.empty(elements, dtype=self._stage.dtype, device=self._stage.mesh.device)
            requests = dist.batch_isend_irecv([dist.P2POp(dist.irecv, tensor, peer, self._axis.group)])
            self._messages[transfer.message] = _InTransit(tensor, requests)

    def finish_sends(self, leaving: int = 0) -> None:
        while len(self._sends) > leaving:
            self._arrived(self._sends.popleft())

    def _arrived(self, transit: _InTransit) -> Tensor:
        for request in transit.requests:
            wait_for_transfer(request, transit.tensor, self._axis.group)
        return transit.tensor
