"""The memory and the traffic of one step, part by part."""

from dataclasses import dataclass, field
from typing import Any

from oslo.planning.ledger import Ledger

BEFORE, AFTER = -1, -2  # a block's part is the index of the block that stands for it
BLOCK_AXES = ("tensor", "context", "expert")  # along which a rank exchanges inside a block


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

    def __init__(self, blocks: Any, indices: list[int], groups: dict[str, str]) -> None:
        """`groups` has the name of each axis's process group."""
        self._groups = groups
        self.ledger = Ledger()
        self.trace = StepTrace()
        self._passes = self.trace.forward
        self._open = None
        self._start = PassCost()
        self.hooks = [blocks[i].register_forward_pre_hook(lambda _, args, i=i: self._enter(i, args)) for i in indices]
        self.hooks += [
            blocks[i].register_forward_hook(lambda _, __, output, i=i: self._leave(i, output, i == indices[-1]))
            for i in indices
        ]
        self.begin(BEFORE)

    def begin(self, part: Any) -> None:
        ledger, start = self.ledger, self._start
        sent = {axis: ledger.sent_by_group[name] for axis, name in self._groups.items()}
        now = PassCost(ledger.level, ledger.peak, sent, ledger.collectives)
        if self._open is not None:
            changes = (
                now.kept - start.kept,
                now.peak - start.kept,
                {axis: size - start.sent.get(axis, 0) for axis, size in sent.items()},
                now.collectives - start.collectives,
            )
            self._passes[self._open] = PassCost(*changes)
        self._open = part
        self._start = now
        ledger.peak = ledger.level

    def turn(self) -> None:
        self.begin(None)
        self._passes = self.trace.backward
        self.begin(AFTER)

    def note_offloading(self, last: int) -> None:
        """A block's offloaded input is freed when the block has returned, by which time `AFTER` has begun."""
        forward = self.trace.forward
        if last:
            forward[last].kept -= self.trace.hidden
            forward[AFTER].kept += self.trace.hidden
            forward[AFTER].peak += self.trace.hidden

    def _enter(self, index: int, args: tuple[Any, ...]) -> None:
        if self._passes is self.trace.forward:  # and not a checkpoint's second run
            self.begin(index)
            if not index and args[0].requires_grad:
                args[0].register_hook(lambda _: self.begin(BEFORE))

    def _leave(self, index: int, output: Any, is_last: bool) -> None:
        if self._passes is self.trace.forward:
            hidden = output[0] if isinstance(output, tuple) else output
            self.trace.hidden = hidden.nbytes
            if hidden.requires_grad:
                hidden.register_hook(lambda _: self.begin(index))
            if is_last:
                self.begin(AFTER)
