"""The optimizer and the schedule of a run, and whether an optimizer is right on slices."""

from typing import Any

import torch
import transformers
from torch.optim import Optimizer

from oslo.distributed.shard import Shard
from oslo.training import ds_config
from oslo.training.config import TrainConfig
from oslo.training.optimizers import rounding, sixteen_bits
from oslo.training.optimizers.adalomo import AdaLomo
from oslo.training.optimizers.lomo import Lomo
from oslo.training.optimizers.muon import Muon

_NOT_BY_ELEMENT = ("adafactor", "lamb", "lars", "lbfgs", "shampoo", "soap")
_WAY_OUT = "Use AdaLomo, which is Adafactor on whole tensors, or an optimizer that works element by element."


def make_optimizer(model: Any, config: TrainConfig) -> Optimizer:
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


def _by_element(model: Any, config: TrainConfig) -> Optimizer:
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


def make_scheduler(optimizer: Optimizer, config: TrainConfig, steps: int, is_users: bool) -> Any:
    name = config.lr_scheduler_type or ("constant" if is_users else "linear")
    return transformers.get_scheduler(
        name.replace("constant", "constant_with_warmup"), optimizer, config.warmup_steps, steps
    )


def check_on_slices(optimizer: Optimizer, is_sliced: bool, is_staged: bool) -> None:
    name = type(optimizer).__name__
    if isinstance(optimizer, Muon):
        return
    if is_sliced and name.lower().endswith("muon"):
        raise ValueError(
            f"{name} needs whole matrices, and would see this rank's slices. Use oslo.training.Muon(model)."
        )
    if (is_sliced and name.lower().endswith(_NOT_BY_ELEMENT)) or (is_staged and name == "LBFGS"):
        raise ValueError(f"{name} takes statistics of whole tensors, and would see this rank's slices. {_WAY_OUT}")


def check_state(optimizer: Optimizer, shards: dict[Any, Shard]) -> None:
    """Finds such an optimizer by its state, where its name is unknown."""
    for parameter, state in optimizer.state.items():
        for key, value in state.items() if shards[parameter].ranges_by_dim() else ():
            if isinstance(value, torch.Tensor) and value.numel() > 1 and value.shape != parameter.shape:
                raise ValueError(
                    f"{type(optimizer).__name__} keeps {key}, which is not shaped like its parameter, so it would "
                    f"give another answer on this rank's slices. {_WAY_OUT}"
                )
