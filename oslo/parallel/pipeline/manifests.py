"""Tells a stage what is in a message, where more than hidden states travels.

Such tensors have sizes that only the sender knows, as those of cached keys. So a manifest goes ahead of each forward
message, from host to host, and no host waits for its device. A backward message has the gradients of what it listed.
"""

import pickle
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from oslo.distributed.axis import Axis
from oslo.distributed.collectives import wait_for_transfer
from oslo.nested import leaves, mapped
from oslo.parallel.pipeline.orders import StageMessage, Transfer

Cargo = dict[str, Any]  # by the name of a block's argument
HIDDEN = ""  # the key of the hidden states, which come first

_TAG = 1  # on a CPU, the tensors themselves take the same way


@dataclass(frozen=True)
class Slot:
    """A tensor's place in a manifest."""

    shape: torch.Size
    dtype: torch.dtype
    has_gradient: bool


class Manifests:
    """Those of one call. A stage that has failed sends an empty one, and no tensors."""

    def __init__(self, axis: Axis, device: torch.device) -> None:
        self._axis = axis
        self._device = device
        self._known: dict[StageMessage, Cargo] = {}  # with a `Slot` for each tensor
        self._sends: list[tuple[dist.Work, Tensor]] = []

    def note(self, message: StageMessage, cargo: Cargo) -> None:
        """Writes the manifest of a forward message."""
        slots = mapped(lambda x: Slot(x.shape, x.dtype, x.requires_grad), cargo, Tensor)
        self._known[message] = slots | {HIDDEN: replace(slots[HIDDEN], has_gradient=True)}

    def announce(self, transfer: Transfer) -> None:
        """Comes before a message is sent, and does not block."""
        if not transfer.message.is_forward:
            return
        body = torch.frombuffer(bytearray(pickle.dumps(self._known[transfer.message])), dtype=torch.uint8)
        for tensor in (torch.tensor(len(body), device="cpu"), body):
            request = dist.isend(tensor, self._axis.ranks[transfer.peer], self._axis.group, _TAG)
            assert request is not None
            self._sends.append((request, tensor))

    def buffers(self, transfer: Transfer) -> list[Tensor]:
        """Tensors to receive a message into. For a forward one, it waits for the manifest."""
        if transfer.message.is_forward:
            size = self._received(torch.tensor(0, device="cpu"), transfer.peer)
            body = self._received(torch.empty(int(size), dtype=torch.uint8, device="cpu"), transfer.peer)
            self._known[transfer.message] = pickle.loads(body.numpy().tobytes())
        return [torch.empty(slot.shape, dtype=slot.dtype, device=self._device) for slot in self.slots(transfer.message)]

    def slots(self, message: StageMessage) -> Iterator[Slot]:
        """Of the tensors in a message whose forward manifest is known."""
        if message.is_forward:
            return leaves(self._known[message], Slot)
        forward = StageMessage(True, message.chunk + 1, message.micro_batch)
        return (slot for slot in self.slots(forward) if slot.has_gradient)

    def zeros(self, message: StageMessage) -> list[Tensor]:
        """What a stage sends when it has nothing for the message."""
        if message.is_forward:
            self._known[message] = {}
        return [torch.zeros(slot.shape, dtype=slot.dtype, device=self._device) for slot in self.slots(message)]

    def unpacked(self, message: StageMessage, tensors: list[Tensor]) -> Cargo:
        remaining = iter(tensors)
        return mapped(lambda _: next(remaining), self._known[message], Slot)

    def finish(self) -> None:
        while self._sends:
            wait_for_transfer(*self._sends.pop(0), self._axis.group)

    def _received(self, tensor: Tensor, peer: int) -> Tensor:
        request = dist.irecv(tensor, self._axis.ranks[peer], self._axis.group, _TAG)
        assert request is not None
        wait_for_transfer(request, tensor, self._axis.group)
        return tensor
