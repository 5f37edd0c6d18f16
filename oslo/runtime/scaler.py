"""Loss scaling for a sharded model, whose ranks each see only their own gradients overflow."""

import functools
import warnings
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from oslo.compat.torch_private import SharesOverflow
from oslo.compat.wrapped import model_in
from oslo.parallel.data import detect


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


_watched: weakref.WeakSet[Any] = weakref.WeakSet()


def watch_for_torch_scaler(model: nn.Module) -> None:
    """Notes each step that torch's own scaler allows, so that the next call can tell if only some ranks took it."""
    _watched.add(model)
    _install_hook()


@functools.cache
def _install_hook() -> None:
    register_optimizer_step_pre_hook(_note_step)


def _note_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_compiling() or not _watched:
        return
    scaler = detect.stepping_scaler()
    if scaler is None or isinstance(scaler, GradScaler) or not scaler.is_enabled():
        return
    updated = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    for model in _watched:
        if not updated.isdisjoint(model.parameters()):
            warnings.warn(
                "torch's GradScaler skips a step only on the ranks that overflow, and oslo stops the run when that "
                "happens. Use oslo.GradScaler(model).",
                stacklevel=1,
            )
            # A fused optimizer is called in any case, and skips the step itself.
            model._placement.took_scaled_step |= not getattr(optimizer, "found_inf", False)
