"""The optimizer and the schedule of a run."""

from collections.abc import Callable
from typing import cast

import torch
import transformers
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from oslo.optim import rounding, sixteen_bits
from oslo.optim.adalomo import AdaLomo
from oslo.optim.lomo import Lomo
from oslo.optim.muon import Muon
from oslo.training import ds_config
from oslo.training.config import TrainConfig

GivenScheduler = LRScheduler | Callable[[Optimizer], LRScheduler] | None


def make_optimizer(model: nn.Module, config: TrainConfig) -> Optimizer:
    if config.optimizer == "muon":
        return Muon(model, config.learning_rate, config.weight_decay)
    if config.optimizer.endswith("lomo"):
        cls = Lomo if config.optimizer == "lomo" else AdaLomo
        optimizer: Optimizer = cls(model, config.learning_rate)
    else:
        optimizer = _by_element(model, config)
    (group,) = optimizer.param_groups
    matrices, others = ([p for p in group["params"] if (p.ndim > 1) == wanted] for wanted in (True, False))
    if config.weight_decay and matrices:
        group.update(params=matrices, weight_decay=config.weight_decay)
        if others:
            optimizer.add_param_group({"params": others})
    return optimizer


def _by_element(model: nn.Module, config: TrainConfig) -> Optimizer:
    """AdamW or SGD."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not trained:
        raise ValueError("This rank has no parameter that requires a gradient. Leave each stage one to train.")
    is_adam = config.optimizer == "adamw"
    has_fp32_copy = bool(ds_config.engine_settings(config.ds_config))
    # Frozen weights count too, so that all stages choose alike.
    if any(map(rounding.is_narrow, model.parameters())) and not has_fp32_copy:
        return (sixteen_bits.AdamW if is_adam else sixteen_bits.SGD)(model, trained, config.learning_rate)
    if is_adam:
        return torch.optim.AdamW(trained, config.learning_rate, weight_decay=0.0, fused=True)
    return torch.optim.SGD(trained, config.learning_rate)


def make_scheduler(
    optimizer: Optimizer, config: TrainConfig, given: GivenScheduler, is_users_optimizer: bool, steps: int
) -> LRScheduler | None:
    """None if ds_config has a scheduler, which DeepSpeed runs."""
    if "scheduler" in ds_config.engine_settings(config.ds_config):
        if given is not None:
            raise ValueError("The Trainer was given an lr_scheduler, and ds_config has one too. Leave one out.")
        return None
    if given is None:
        name = config.lr_scheduler_type or ("constant" if is_users_optimizer else "linear")
        kind = name.replace("constant", "constant_with_warmup")
        return transformers.get_scheduler(kind, optimizer, config.warmup_steps, max(steps, 1))
    is_maker = isinstance(given, type) or not hasattr(given, "step")
    scheduler = given(optimizer) if callable(given) and is_maker else cast(LRScheduler, given)
    if getattr(scheduler, "optimizer", optimizer) is not optimizer:
        raise ValueError("lr_scheduler is of another optimizer. Give the Trainer that optimizer as well.")
    return scheduler
