"""Loss scaling for a sharded model, whose ranks each see only their own gradients overflow."""

from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from oslo.compat.torch_private import SharesOverflow
from oslo.compat.wrapped import model_in


class GradScaler(SharesOverflow):
    """`torch.amp.GradScaler`, in which an overflow on any rank makes every rank skip the step.

    Takes the model or its DDP wrapper, and then torch's own options. Every rank makes the same calls on it.
    """

    def __init__(self, model: nn.Module, *options: Any, **named_options: Any) -> None:
        found = model_in(model)
        if found is None:
            raise TypeError(f"GradScaler takes a model from oslo as its first argument, not {type(model).__name__}.")
        self._world = found.mpu.world if found.mpu else None
        super().__init__(found.device.type, *options, **named_options)

    def share(self, overflows: Tensor) -> None:
        if self._world is not None and self._world.size > 1:
            dist.all_reduce(overflows, group=self._world.group)
