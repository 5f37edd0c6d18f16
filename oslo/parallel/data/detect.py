"""Finds the wrappers that users build around a model by hand, on the call stack, and refuses the wrong ones.

DDP, DeepSpeed, `fully_shard` and peft do not tell a model that they exist. oslo's own loops do,
through `Engine.calling`, and never depend on this search.
"""

import sys
from collections.abc import Iterable
from typing import NoReturn

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from oslo.compat.call_stack import callers_of, variables_of
from oslo.compat.mixins import add_mixin
from oslo.compat.peft import refuse_stock_peft
from oslo.compat.torch_private import COMPOSING_FUNCTION, being_composed, composed_groups
from oslo.distributed.mesh import Mesh
from oslo.parallel.data.ddp import DdpEngine, check_ddp
from oslo.parallel.data.deepspeed import (
    DeepSpeedEngine,
    check_deepspeed,
    is_deepspeed,
    is_partitioner,
    partition_over_context_ranks,
)
from oslo.parallel.data.deepspeed_steps import FaithfulSteps, OptimizerCheck
from oslo.parallel.data.engine import Engine
from oslo.parallel.data.fsdp_units import Unit

# The package of oslo's that has the drop-in for each trainer.
_DROP_INS = {
    "transformers.Trainer": "oslo",
    **{f"trl.{name}Trainer": "oslo.trl" for name in ("SFT", "DPO", "KTO", "Reward", "GRPO", "RLOO", "Distillation")},
}
_ON_BLOCKS = "With pipeline stages, fully_shard works only on the blocks, and only under the 1f1b schedule."


def _refuse_stock_trainer(model: nn.Module) -> None:
    """transformers' and TRL's trainers list the model's modules before they compute with it."""
    trainer_class = getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
    if trainer_class is None:
        return
    for caller in (*callers_of("train"), *callers_of("evaluation_loop"), *callers_of("compute_ref_log_probs")):
        if not isinstance(caller, trainer_class) or getattr(caller, "is_parallel_trainer", False):
            continue
        trained = caller.model
        if hasattr(type(trained), "get_base_model"):
            trained = trained.get_base_model()
        if model is trained:
            raise ValueError(
                f"A stock {_public_name(type(caller))} cannot run a sharded model: it would give each rank other rows. "
                f"{_way_out(type(caller))}."
            )


def _public_name(cls: type) -> str:
    return f"{cls.__module__.partition('.')[0]}.{cls.__name__}"


def _way_out(trainer_class: type) -> str:
    name = trainer_class.__name__
    stock = next(base for base in trainer_class.__mro__ if _public_name(base) in _DROP_INS)
    package = _DROP_INS[_public_name(stock)]
    if stock is trainer_class:
        return f"Change the import to `from {package} import {name}`"
    if package == "oslo.trl":
        return f"Derive it from oslo.trl.{stock.__name__}, or use `class My{name}({name}, oslo.trl.{stock.__name__})`"
    if any(_public_name(base).startswith("trl.") for base in trainer_class.__mro__):
        return f"Use `class My{name}(oslo.trl.TrlMixin, {name})`"
    return f"Derive it from oslo.Trainer, or use `class My{name}(oslo.ParallelTrainerMixin, {name})`"


def check_new_wrapper(model: nn.Module, mesh: Mesh, has_fsdp: bool) -> None:
    """Refuses a wrapper that is being built around the model now, if it is set up wrongly."""
    _refuse_stock_trainer(model)
    for variables in variables_of(COMPOSING_FUNCTION):
        composition = being_composed(variables)
        if composition is not None and not isinstance(composition.module, Unit):
            if has_fsdp:
                _refuse_beside_fsdp(composition.name)
            _check_new_composition(composition.name, composition.ranks, mesh)

    for caller in callers_of("__init__"):
        is_torchs = isinstance(caller, nn.Module) and type(caller).__module__.startswith("torch.distributed.")
        if has_fsdp and (is_torchs or isinstance(caller, DistributedDataParallel) or is_deepspeed(caller)):
            _refuse_beside_fsdp(type(caller).__name__)
        if isinstance(caller, DistributedDataParallel):
            check_ddp(caller, model)
        elif is_deepspeed(caller):
            check_deepspeed(caller, mesh)
        elif is_partitioner(caller):
            partition_over_context_ranks(caller, mesh)
        else:
            refuse_stock_peft(caller)
        if is_torchs:
            _check_wrapper(caller, mesh)


