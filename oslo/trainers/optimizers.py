"""Which optimizers give the same weights on a rank's part of a model as on the whole."""

from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from transformers import Trainer, TrainingArguments

from oslo.parallel.data.choice import engine_of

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
_ELEMENTWISE_CLASSES = tuple(
    getattr(torch.optim, name)
    for name in ("Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD")
)


def _holds_slices(model: Any) -> bool:
    return model.mpu.tensor.size > 1 or model.mpu.expert.size > 1 or engine_of(model).partitions_weights


def check_name(name: str, model: Any) -> None:
    """For `TrainingArguments.optim`."""
    if name in PER_TENSOR and _holds_slices(model):
        raise ValueError(
            f'optim="{name}" needs whole tensors, and with tensor ranks or fsdp=True each rank holds slices. Use an '
            'element-wise optimizer such as "adamw_torch_fused", or only pipeline stages and replicas.'
        )
    if name not in ELEMENTWISE | PER_TENSOR:
        raise ValueError(
            f'optim="{name}" does not work with a parallel model. Use one such as "adamw_torch_fused"; '
            "docs/trainers.md lists them. For LOMO, use oslo.training.Trainer."
        )


def check_built(optimizer: Any, args: TrainingArguments, model: Any) -> None:
    """For the optimizer that the trainer ends up with, which may be the user's own."""
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    is_declared = getattr(optimizer, "is_elementwise", False) or getattr(optimizer, "handles_slices", False)
    if not _holds_slices(model) or is_declared or isinstance(optimizer, _ELEMENTWISE_CLASSES):
        return
    named_class, _ = Trainer.get_optimizer_cls_and_kwargs(args, model)
    if type(optimizer) is not named_class:
        raise ValueError(
            f"With tensor ranks or fsdp=True each rank holds slices of the weights, and {type(optimizer).__name__} is "
            "not known to update each element on its own. If it does, set is_elementwise = True on it. Otherwise use "
            "AdamW, oslo.training.Muon, or only pipeline stages and replicas."
        )
