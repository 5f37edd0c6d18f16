"""A parameter for a stage on which an adapter trains nothing, since optimizers, DDP and DeepSpeed all need one."""

from typing import Any

import torch
from torch import Tensor, nn

from oslo.distributed.shard import Partition, Shard, records
from oslo.parallel.pipeline.stage import Stage


class Idle(nn.Module):
    """A parameter with a zero gradient. As a copy, it is neither saved nor counted in the gradient norm."""

    def __init__(self, stage: Stage) -> None:
        super().__init__()
        # Some elements for each rank, or ZeRO would leave some without a partition.
        size = 2 * stage.mesh.gradient.size
        self.weight = nn.Parameter(torch.zeros(size, device=stage.mesh.device))
        records(self)["weight"] = Shard("idle.weight", (size,), pipeline=Partition(is_copy=True))
        self.hook = stage.blocks[stage.own_chunks[0].start].register_forward_pre_hook(self._join)

    def _join(self, block: nn.Module, args: tuple[Any, ...]) -> tuple[Tensor, ...] | None:
        return (args[0] + 0 * self.weight.sum().to(args[0].dtype), *args[1:]) if torch.is_grad_enabled() else None
