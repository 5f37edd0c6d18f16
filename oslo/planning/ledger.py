"""Counts the bytes that tensors take, and the bytes that a rank sends, on any device and for each part of a step."""

import weakref
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from oslo.compat.torch_private import WatchesOperators, group_among
from oslo.planning.shapes import operands, traits_of

CONTROL_BYTES = 128  # messages below this are checksums, norms and losses, and do not count as traffic
BEFORE, AFTER = -1, -2  # a block's part is the index of the block that stands for it
BLOCK_AXES = ("tensor", "context", "expert")  # along which a rank exchanges inside a block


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
        self.operators = 0
        self._counted: set[int] = set()

    @property
    def sent(self) -> float:
        return sum(self.sent_by_group.values())

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        self.note(operator, args, operands(*args, *kwargs.values()), result)
        return result

    def note(self, operator: Any, args: tuple[Any, ...], given: list[Tensor], result: Any) -> None:
        """Enters an operator that has run. `given` are the tensors among its arguments."""
        self.operators += 1
        traits = traits_of(operator)
        if traits.communicates:
            self._note_traffic(traits.name, args)
        if traits.communicates or operator.is_view:
            return
        earlier = {id(tensor.untyped_storage()) for tensor in given}
        for storage in (tensor.untyped_storage() for tensor in operands(result)):
            if id(storage) not in earlier and id(storage) not in self._counted:
                self._counted.add(id(storage))
                self.level += storage.nbytes()
                weakref.finalize(storage, self._forget, id(storage), storage.nbytes()).atexit = False
        self.peak = max(self.peak, self.level)

    def _forget(self, key: int, size: int) -> None:
        self._counted.discard(key)
        self.level -= size

    def _note_traffic(self, name: str, args: tuple[Any, ...]) -> None:
        sizes = [size for argument in args if (size := sum(tensor.nbytes for tensor in operands(argument)))] or [0]
        group = group_among(args)
        whole = max(sizes)
        ranks = group.size()
        if min(sizes) >= CONTROL_BYTES and ranks > 1 and not name.startswith("recv"):
            passes = 2 if name.startswith("allreduce") else 1
            share = 1 if name.startswith("send") else passes * ring_share(ranks)
            self.sent_by_group[group.group_name] += whole * share
            self.collectives += 1


@dataclass
class PassCost:
    """Bytes above the level at which the part's pass began. A gradient is dropped as soon as it is complete."""

    kept: int = 0
    peak: int = 0
    sent: dict[str, float] = field(default_factory=dict)  # by the axis of the mesh
    collectives: int = 0


@dataclass
class StepTrace:
    forward: dict[int, PassCost] = field(default_factory=dict)
    backward: dict[int, PassCost] = field(default_factory=dict)
    hidden: int = 0  # bytes that go from block to block
    cache: list[int] = field(default_factory=list)  # bytes, by block


class Recorder:
    """Cuts the ledger's account where each block's pass begins."""

    def __init__(self, blocks: Any, indices: list[int], groups: dict[str, str], ledger: Ledger) -> None:
        """`groups` has the name of each axis's process group."""
        self._groups = groups
        self.ledger = ledger
        self.trace = StepTrace()
        self._passes = self.trace.forward
        self._open: int | None = None
        self._start = PassCost()
        self._passed_on: list[Any] = []  # what the last block returned beside the hidden states
        self.hooks = [blocks[i].register_forward_pre_hook(lambda _, args, i=i: self._enter(i, args)) for i in indices]
        self.hooks += [
            blocks[i].register_forward_hook(lambda _, __, output, i=i: self._leave(i, output, i == indices[-1]))
            for i in indices
        ]
        self.hooks += [one.register_forward_hook(self._pass_on) for i, one in enumerate(blocks) if i not in indices]
        self.begin(BEFORE)

    def begin(self, part: int | None) -> None:
        ledger, start = self.ledger, self._start
        sent = {axis: ledger.sent_by_group[name] for axis, name in self._groups.items()}
        now = PassCost(ledger.level, ledger.peak, sent, ledger.collectives)
        if self._open is not None:
            sent_since = {axis: size - start.sent.get(axis, 0) for axis, size in sent.items()}
            collectives = now.collectives - start.collectives
            self._passes[self._open] = PassCost(now.kept - start.kept, now.peak - start.kept, sent_since, collectives)
        self._open = part
        self._start = now
        ledger.peak = ledger.level

    def turn(self) -> None:
        self.begin(None)
        self._passes = self.trace.backward
        self.begin(AFTER)

    def note_offloading(self, last: int) -> None:
        """A block's offloaded input is freed when the block has returned, by which time `AFTER` has begun.

        Backward, the last block fetches its own input and the one before. The others find theirs there already.
        """
        forward, backward, hidden = self.trace.forward, self.trace.backward, self.trace.hidden
        if last:
            forward[last].kept -= hidden
            forward[AFTER].kept += hidden
            forward[AFTER].peak += hidden
        if last and last in backward:
            backward[last].kept -= hidden
            backward[0].kept += hidden
            for part in backward.keys() - {BEFORE, AFTER, last}:
                backward[part].peak += hidden

    def _enter(self, index: int, args: tuple[Any, ...]) -> None:
        if self._passes is self.trace.forward:  # and not a checkpoint's second run
            self.begin(index)
            if not index and args[0].requires_grad:
                args[0].register_hook(lambda _: self.begin(BEFORE))

    def _leave(self, index: int, output: Any, is_last: bool) -> None:
        if self._passes is self.trace.forward:
            hidden, *self._passed_on = output if isinstance(output, tuple | list) else [output]
            self.trace.hidden = hidden.nbytes
            if hidden.requires_grad:
                hidden.register_hook(lambda _: self.begin(index))
            if is_last:
                self.begin(AFTER)

    def _pass_on(self, skipped: Any, args: Any, output: Any) -> Any:
        """A later block may need it, as one does that takes another's choice of keys."""
        return (output[0], *self._passed_on) if isinstance(output, tuple) and self._passed_on else output