def calling_engine(model: nn.Module, mesh: Mesh) -> Engine:
    """The engine whose `forward` is calling the model now. Refuses one that is set up wrongly."""
    for caller in callers_of("forward"):
        if isinstance(caller, DistributedDataParallel) and model in caller.modules():
            return DdpEngine(caller)
        if is_deepspeed(caller) and model in caller.modules():
            return DeepSpeedEngine(caller)
        has_group = isinstance(caller, nn.Module) and "process_group" in vars(caller)
        if has_group and model._is_sharded and model in caller.modules():
            _check_wrapper(caller, mesh)
    return Engine(model)


def adopt_new_deepspeed(check_optimizer: OptimizerCheck) -> None:
    """If a DeepSpeed engine is being built around a parallel model now, it gets oslo's mixin."""
    if "deepspeed" in sys.modules:
        for engine in filter(is_deepspeed, callers_of("__init__")):
            add_mixin(engine, FaithfulSteps, _check_optimizer=check_optimizer)


def _require_replicas(wrapper: str, ranks: Iterable[int], mesh: Mesh) -> None:
    if mesh.context.size > 1 or mesh.expert.size > 1:
        raise ValueError(
            f"{wrapper} does not know which gradients context ranks and expert ranks share. Load the model with "
            "fsdp=True, or use DistributedDataParallel."
        )
    if not set(ranks) <= set(mesh.gradient.ranks):
        raise ValueError(
            f"{wrapper} spans ranks that hold different parts of the model, and would mix their weights or gradients. "
            "Give it the replicas alone: model.mpu.get_data_parallel_group(), or DeviceMesh.from_group of that."
        )


def _check_wrapper(wrapper: object, mesh: Mesh) -> None:
    """For a module that is being built around the model, or is calling it. torch's all keep a `process_group`."""
    group = vars(wrapper).get("process_group") if isinstance(wrapper, nn.Module) else None
    if not isinstance(group, dist.ProcessGroup):
        return
    _require_replicas(type(wrapper).__name__, dist.get_process_group_ranks(group), mesh)
    if mesh.pipeline.size > 1 and group.size() > 1:
        raise ValueError(
            f"oslo cannot tell {type(wrapper).__name__} to wait for the last micro-batch of a pipeline. "
            "With stages, use DistributedDataParallel or DeepSpeed."
        )


def _check_new_composition(name: str, ranks: Iterable[int], mesh: Mesh) -> None:
    """For a `fully_shard` or `replicate` of the whole model, before it has touched the weights."""
    _require_replicas(name, ranks, mesh)
    if mesh.pipeline.size > 1:
        raise ValueError(f"{_ON_BLOCKS} This {name} is of the whole model. Load it with fsdp=True instead.")


def _refuse_beside_fsdp(wrapper: str) -> NoReturn:
    raise ValueError(
        f"A model loaded with fsdp=True averages its own gradients, and cannot take {wrapper} as well. "
        "Train the model itself, or load it without fsdp."
    )


def check_composed(module: nn.Module, mesh: Mesh, may_be_composed: bool) -> None:
    """`fully_shard` and `replicate` change a module in place, so only the module shows them."""
    for ranks in composed_groups(module):
        _require_replicas(f"The fully_shard or replicate on {type(module).__name__}", ranks, mesh)
        if not may_be_composed:
            raise ValueError(f"{_ON_BLOCKS} It is on {type(module).__name__}.")
