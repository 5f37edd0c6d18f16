"""Counts the bytes that tensors take, and the bytes that a rank sends, on any device."""

import weakref
from typing import Any

from oslo.compat.torch_private import WatchesOperators, group_among
from oslo.nested import tensors_in

CONTROL_BYTES = 128  # messages below this are checksums, norms and losses, and do not count as traffic


def ring_share(ranks: int) -> float:
    """Of a whole tensor, what each rank sends to gather it, or to scatter its sum. An all-reduce does both."""
    return (ranks - 1) / ranks


class Ledger(WatchesOperators):
    def __init__(self) -> None:
        super().__init__()
        self.level = self.peak = 0  # of the tensors made since it was entered
        self.sent: float = 0
        self.collectives = 0
        self._counted: set[int] = set()

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        if operator.namespace == "c10d":
            self._note_traffic(operator.__name__, args)
            return result
        given = {id(tensor.untyped_storage()) for tensor in tensors_in((args, kwargs))}
        for storage in (tensor.untyped_storage() for tensor in tensors_in(result)):
            if id(storage) not in given and id(storage) not in self._counted:
                self._counted.add(id(storage))
                self.level += storage.nbytes()
                weakref.finalize(storage, self._forget, id(storage), storage.nbytes()).atexit = False
        self.peak = max(self.peak, self.level)
        return result

    def _forget(self, key: int, size: int) -> None:
        self._counted.discard(key)
        self.level -= size

    def _note_traffic(self, name: str, args: tuple[Any, ...]) -> None:
        sizes = [size for argument in args if (size := sum(tensor.nbytes for tensor in tensors_in(argument)))] or [0]
        whole, ranks = max(sizes), group_among(args).size()
        if min(sizes) >= CONTROL_BYTES and ranks > 1 and not name.startswith("recv"):
            passes = 2 if name.startswith("allreduce") else 1
            self.sent += whole * (1 if name.startswith("send") else passes * ring_share(ranks))
            self.collectives += 1
