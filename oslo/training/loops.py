"""For loops written by hand. All of these work without a process group, and none changes its input."""

import os
from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from oslo.data.loader import InfiniteDataLoader
from oslo.distributed.axis import Axis
from oslo.distributed.collectives import all_gather, all_gather_objects
from oslo.distributed.mesh import Mesh


def is_rank_0() -> bool:
    """Whether this is the first process of the job, or the only one."""
    return (dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))) == 0


def _axis(mpu: Mesh | None) -> Axis | None:
    if mpu is not None or not dist.is_initialized():
        return mpu.data if mpu else None
    return Axis.of(cast(dist.ProcessGroup, dist.group.WORLD))


def _to_send(tensor: Tensor, axis: Axis) -> Tensor:
    """A copy, where the backend can read it."""
    device = "cuda" if dist.get_backend(axis.group) == "nccl" else tensor.device
    return tensor.detach().to(device, copy=True, memory_format=torch.contiguous_format)


def all_reduce_sum(tensor: Tensor, mpu: Mesh | None = None) -> Tensor:
    """Adds up a tensor over the ranks.

    Args:
        tensor: this rank's term.
        mpu: `model.mpu`, to work over the replicas. By default, over all ranks.

    Returns:
        The sum, which has no gradient.
    """
    if (axis := _axis(mpu)) is None:
        return tensor.detach().clone()
    total = _to_send(tensor, axis)
    dist.all_reduce(total, group=axis.group)
    return total.to(tensor.device)


def all_reduce_mean(tensor: Tensor, mpu: Mesh | None = None) -> Tensor:
    """Averages a tensor over the ranks.

    Args:
        tensor: this rank's term.
        mpu: `model.mpu`, to work over the replicas. By default, over all ranks.

    Returns:
        The mean, which has no gradient.
    """
    axis = _axis(mpu)
    return all_reduce_sum(tensor, mpu) / (axis.size if axis else 1)


def all_gather_tensors(tensors: Sequence[Tensor], mpu: Mesh | None = None) -> list[Tensor]:
    """Collects the rows of each tensor from the ranks.

    Args:
        tensors: this rank's. They may differ from the other ranks' in their number of rows.
        mpu: `model.mpu`, to work over the replicas. By default, over all ranks.

    Returns:
        For each tensor, all the ranks' rows in the ranks' order.
    """
    tensors = [torch.atleast_1d(tensor.detach()) for tensor in tensors]
    if (axis := _axis(mpu)) is None:
        return [tensor.clone() for tensor in tensors]
    outlines = all_gather_objects([(len(tensor), tensor.shape[1:], tensor.dtype) for tensor in tensors], axis)
    if len({tuple(entry[1:] for entry in outline) for outline in outlines}) > 1:
        raise ValueError(f"The ranks' tensors may differ in their first dimension alone, but are {outlines}.")
    joined = []
    for index, tensor in enumerate(tensors):
        rows = [outline[index][0] for outline in outlines]
        padded = torch.cat([tensor, tensor.new_zeros(max(rows) - len(tensor), *tensor.shape[1:])])
        parts = all_gather(_to_send(padded, axis), axis)
        joined.append(torch.cat([part[:count] for part, count in zip(parts, rows, strict=True)]).to(tensor.device))
    return joined


class CycledDataLoader(InfiniteDataLoader):
    """An `InfiniteDataLoader` whose next batch is also `loader.next()`."""

    def next(self) -> Any:
        return next(self)


class AnnealingScheduler:
    """A schedule for a temperature: constant through the warm-up, then a straight line, then constant again.

    Args:
        start, end: the first and the last temperature.
        warmup_steps: the step at which it leaves `start`.
        annealing_step: the step at which it reaches `end`.
    """

    def __init__(self, start: float, end: float, warmup_steps: int = 100, annealing_step: int = 2000) -> None:
        if not 0 <= warmup_steps < annealing_step:
            raise ValueError(
                f"It must be that 0 <= warmup_steps < annealing_step, not {warmup_steps}, {annealing_step}."
            )
        self.start = start
        self.end = end
        self.warmup_steps = warmup_steps
        self.annealing_step = annealing_step
        self.step = 0

    def get_temperature(self) -> float:
        progress = min(max(self.step - self.warmup_steps, 0) / (self.annealing_step - self.warmup_steps), 1)
        return self.start * (1 - progress) + self.end * progress

    def step_forward(self) -> None:
        self.step += 1
