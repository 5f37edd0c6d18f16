"""Hands what blocks share (sharing.py) from one chunk of blocks to the next.

Everything is taken from the arguments of the first block after the cut, which on the sending stage is a stub. On the
receiving stage the model's `forward` has made placeholders for those arguments, and the blocks get the real ones.
"""

from collections.abc import MutableMapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from oslo.call_context import StageCall
from oslo.compat.torch_private import whole_storage
from oslo.parallel.pipeline.manifests import HIDDEN
from oslo.parallel.pipeline.sharing import ArgumentSource, StackSharing

_FOR_ALL_BLOCKS = (ArgumentSource.CONSTANT, ArgumentSource.SLICE)


@dataclass(frozen=True)
class Handover:
    """One block's part in it, whether it is this stage's or a stub.

    Attributes:
        names: of the arguments that the block takes by position.
        ends_stack: whether it is an encoder's last block. A cut after it lies before the layers between the stacks.
    """

    sharing: StackSharing
    names: tuple[str, ...]
    ends_stack: bool

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self.names, args, strict=False)) | kwargs

    def collect(self, call: StageCall, arguments: dict[str, Any]) -> None:
        """Leaves in `call.shared` what the next chunk needs, given the arguments of its first block's stub."""
        outgoing = {}
        for name, source in self.sharing.arguments.items():
            if name not in arguments or (source is ArgumentSource.ENCODER and call.span.start > 0):  # or it is an input
                continue
            if name in call.shared:
                outgoing[name] = call.shared[name]
            elif source is ArgumentSource.SLICE and arguments[name] is not None:
                outgoing[name] = whole_storage(arguments[name])
            else:
                outgoing[name] = arguments[name]
        call.shared = outgoing

    def restored(self, call: StageCall, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments of one of this stage's blocks, with what has been received in place of placeholders."""
        arguments = dict(arguments)
        if HIDDEN in call.shared:  # the stage before has done what the model does between the two blocks
            arguments[next(iter(arguments))] = call.shared.pop(HIDDEN)
        for name, source in self.sharing.arguments.items():
            if name not in call.shared or name not in arguments:
                continue
            received = call.shared[name] if source in _FOR_ALL_BLOCKS else call.shared.pop(name)
            if source is ArgumentSource.SLICE and received is not None:
                arguments[name] = _same_view(name, arguments[name], received)
            elif source in (ArgumentSource.COLLECTION, ArgumentSource.ENCODER) and received is not None:
                _fill(name, arguments[name], received)  # the model keeps it for the later blocks, or for its output
            else:
                arguments[name] = received
        return arguments


def cross_skipped_cuts(call: StageCall, hidden: Tensor, block: int) -> Tensor:
    """Crosses each cut up to this block whose stub the model has skipped. Returns the hidden states to go on with."""
    for cut in range(call.span.start + 1, block + 1):
        if cut in call.crossed or (cut in call.computed) == (cut - 1 in call.computed):
            continue
        call.shared = {}
        if cut in call.computed:
            hidden = call.cross_in(hidden, cut)
        else:
            call.cross_out(hidden, cut)
            hidden = hidden.detach()
    return hidden


def _same_view(name: str, placeholder: Tensor, storage: Tensor) -> Tensor:
    if whole_storage(placeholder).shape != storage.shape:
        raise ValueError(f"The blocks' {name} lies in memory otherwise on this stage than on the one before.")
    return storage.as_strided(placeholder.shape, placeholder.stride(), placeholder.storage_offset())


def _fill(name: str, placeholder: Any, received: Any) -> None:
    if isinstance(placeholder, MutableMapping):
        placeholder.update(received)
    elif isinstance(placeholder, list):
        placeholder[:] = received
    elif isinstance(placeholder, Tensor) and placeholder.shape == received.shape:
        placeholder.copy_(received)
    else:
        raise ValueError(f"The blocks' {name} has another form on this stage than on the one before.")
