"""What a schedule is given to run, and the results of it that only the last stage computes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from transformers.utils import ModelOutput

from oslo.nested import edited
from oslo.parallel.pipeline.failure import Failure
from oslo.parallel.pipeline.stage import Stage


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


def results(output: ModelOutput, losses: Sequence[str], stage: Stage) -> dict[str, Tensor]:
    """The tensors of an output that only the last stage computes, in the dtypes in which they travel.

    On other stages these are buffers to receive them into.
    """
    if not stage.is_last:
        return result_buffers(output, losses, stage)
    others = {name: value.to(stage.dtype) for name, value in _other_tensors(losses, output).items()}
    return {name: output[name].float() for name in losses} | others


def result_buffers(output: Mapping[str, object], losses: Sequence[str], stage: Stage) -> dict[str, Tensor]:
    scalars = {name: torch.empty((), dtype=torch.float32, device=stage.mesh.device) for name in losses}
    return scalars | {name: stage.empty(value) for name, value in _other_tensors(losses, output).items()}


def _other_tensors(losses: Sequence[str], output: Mapping[str, object]) -> dict[str, Tensor]:
    return {name: value for name, value in output.items() if isinstance(value, Tensor) and name not in losses}


def with_results(output: ModelOutput, values: dict[str, Tensor]) -> ModelOutput:
    """A copy of the output with the last stage's values, back in the dtypes that the model gave them."""
    restored = {name: value.to(output[name].dtype) if name in output else value for name, value in values.items()}
    return edited(output, **restored)


def shared_results(output: ModelOutput, losses: Sequence[str], stage: Stage) -> ModelOutput:
    """Broadcasts the last stage's results. The output's cache stays this stage's own."""
    values = {name: value.detach().contiguous() for name, value in results(output, losses, stage).items()}
    for value in values.values():
        dist.broadcast(value, stage.last_rank, group=stage.mesh.pipeline.group)
    return with_results(output, values)
