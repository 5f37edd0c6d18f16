"""Keeps the ranks in step while some write or read files, so that no wait grows with the model.

Otherwise a rank with little to do would wait for all of another's work at once, and could outlast its group's timeout.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from oslo.distributed.axis import Axis
from oslo.distributed.collectives import all_gather_objects, failing_together

STRIDE = 2**28  # bytes


class Pace:
    """The ranks meet each time that those with work left have done a stride of it. Each must call `finish`."""

    def __init__(self, world: Axis) -> None:
        self._world = world
        self._ahead = 0

    def advance(self, size: int) -> None:
        self._ahead += size
        if self._ahead >= STRIDE:
            self._ahead = 0
            all_gather_objects(False, self._world)

    def finish(self) -> None:
        """Goes on meeting the others until they have all finished."""
        while not all(all_gather_objects(True, self._world)):
            pass


@contextmanager
def drained(values: Iterator[Tensor], world: Axis) -> Iterator[Iterator[Tensor]]:
    """Each value involves other ranks, so all are taken, even on a rank that writes none or whose disk is full."""
    with failing_together(world):
        try:
            yield values
        except (OSError, ValueError, FloatingPointError):
            deque(values, maxlen=0)
            raise
        deque(values, maxlen=0)
