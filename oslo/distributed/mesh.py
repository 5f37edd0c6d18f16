"""Where each rank stands in a layout: a torch `DeviceMesh` with named axes, and `model.mpu` as a facade over it."""

import itertools
import math
import os
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from oslo.distributed import startup
from oslo.distributed.axis import Axis, ProcessGroups
from oslo.distributed.collectives import send_and_receive
from oslo.distributed.shard import Shard

# Ranks are numbered along the last axis first, so the busiest traffic stays within a machine.
AXIS_NAMES = ("pipeline", "data", "context", "tensor")
PIPELINE, DATA, CONTEXT, TENSOR = range(len(AXIS_NAMES))


def _check_process_count(tensor_size: int, pipeline_size: int, context_size: int, expert_size: int) -> None:
    needed = tensor_size * pipeline_size * context_size * expert_size
    running = startup.world_size()
    if running % needed == 0:
        return
    factors = [f"tensor_parallel_size={tensor_size}", f"pipeline_parallel_size={pipeline_size}"]
    if context_size > 1:
        factors.append(f"context_parallel_size={context_size}")
    if expert_size > 1:
        factors.append(f"expert_parallel_size={expert_size}")
    or_deploy = ", or for inference pass deployment=True" if context_size == expert_size == 1 else ""
    raise ValueError(
        f"{' x '.join(factors)} needs a multiple of {needed} processes, but {running} "
        f"{'is' if running == 1 else 'are'} running. "
        f"Start it with `torchrun --nproc-per-node {needed} your_script.py`{or_deploy}."
    )


def rank_grid(ranks: int, tensor_size: int, pipeline_size: int, context_size: int = 1) -> torch.Tensor:
    """Each rank's number, in a tensor of shape (pipeline, data, context, tensor)."""
    return torch.arange(ranks, device="cpu").view(pipeline_size, -1, context_size, tensor_size)


def _getters(
    axis: str,
) -> tuple[Callable[["Mesh"], dist.ProcessGroup], Callable[["Mesh"], int], Callable[["Mesh"], int]]:
    """Megatron's three methods for an axis of `Mesh`: its group, this rank's place in it, and its size."""
    return (
        lambda self: getattr(self, axis).group,
        lambda self: getattr(self, axis).rank,
        lambda self: getattr(self, axis).size,
    )


