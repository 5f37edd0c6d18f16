"""Which tokens a rank has the logits of."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from torch import Tensor

from oslo.distributed.axis import Axis
from oslo.distributed.collectives import all_gather, join_parts


class VocabularySplit(NamedTuple):
    """Each rank's tokens, in order. Without an axis, this rank has all."""

    ranges: Sequence[range]
    axis: Axis | None = None

    @classmethod
    def whole(cls, size: int) -> Self:
        return cls([range(size)])

    @property
    def size(self) -> int:
        return self.ranges[-1].stop

    @property
    def rank(self) -> int:
        return 0 if self.axis is None else self.axis.rank

    @property
    def own(self) -> range:
        return self.ranges[self.rank]

    def gather(self, x: Tensor) -> Tensor:
        """(...) on each rank -> (ranks, ...)."""
        return x[None] if self.axis is None else all_gather(x, self.axis)

    def join(self, logits: Tensor) -> Tensor:
        """(..., this rank's tokens) -> (..., all tokens)."""
        return logits if self.axis is None else join_parts(logits, [len(tokens) for tokens in self.ranges], self.axis)
