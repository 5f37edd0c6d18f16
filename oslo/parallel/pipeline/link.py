"""The two ways in which tensors travel between stages: a `Link` waits as it receives, and a `Mailbox` only later."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from oslo.distributed.axis import Axis
from oslo.distributed.collectives import wait_for_transfer
from oslo.parallel.pipeline.manifests import Manifests
from oslo.parallel.pipeline.orders import StageMessage, Transfer
from oslo.parallel.pipeline.stage import Stage

PREVIOUS = -1
NEXT = 1
_OPEN_SENDS = 4  # each keeps its tensors alive

_Kind = Callable[..., dist.Work | None]  # `isend` or `irecv`


class _InTransit(NamedTuple):
    tensors: list[Tensor]
    requests: list[dist.Work]

    def wait(self, axis: Axis) -> list[Tensor]:
        for request in self.requests:
            wait_for_transfer(request, self.tensors[0], axis.group)
        return self.tensors


class _OpenSends:
    """The sends that have been started and not waited for."""

    def __init__(self, axis: Axis) -> None:
        self._axis = axis
        self._sends: deque[_InTransit] = deque()

    def add(self, send: _InTransit) -> None:
        self._sends.append(send)
        self.finish(leaving=_OPEN_SENDS)

    def finish(self, leaving: int = 0) -> None:
        while len(self._sends) > leaving:
            self._sends.popleft().wait(self._axis)


class Link:
    """This stage's connection to the others. A `side` is the peer's pipeline rank minus this stage's.

    Both ends know every shape beforehand, so no host waits for its GPU. A stage computes on while its sends travel, and
    must not write to their tensors until it has called `flush`.
    """

    def __init__(self, axis: Axis) -> None:
        self._axis = axis
        self._held: list[dist.P2POp] = []
        self._sends = _OpenSends(axis)

    def send(self, tensors: Sequence[Tensor], side: int, hold: bool = False) -> None:
        """Starts to send the tensors now or, with `hold`, in one batch with the next receive."""
        self._held += self._operations(dist.isend, [tensor.detach().contiguous() for tensor in tensors], side)
        if not hold:
            self._run([])

    def flush(self) -> None:
        """Sends what is held, and waits for all the sends."""
        self._run([])
        self._sends.finish()

    def receive(self, tensors: Sequence[Tensor], side: int) -> None:
        """Fills the tensors from the peer, and starts to send what is held."""
        self._run(self._operations(dist.irecv, tensors, side))

    def _run(self, receives: list[dist.P2POp]) -> None:
        sends, self._held = self._held, []
        if not sends and not receives:
            return
        requests = dist.batch_isend_irecv(sends + receives)
        # gloo gives a request for each operation, and NCCL one for the whole batch.
        of_sends = len(sends) if len(requests) == len(sends + receives) or not receives else 0
        _InTransit([one.tensor for one in receives], requests[of_sends:]).wait(self._axis)
        if of_sends:
            self._sends.add(_InTransit([one.tensor for one in sends], requests[:of_sends]))

    def _operations(self, kind: _Kind, tensors: Sequence[Tensor], side: int) -> list[dist.P2POp]:
        return _operations(kind, tensors, self._axis, self._axis.rank + side)


def _operations(kind: _Kind, tensors: Sequence[Tensor], axis: Axis, peer: int) -> list[dist.P2POp]:
    return [dist.P2POp(kind, tensor, axis.ranks[peer], axis.group) for tensor in tensors if tensor.numel()]


class Mailbox:
    """Keeps each message between its pass and its transfer.

    Args:
        contents: the size of the hidden states for each micro-batch if they are all that travels, or else manifests.
    """

    def __init__(self, stage: Stage, contents: Sequence[int] | Manifests) -> None:
        self._stage = stage
        self._axis = stage.mesh.pipeline
        self._contents = contents
        self._messages: dict[StageMessage, _InTransit] = {}
        self._sends = _OpenSends(self._axis)
        # A receive that needs a manifest would block. So it starts as late as it can while the transfers keep their
        # order, and the passes before that run meanwhile.
        self._receives: deque[Transfer] = deque()

    def put(self, message: StageMessage, tensors: list[Tensor]) -> None:
        self._messages[message] = _InTransit(tensors, [])

    def take(self, message: StageMessage) -> list[Tensor]:
        """Waits until it has arrived. Hidden states that have travelled alone are flat."""
        while message not in self._messages:
            self._start_receive()
        return self._messages.pop(message).wait(self._axis)

    def start(self, transfer: Transfer) -> None:
        if not transfer.is_send:
            self._receives.append(transfer)
            if not isinstance(self._contents, Manifests):
                self._start_receive()
            return
        if isinstance(self._contents, Manifests):
            self._contents.announce(transfer)
        while self._receives:
            self._start_receive()
        tensors = [tensor.contiguous() for tensor in self.take(transfer.message)]
        self._sends.add(self._started(dist.isend, tensors, transfer))

    def finish_sends(self) -> None:
        self._sends.finish()

    def _start_receive(self) -> None:
        transfer = self._receives.popleft()
        if isinstance(self._contents, Manifests):
            tensors = self._contents.buffers(transfer)
        else:
            elements = self._contents[transfer.message.micro_batch]
            tensors = [torch.empty(elements, dtype=self._stage.dtype, device=self._stage.mesh.device)]
        self._messages[transfer.message] = self._started(dist.irecv, tensors, transfer)

    def _started(self, kind: _Kind, tensors: list[Tensor], transfer: Transfer) -> _InTransit:
        operations = _operations(kind, tensors, self._axis, transfer.peer)
        return _InTransit(tensors, dist.batch_isend_irecv(operations) if operations else [])