class Mesh:
    """This rank's place on each axis of the layout. It is `model.mpu`, Megatron's "model-parallel unit".

    For each of data, tensor, pipeline, context and expert it has `get_data_parallel_group()`,
    `get_data_parallel_rank()` and `get_data_parallel_world_size()` under that word.

    Attributes:
        device_mesh: torch's mesh of all the ranks, with the axes pipeline, data, context and tensor.
        pipeline: the stages of one replica.
        data: the replicas, each of which gets other rows of the global batch.
        context: the ranks of a replica that hold the same weights, and divide each row's tokens.
        tensor: the ranks that hold slices of the same layers.
        expert: neighbouring replicas that divide the experts. They are a part of `data`, and no axis of `device_mesh`.
        gradient: the ranks that hold the same weights, and whose gradients are therefore averaged: data x context.
        expert_gradient: those of them that also hold the same experts. The first is the one that saves.
        replica: the ranks that are given the same batch: pipeline x context x tensor.
        model: the ranks that hold one replica's weights between them: pipeline x tensor.
        holders: the ranks that hold the whole model between them, all experts included: pipeline x expert x tensor.
        world: every rank.
        ends: the first and the last stage, which share tied embeddings. None on other stages, and without stages.
    """

    def __init__(
        self,
        grid: torch.Tensor,
        device: torch.device,
        timeout: timedelta,
        backend: str | None = None,
        expert_size: int = 1,
    ) -> None:
        """Call it on every rank, with the result of `rank_grid`."""
        self.device = device
        self.timeout = timeout
        self._groups = ProcessGroups(device, timeout, backend)

        axes = [self._groups.axis(grid, (dim,)) for dim in range(len(AXIS_NAMES))]
        self.pipeline, self.data, self.context, self.tensor = axes
        groups = [axis.group for axis in axes]
        self.device_mesh = DeviceMesh.from_group(groups, _device_type(device), grid, mesh_dim_names=AXIS_NAMES)

        self.gradient = self._groups.axis(grid, (DATA, CONTEXT))
        self.replica = self._groups.axis(grid, (PIPELINE, CONTEXT, TENSOR))
        self.model = self._groups.axis(grid, (PIPELINE, TENSOR))
        self.world = self._groups.axis(grid, (PIPELINE, DATA, CONTEXT, TENSOR))
        self._grid = grid
        if device.type != "meta":
            _connect_neighbours(self.pipeline, device)
        self.ends = axis_of_stages(self, [0, -1]) if self.pipeline.size > 1 else None

        # (pipeline, the ranks with the same experts, expert, tensor)
        self._expert_grid = grid.unflatten(DATA, (-1, expert_size)).transpose(2, 3).flatten(1, 2)
        self.expert_gradient = self._groups.axis(self._expert_grid, (1,))
        self.expert = self._groups.axis(self._expert_grid, (2,))
        self.holders = self._groups.axis(self._expert_grid, (0, 2, 3))

    @staticmethod
    def create(
        tensor_size: int, pipeline_size: int, timeout: timedelta, context_size: int = 1, expert_size: int = 1
    ) -> "Mesh":
        """Call it on every rank. Models with the same layout share one mesh, since a group holds memory on a GPU."""
        _check_process_count(tensor_size, pipeline_size, context_size, expert_size)
        device = startup.start(timeout)
        known = _meshes.setdefault(dist.group.WORLD, {})
        key = (tensor_size, pipeline_size, context_size, expert_size, timeout)
        if key not in known:
            grid = rank_grid(dist.get_world_size(), tensor_size, pipeline_size, context_size)
            known[key] = Mesh(grid, device, timeout, expert_size=expert_size)
        _default_data_axis[dist.group.WORLD] = known[key].data.rank, known[key].data.size
        return known[key]

    def set_timeout(self, timeout: timedelta) -> None:
        """Of its groups, for all the models that share them. Call it on every rank."""
        self.timeout = timeout
        self._groups.set_timeout(timeout)
        known = _meshes.get(dist.group.WORLD, {})
        for key in [key for key, mesh in known.items() if mesh is self]:
            known[(*key[:-1], timeout)] = known.pop(key)

    def is_first_holder(self, shard: Shard) -> bool:
        """Whether this rank is the one of `holders` that answers for the shard's elements."""
        return shard.is_primary and (shard.is_expert or self.expert.rank == 0)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> Any:
        self.world.__reduce__()  # which refuses a mesh that spans ranks
        return Mesh.create, (1, 1, self.timeout)

    def is_pipeline_first_stage(self) -> bool:
        return self.pipeline.rank == 0

    def is_pipeline_last_stage(self) -> bool:
        return self.pipeline.rank == self.pipeline.size - 1

    get_data_parallel_group, get_data_parallel_rank, get_data_parallel_world_size = _getters("data")
    get_tensor_parallel_group, get_tensor_parallel_rank, get_tensor_parallel_world_size = _getters("tensor")
    get_pipeline_parallel_group, get_pipeline_parallel_rank, get_pipeline_parallel_world_size = _getters("pipeline")
    get_context_parallel_group, get_context_parallel_rank, get_context_parallel_world_size = _getters("context")
    get_expert_parallel_group, get_expert_parallel_rank, get_expert_parallel_world_size = _getters("expert")
    get_model_parallel_group, get_model_parallel_rank, get_model_parallel_world_size = _getters("model")
    # The ranks over which DeepSpeed averages gradients, and ZeRO partitions.
    get_sequence_data_parallel_group, get_sequence_data_parallel_rank, get_sequence_data_parallel_world_size = _getters(
        "gradient"
    )

    # DeepSpeed's names for the same things.
    get_tensor_model_parallel_group = get_tensor_parallel_group
    get_tensor_model_parallel_rank = get_tensor_parallel_rank
    get_tensor_model_parallel_world_size = get_tensor_parallel_world_size
    get_pipeline_model_parallel_group = get_pipeline_parallel_group
    get_pipeline_model_parallel_rank = get_pipeline_parallel_rank
    get_pipeline_model_parallel_world_size = get_pipeline_parallel_world_size


