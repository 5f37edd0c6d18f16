"""Blocking sends and receives between stages. A `side` is the peer's pipeline rank minus this stage's."""

from collections.abc import Callable, Sequence

import torch.distributed as dist
from torch import Tensor

from oslo.distributed.axis import Axis
from oslo.distributed.collectives import wait_for_transfer

PREVIOUS = -1
NEXT = 1


class Link:
    """This stage's connection to the others.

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
