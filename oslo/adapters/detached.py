"""Takes stock peft's adapter off a model while that is parallelized, and puts it back as a parallel one."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from torch import nn

from oslo.adapters.attach import attach, checked_outline
from oslo.adapters.outline import PLAIN_STARTS, start_of
from oslo.distributed.collectives import broadcast_from_first


@contextmanager
def adapter_detached(adapted: Any) -> Iterator[nn.Module]:
    """Yields the bare base, for the body to parallelize in place. Call it on every rank.

    Afterwards `adapted`, the same object, has rank 0's values and trains the same parameters as before.
    """
    if not isinstance(adapted, peft.PeftModel) or len(adapted.peft_config) > 1:
        raise ValueError(f"A parallel model takes one adapter, and this has {', '.join(adapted.peft_config)}.")
    if any(isinstance(module, BaseTunerLayer) and module.merged for module in adapted.modules()):
        raise ValueError("This adapter is merged into the weights. Call unmerge_adapter or merge_and_unload first.")
    ((name, config),) = adapted.peft_config.items()
    parameters = dict(adapted.named_parameters(remove_duplicate=False))
    buffers = dict(adapted.named_buffers())
    is_trained = {key: parameter.requires_grad for key, parameter in parameters.items()}
    base: Any = adapted.get_base_model()  # which the body makes parallel
    _unwrap(base)
    vars(base).pop("peft_config", None)

    yield base

    restart = copy.deepcopy(config)
    if start_of(config) not in PLAIN_STARTS:  # such as PiSSA, which would change the base a second time
        vars(restart)["init_lora_weights"] = True
    outline = checked_outline(base, restart, name)
    mesh = base.mpu
    values = {key: broadcast_from_first(parameters[key], mesh.world, mesh.device).cpu() for key in outline.stored}
    parallel = attach(base, restart, outline, values)
    if start_of(config) not in PLAIN_STARTS:
        vars(parallel.peft_config[name])["init_lora_weights"] = start_of(config)
    for key, (parameter, _) in parallel.by_whole_name().items():
        parameter.requires_grad_(is_trained.get(key, parameter.requires_grad))
    for key in outline.added_buffers:
        value = broadcast_from_first(buffers[key], mesh.world, mesh.device)
        with torch.no_grad():
            dict(parallel.named_buffers()).get(key, value).copy_(value)
    adapted.__class__ = type(parallel)
    adapted.__dict__ = vars(parallel)


def _unwrap(module: nn.Module) -> None:
    """peft's `unload` would leave each copy in `modules_to_save` in its original's place."""
    for name, child in module.named_children():
        while isinstance(child, BaseTunerLayer | AuxiliaryTrainingWrapper):
            child = child.get_base_layer() if isinstance(child, BaseTunerLayer) else child.original_module
            setattr(module, name, child)
        _unwrap(child)
