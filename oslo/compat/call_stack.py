"""Reads this thread's call stack, for what other libraries do to a model without telling it."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

_PASS_ON_ATTRIBUTES = ("__getattr__", "get_parameter", "weight")  # the last is a property of peft's wrappers
# Once ZeRO 3 has run, these pass on every call of `F.linear` in the process.
_ZERO_3_LINEAR = {("deepspeed.runtime.zero.linear", name) for name in ("zero3_linear_wrap", "forward")}


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def variables_of(function: str) -> Iterator[dict[str, Any]]:
    """The local variables of the running functions of that name, innermost first."""
    return (frame.f_locals for frame in _frames() if frame.f_code.co_name == function)


def callers_of(method: str) -> Iterator[Any]:
    """The objects whose method of that name is running, innermost first."""
    return (variables.get("self") for variables in variables_of(method))


def calling_module(function: str, skipped: tuple[str, ...] = ()) -> str:
    """The name of the module whose code has called the innermost running function of that name.

    Args:
        skipped: how the names begin of modules that only pass a call on.
    """
    frames = _frames()
    next(frame for frame in frames if frame.f_code.co_name == function)
    callers = ((frame.f_globals.get("__name__", ""), frame.f_code.co_name) for frame in frames)
    modules = (module for module, name in callers if (module, name) not in _ZERO_3_LINEAR)
    return next((module for module in modules if not module.startswith(skipped)), "")


def fetching_module() -> str:
    """For a `__getattr__` to call: the name of the module whose code reads the attribute."""
    frame = sys._getframe(2)
    while frame.f_code.co_name in _PASS_ON_ATTRIBUTES and frame.f_back is not None:
        frame = frame.f_back
    return frame.f_globals.get("__name__", "")


class TotalNorm(NamedTuple):
    """The arguments of torch's `get_total_norm`, which its `clip_grad_norm_` calls too."""

    tensors: list[Tensor]
    order: float


def total_norm_being_taken() -> TotalNorm | None:
    variables = next(variables_of("_get_total_norm"), None)
    return None if variables is None else TotalNorm(variables["tensors"], variables["norm_type"])


def ranks_saving_together() -> list[int] | None:
    """The ranks whose tensors `torch.distributed.checkpoint` is joining into one checkpoint now, if it is."""
    variables = next((found for found in variables_of("_save_state_dict") if "no_dist" in found), None)
    if variables is None:
        return None
    if variables["no_dist"]:
        return [dist.get_rank()]
    return dist.get_process_group_ranks(variables["process_group"] or dist.group.WORLD)
