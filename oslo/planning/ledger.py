"""Counts the bytes that tensors take, and the bytes that a rank sends, on any device."""

import weakref
from collections import defaultdict
from typing import Any

from oslo.compat.torch_private import WatchesOperators, group_among
from oslo.nested import tensors_in

CONTROL_BYTES = 128  # messages below this are checksums, norms and losses, and do not count as traffic


def ring_share(ranks: int) -> float:
    """Of a whole tensor, what each rank sends to gather it, to scatter its sum, or in an all-to-all.

    An all-reduce both scatters and gathers.
    """
    return (ranks - 1) / ranks


class Ledger(WatchesOperators):
    def __init__(self) -> None:
        super().__init__()
        self.level = self.peak = 0  # of the tensors made since it was entered
        self.sent_by_group: defaultdict[str, float] = defaultdict(float)  # by the process group's name
        self.collectives = 0
        self._counted: set[int] = set()

    @property
    def sent(self) -> float:
        return sum(self.sent_by_group.values())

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
        group = group_among(args)
        whole = max(sizes)
        ranks = group.size()
        if min(sizes) >= CONTROL_BYTES and ranks > 1 and not name.startswith("recv"):
            passes = 2 if name.startswith("allreduce") else 1
            share = 1 if name.startswith("send") else passes * ring_share(ranks)
            self.sent_by_group[group.group_name] += whole * share
            self.collectives += 1
