"""Loss scaling for a sharded model, whose ranks each see only their own gradients overflow."""

from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from oslo.compat.torch_private import SharesOverflow
from oslo.compat.wrapped import model_in
from oslo.parallel.balancing import biases_of


class GradScaler(SharesOverflow):
    """`torch.amp.GradScaler`, in which an overflow on any rank makes every rank skip the step.

    Every rank makes the same calls on it.

    Args:
        model: a model from oslo, or its DDP wrapper.
        *options, **named_options: torch's own, but for the device.
    """

    def __init__(self, model: nn.Module, *options: Any, **named_options: Any) -> None:
        found = model_in(model)
        if found is None:
            raise TypeError(f"GradScaler takes a model from oslo as its first argument, not {type(model).__name__}.")
        self._world = found.mpu.world if found.mpu else None
        self._router_biases = biases_of(found)
        super().__init__(found.device.type, *options, **named_options)

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> float | None:
        result = super().step(optimizer, *args, **kwargs)
        if self._router_biases is not None:  # which a step has used up, unless it was skipped
            self._router_biases.forget()
        return result

    def share(self, overflows: Tensor) -> None:
        if self._world is not None and self._world.size > 1:
            dist.all_reduce(overflows, group=self._world.group)
