"""Wrappers that are no engine of oslo's but average gradients over ranks: users' own, and their `fully_shard`."""

from collections.abc import Iterable
from typing import NoReturn

import torch.distributed as dist
from torch import nn

from oslo.compat.torch_private import composed_groups
from oslo.distributed.mesh import Mesh

_ON_BLOCKS = "With pipeline stages, fully_shard works only on the blocks, and only under the 1f1b schedule."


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


def check_wrapper(wrapper: object, mesh: Mesh) -> None:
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


def check_new_composition(name: str, ranks: Iterable[int], mesh: Mesh) -> None:
    """For a `fully_shard` or `replicate` of the whole model, before it has touched the weights."""
    _require_replicas(name, ranks, mesh)
    if mesh.pipeline.size > 1:
        raise ValueError(f"{_ON_BLOCKS} This {name} is of the whole model. Load it with fsdp=True instead.")


def refuse_beside_fsdp(wrapper: str) -> NoReturn:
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
