"""Applies the rule of optim/slices.py to the Trainer's optimizer, by its name and once it is built."""

from accelerate.optimizer import AcceleratedOptimizer
from torch import nn
from torch.optim import Optimizer

from oslo.optim.slices import Reach, check_optimizer, held_reach

# Each element's update depends on that element's gradient and state alone, so these are right on slices.
ELEMENTWISE = frozenset(
    {
        *("adamw_torch", "adamw_torch_fused", "adamw_anyprecision", "paged_adamw_32bit"),
        *("lion_32bit", "paged_lion_32bit"),
        *("sgd", "adagrad", "rmsprop", "rmsprop_bnb", "rmsprop_bnb_32bit"),
        *("schedule_free_adamw", "schedule_free_radam", "schedule_free_sgd"),
    }
)
# These keep statistics of a whole tensor, of its rows or of blocks of it, or state with a shape of its own.
PER_TENSOR = frozenset(
    {
        *("adafactor", "stable_adamw", "ademamix", "paged_ademamix_32bit"),
        *("adamw_bnb_8bit", "adamw_8bit", "paged_adamw_8bit", "ademamix_8bit", "paged_ademamix_8bit"),
        *("lion_8bit", "paged_lion_8bit", "rmsprop_bnb_8bit"),
    }
)


def check_name(name: str, model: nn.Module) -> None:
    """For `TrainingArguments.optim`."""
    if name in PER_TENSOR and held_reach(model) == Reach.ELEMENT:
        raise ValueError(
            f'optim="{name}" needs whole tensors, and with tensor ranks or fsdp=True each rank holds slices. Use an '
            'element-wise optimizer such as "adamw_torch_fused", or only pipeline stages and replicas.'
        )
    if name not in ELEMENTWISE | PER_TENSOR:
        raise ValueError(
            f'optim="{name}" does not work with a parallel model. Use one such as "adamw_torch_fused"; '
            "docs/trainers.md lists them. For LOMO, use oslo.training.Trainer."
        )


def check_built(optimizer: Optimizer, model: nn.Module) -> None:
    """For the optimizer that the trainer ends up with, which may be the user's own."""
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    if any(cls.__name__ in ("Lomo", "AdaLomo") for cls in type(optimizer).__mro__):  # oslo's, or lomo-optim's
        raise ValueError("LOMO stores no gradients for this trainer to clip and apply. Use oslo.training.Trainer.")
    check_optimizer(optimizer, model)
