"""Idle weights: those that are trained, but get no gradient in a step, such as a tower's in a batch without images.

In one process their `.grad` stays None, and an optimizer passes them by. An engine needs a gradient for every weight
from every replica, and gets zeros. Weight decay and momentum would then move the weight, unless those are taken back.
"""

import functools
from collections.abc import Collection, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from oslo.distributed.axis import Axis

_AWAITS_ZEROS = "_oslo_awaits_zeros"  # the attribute that marks a parameter whose engine takes no None for a gradient


def on_any_rank(flags: Sequence[bool], axis: Axis) -> list[bool]:
    """For each flag, whether any of the axis's ranks has set it. The hosts agree on that, without the devices."""
    shared = torch.tensor(flags, dtype=torch.uint8, device="cpu")
    if axis.size > 1:
        dist.all_reduce(shared, dist.ReduceOp.MAX, axis.group)
    return shared.bool().tolist()


def drop_idle_gradients(parameters: Sequence[nn.Parameter], idle: Collection[Tensor], axis: Axis) -> None:
    """Sets `.grad` to None where it is idle on all the axis's ranks. Call it on each, with the same parameters."""
    is_used = torch.tensor([parameter not in idle for parameter in parameters], dtype=torch.uint8, device="cpu")
    request = dist.all_reduce(is_used, dist.ReduceOp.MAX, axis.group, async_op=True) if axis.size > 1 else None
    if not idle:  # this rank has told the others, and has nothing to learn
        return
    if request is not None:
        request.wait()
    for parameter, is_used_anywhere in zip(parameters, is_used.tolist(), strict=True):
        if not is_used_anywhere:
            parameter.grad = None


@functools.cache
def _zero(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros((), dtype=dtype, device=device)


def filler(parameter: Tensor) -> Tensor:
    """Zeros in place of a gradient, which take no memory."""
    return _zero(parameter.dtype, parameter.device).expand(parameter.shape)


def is_real(grad: Tensor | None) -> bool:
    """Whether what autograd brings to a parameter is a gradient, and no filler."""
    if grad is None:
        return False
    return grad.is_sparse or any(grad.stride()) or grad.data_ptr() != _zero(grad.dtype, grad.device).data_ptr()


def await_zeros(parameter: nn.Parameter) -> None:
    vars(parameter)[_AWAITS_ZEROS] = True


def no_gradient(parameter: Tensor) -> Tensor | None:
    """What an autograd function returns for a parameter that it has not used, so that the engine does not wait."""
    return filler(parameter) if _AWAITS_ZEROS in vars(parameter) else None
