"""Picks the engine for a model, or recognises the one that a user has put around it."""

from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from oslo.compat.wrapped import model_in
from oslo.distributed.shard import expert_parameters
from oslo.parallel.data.ddp import DdpEngine
from oslo.parallel.data.deepspeed import DeepSpeedEngine, Zero3Engine, is_deepspeed, is_partitioned
from oslo.parallel.data.engine import Engine
from oslo.parallel.data.fsdp import FsdpEngine


def engine_of(wrapped: nn.Module) -> Engine:
    """The engine that a model has already. Takes the model, its adapter, or a DDP or DeepSpeed wrapper around it."""
    if isinstance(wrapped, DistributedDataParallel):
        return DdpEngine(wrapped)
    if is_deepspeed(wrapped):
        return DeepSpeedEngine(wrapped)
    placement = getattr(model_in(wrapped), "_placement", None)
    if placement is not None and placement.units is not None:
        return FsdpEngine(wrapped)
    return Zero3Engine(wrapped) if any(map(is_partitioned, wrapped.parameters())) else Engine(wrapped)


def replicate(model: nn.Module, **ddp_options: Any) -> Engine:
    """An engine that averages the replicas' gradients: the model's own FSDP2, or else DDP. Call it on every rank."""
    engine = engine_of(model)
    if engine.reduces_gradients or engine.mesh.gradient.size == 1:
        return engine
    trained = {parameter for parameter in model.parameters() if parameter.requires_grad}
    if engine.mesh.expert.size > 1 and trained <= expert_parameters(model):  # which the model averages itself
        return engine
    return DdpEngine.wrap(model, **ddp_options)