def _connect_neighbours(stages: Axis, device: torch.device) -> None:
    """NCCL connects two ranks in one direction at its first transfer, and holds back the whole batch until it has.

    1F1B sends hidden states in one batch with the receive of a gradient that the next stage cannot give without them.
    """
    neighbours = {stages.ranks[(stages.rank + side) % stages.size] for side in (-1, 1)} - {stages.ranks[stages.rank]}
    pairs = itertools.product(sorted(neighbours), (dist.isend, dist.irecv))
    send_and_receive([dist.P2POp(kind, torch.zeros(1, device=device), peer, stages.group) for peer, kind in pairs])


def _device_type(device: torch.device) -> str:
    """A `DeviceMesh` cannot be on the meta device, where `oslo plan` simulates a rank."""
    return "cpu" if device.type == "meta" else device.type


def stage_ranks(mesh: Mesh, stage: int) -> list[int]:
    """All the ranks of a stage, across the replicas."""
    return mesh._grid[stage].flatten().tolist()


def axis_of_stages(mesh: Mesh, stages: list[int]) -> Axis | None:
    """Some stages of this rank's pipeline, or None if it is on another. Call it on every rank."""
    return mesh._groups.axis_if_member(mesh._grid[stages], (PIPELINE,))


def computing_ranks(mesh: Mesh) -> list[int]:
    """The ranks that this one exchanges with inside a block, directly or through another."""
    by_replica = mesh._grid[mesh.pipeline.rank].unflatten(0, (-1, mesh.expert.size))
    return by_replica[mesh.data.rank // mesh.expert.size].flatten().tolist()


def sharding_meshes(mesh: Mesh, shard_size: int) -> tuple[DeviceMesh, DeviceMesh | None]:
    """The ranks of `mesh.gradient` as FSDP2 takes them and, with expert ranks, those of `mesh.expert_gradient`.

    The last axis, "shard", has `shard_size` neighbouring ranks, or for experts as many of those as divide their own
    ranks. If there are more ranks, an axis "replicate" comes first. Call it on every rank.
    """
    dense = _sharding_mesh(mesh, mesh.gradient, mesh._grid.flatten(DATA, CONTEXT), shard_size)
    if mesh.expert.size == 1:
        return dense, None
    expert_shard_size = math.gcd(shard_size, mesh.expert_gradient.size)
    return dense, _sharding_mesh(mesh, mesh.expert_gradient, mesh._expert_grid, expert_shard_size)


def _sharding_mesh(mesh: Mesh, axis: Axis, grid: torch.Tensor, shard_size: int) -> DeviceMesh:
    """`grid` has every rank, and `axis` runs along its dimension 1."""
    device_type = _device_type(mesh.device)
    if shard_size == axis.size:
        return DeviceMesh.from_group(axis.group, device_type, mesh_dim_names=("shard",))
    grid = grid.unflatten(1, (-1, shard_size))
    groups = [mesh._groups.axis(grid, (dim,)).group for dim in (1, 2)]
    own_grid = torch.tensor(axis.ranks, device="cpu").view(-1, shard_size)
    return DeviceMesh.from_group(groups, device_type, own_grid, mesh_dim_names=("replicate", "shard"))


def host_mesh(mesh: Mesh) -> Mesh:
    """The same layout on gloo groups of its own, for a thread that communicates while the model's groups are busy."""
    return Mesh(mesh._grid, torch.device("cpu"), mesh.timeout, "gloo", mesh.expert.size)


# Both are by the default process group, so that they end with it.
_meshes: weakref.WeakKeyDictionary[dist.ProcessGroup | None, dict[tuple[int | timedelta, ...], Mesh]] = (
    weakref.WeakKeyDictionary()
)
_default_data_axis: weakref.WeakKeyDictionary[dist.ProcessGroup | None, tuple[int, int]] = weakref.WeakKeyDictionary()


def data_parallel_place() -> tuple[int, int]:
    """This process's replica and the number of replicas, for a sampler that is not told them.

    They are those of the last model that the process built. Before any model, every rank counts as a replica.
    """
    if not dist.is_initialized():
        return int(os.environ.get("RANK", 0)), startup.world_size()
    return _default_data_axis.get(dist.group.WORLD, (dist.get_rank(), dist.get_world_size()))
