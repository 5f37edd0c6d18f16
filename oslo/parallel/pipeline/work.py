"""What a schedule is given to run: one batch, cut into micro-batches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor
from transformers.utils import ModelOutput

from oslo.parallel.pipeline.failure import Failure


class ChunkResult(NamedTuple):
    """What one chunk of blocks gives for one micro-batch."""

    # In the last chunk, the model's output, whose losses are this micro-batch's terms of the batch's. In any other,
    # placeholders of the same shapes, and no losses.
    output: ModelOutput
    # Its value is 0. Backward, it gives this chunk's and this micro-batch's share of the auxiliary loss's gradient.
    router_term: Tensor | None


class AuxiliaryLoss(NamedTuple):
    """The load-balancing loss of a mixture of experts, for the whole batch."""

    value: Tensor
    coefficient: float  # with which it is added to the model's loss


@dataclass(frozen=True)
class Work:
    """The micro-batches of one call, and the function that runs a chunk of blocks on one of them."""

    rows: Sequence[int]  # of each micro-batch
    losses: Sequence[str]  # the names of the outputs that hold a loss
    forward: Callable[[int, int], ChunkResult]  # takes a chunk and a micro-batch
    auxiliary_loss: AuxiliaryLoss | None
    failure: Failure
