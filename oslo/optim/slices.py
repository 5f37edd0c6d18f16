"""The one rule for which optimizers give the same weights on a rank's part of a model as on the whole.

An optimizer is known by the class that wrote its `step`, so a subclass with a `step` of its own is unknown.
"""

import inspect
from enum import IntEnum
from typing import Any

from torch import nn
from torch.optim import Optimizer

from oslo.parallel.data.engine import mesh_of


class Reach(IntEnum):
    """How much of the model the update of one element depends on."""

    ELEMENT = 0  # its own gradient and state, so it is right on slices
    TENSOR = 1  # statistics of its tensor, so it is right on stages
    MODEL = 2  # anything, as far as is known


_KNOWN = {
    Reach.ELEMENT: {
        "torch": (
            *("Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD"),
            "SparseAdam",
            "ZeroRedundancyOptimizer",  # whose inner optimizer is judged when it steps
        ),
        "apex": ("FusedAdam", "FusedSGD"),
        "deepspeed": ("FusedAdam", "FusedLion", "DeepSpeedCPUAdam", "DeepSpeedCPULion", "DeepSpeedCPUAdagrad"),
        "lion_pytorch": ("Lion",),
        "schedulefree": ("AdamWScheduleFree", "RAdamScheduleFree", "SGDScheduleFree"),
        "torchdistx": ("AnyPrecisionAdamW",),
    },
    Reach.TENSOR: {
        "torch": ("Adafactor", "Muon"),
        "bitsandbytes": ("Optimizer8bit",),
        "deepspeed": ("MuonWithAuxAdam",),
        "optimi": ("StableAdamW",),
        "transformers": ("Adafactor",),
    },
}
_ELEMENTWISE_IN_32_BITS = ("adam", "adagrad", "lion", "momentum", "rmsprop")  # bitsandbytes' names for its updates


def reach_of(optimizer: Any) -> Reach:
    """An optimizer that is not listed here may say what it is: `is_elementwise` or `is_per_tensor`."""
    step = inspect.unwrap(type(optimizer).step)
    package = step.__module__.partition(".")[0]
    author = step.__qualname__.partition(".")[0]
    gathers_what_it_needs = package == "oslo" or getattr(optimizer, "handles_slices", False)
    if gathers_what_it_needs or getattr(optimizer, "is_elementwise", False):
        return Reach.ELEMENT
    if getattr(optimizer, "is_per_tensor", False):
        return Reach.TENSOR
    if package == "bitsandbytes" and optimizer.optimizer_name in _ELEMENTWISE_IN_32_BITS:
        has_blocks_or_norms = optimizer.args.optim_bits != 32 or optimizer.args.max_unorm
        return Reach.TENSOR if has_blocks_or_norms else Reach.ELEMENT
    return next((reach for reach, known in _KNOWN.items() if author in known.get(package, ())), Reach.MODEL)


def held_reach(model: nn.Module, is_flattened: bool = False) -> Reach:
    """How much a rank holds whole: single elements if it has slices, tensors if it is a stage, or the model.

    Args:
        model: a parallel model, or its adapter.
        is_flattened: whether ZeRO gives the optimizer runs of elements in place of the parameters.
    """
    mesh = mesh_of(model)
    if mesh.tensor.size > 1 or mesh.expert.size > 1 or model._has_fsdp or is_flattened:
        return Reach.ELEMENT
    return Reach.TENSOR if mesh.pipeline.size > 1 else Reach.MODEL


def check_optimizer(optimizer: Optimizer, model: nn.Module, is_flattened: bool = False) -> None:
    """Raises unless the optimizer is known to be right on what the model's ranks hold. It is the same on all."""
    held = held_reach(model, is_flattened)
    if reach_of(optimizer) <= held:
        return
    name = type(optimizer).__name__
    if held == Reach.ELEMENT:
        raise ValueError(
            "With tensor ranks, expert ranks, fsdp=True or ZeRO, each rank holds slices of the weights, and "
            f"{name} is not known to update each element on its own. If it does, set is_elementwise = True on it. "
            "Otherwise use AdamW, oslo.training.Muon, or oslo.training.AdaLomo, which is Adafactor on whole tensors."
        )
    raise ValueError(
        f"With pipeline stages, each rank holds some of the weights, and {name} is not known to update each tensor "
        "on its own. If it does, set is_per_tensor = True on it. Otherwise use AdamW, Adafactor or Muon."
    )
