"""Where each rank stands in a layout: a torch `DeviceMesh` with named axes, and `model.mpu` as a facade over it."""

import os
import weakref
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from oslo.distributed import startup
from oslo.distributed.axis import Axis, Groups

# Ranks are numbered along the last axis first, so the busiest traffic stays within a machine.
AXIS_NAMES = ("pipeline", "data", "context", "tensor")
PIPELINE, DATA, CONTEXT, TENSOR = range(len(AXIS_NAMES))


def check_process_count(tensor_size: int, pipeline_size: int) -> None:
    needed, running = tensor_size * pipeline_size, startup.world_size()
    if running % needed:
        raise ValueError(
            f"tensor_parallel_size={tensor_size} x pipeline_parallel_size={pipeline_size} needs a multiple of "
            f"{needed} processes, but {running} {'is' if running == 1 else 'are'} running. "
            f"Start it with `torchrun --nproc-per-node {needed} your_script.py`, or for inference pass deployment=True."
        )


def rank_grid(ranks: int, tensor_size: int, pipeline_size: int) -> torch.Tensor:
    """Each rank's number, in a tensor of shape (pipeline, data, context, tensor). No pass uses context ranks yet."""
    return torch.arange(ranks, device="cpu").view(pipeline_size, -1, 1, tensor_size)


class Mesh:
    """`model.mpu`: this rank's place on each axis of the layout.

    Attributes:
        device_mesh: torch's mesh of all the ranks, with the axes in `AXIS_NAMES`.
        pipeline: the stages of one replica.
        data: the replicas, each of which gets other rows of the global batch.
        tensor: the ranks that hold slices of the same layers.
        gradient: the ranks that hold the same weights, and whose gradients are therefore averaged.
        model: all the ranks of one replica.
        world: every rank.
        ends: the first and the last stage, which share tied embeddings. None on other stages, and without stages.
    """

    def __init__(
        self, grid: torch.Tensor, device: torch.device, timeout: timedelta, backend: str | None = None
    ) -> None:
        """Call it on every rank, with the result of `rank_grid`."""
        self.device = device
        self.timeout = timeout
        self._groups = Groups(device, timeout, backend)

        groups = [self._groups.axis(grid, (dim,)).group for dim in range(len(AXIS_NAMES))]
        self.device_mesh = DeviceMesh.from_group(groups, _device_type(device), grid, mesh_dim_names=AXIS_NAMES)
        self.pipeline = Axis.of(self.device_mesh.get_group("pipeline"))
        self.data = Axis.of(self.device_mesh.get_group("data"))
        self.tensor = Axis.of(self.device_mesh.get_group("tensor"))

        self.gradient = self._groups.axis(grid, (DATA, CONTEXT))
        self.model = self._groups.axis(grid, (PIPELINE, CONTEXT, TENSOR))
        self.world = self._groups.axis(grid, (PIPELINE, DATA, CONTEXT, TENSOR))
        self.ends = self._groups.axis_if_member(grid[[0, -1]], (PIPELINE,)) if self.pipeline.size > 1 else None
        self._grid = grid

    @staticmethod
    def create(tensor_size: int, pipeline_size: int, timeout: timedelta) -> "Mesh":
        """Call it on every rank. Models with the same layout share one mesh, since a group holds memory on a GPU."""
        check_process_count(tensor_size, pipeline_size)
        device = startup.start(timeout)
        known = _meshes.setdefault(dist.group.WORLD, {})
        key = (tensor_size, pipeline_size, timeout)
        if key not in known:
            known[key] = Mesh(rank_grid(dist.get_world_size(), tensor_size, pipeline_size), device, timeout)
        _default_data_axis[dist.group.WORLD] = known[key].data.rank, known[key].data.size
        return known[key]

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> Any:
        self.world.__reduce__()  # which refuses a mesh that spans ranks
        return Mesh.create, (1, 1, self.timeout)

    def get_data_parallel_group(self) -> dist.ProcessGroup:
        return self.data.group

    def get_data_parallel_rank(self) -> int:
        return self.data.rank

    def get_data_parallel_world_size(self) -> int:
        return self.data.size

    def get_tensor_parallel_group(self) -> dist.ProcessGroup:
        return self.tensor.group

    def get_tensor_parallel_rank(self) -> int:
        return self.tensor.rank

    def get_tensor_parallel_world_size(self) -> int:
        return self.tensor.size

    def get_pipeline_parallel_group(self) -> dist.ProcessGroup:
        return self.pipeline.group

    def get_pipeline_parallel_rank(self) -> int:
        return self.pipeline.rank

    def get_pipeline_parallel_world_size(self) -> int:
        return self.pipeline.size

    def get_model_parallel_group(self) -> dist.ProcessGroup:
        return self.model.group

    def get_model_parallel_rank(self) -> int:
        return self.model.rank

    def get_model_parallel_world_size(self) -> int:
        return self.model.size

    def is_pipeline_first_stage(self) -> bool:
        return self.pipeline.rank == 0

    def is_pipeline_last_stage(self) -> bool:
        return self.pipeline.rank == self.pipeline.size - 1

    # DeepSpeed's names for the same things.
    get_tensor_model_parallel_group = get_tensor_parallel_group
    get_tensor_model_parallel_rank = get_tensor_parallel_rank
    get_tensor_model_parallel_world_size = get_tensor_parallel_world_size
    get_pipeline_model_parallel_group = get_pipeline_parallel_group
    get_pipeline_model_parallel_rank = get_pipeline_parallel_rank
    get_pipeline_model_parallel_world_size = get_pipeline_parallel_world_size


def _device_type(device: torch.device) -> str:
    """A `DeviceMesh` cannot be on the meta device, where `oslo plan` simulates a rank."""
    return "cpu" if device.type == "meta" else device.type


def stage_ranks(mesh: Mesh) -> list[int]:
    """All the ranks of this rank's stage, across the replicas."""
    return mesh._grid[mesh.pipeline.rank].flatten().tolist()


def sharding_mesh(mesh: Mesh, shard_size: int) -> DeviceMesh:
    """The ranks of `mesh.gradient`, as FSDP2 takes them. Call it on every rank.

    Its last axis, "shard", has `shard_size` neighbouring replicas. If there are more, an axis "replicate" comes first.
    """
    device_type = _device_type(mesh.device)
    if shard_size == mesh.gradient.size:
        return DeviceMesh.from_group(mesh.gradient.group, device_type, mesh_dim_names=("shard",))
    grid = mesh._grid.view(mesh.pipeline.size, -1, shard_size, mesh.tensor.size)
    groups = [mesh._groups.axis(grid, (dim,)).group for dim in (1, 2)]
    own_grid = grid[mesh.pipeline.rank, :, :, mesh.tensor.rank]
    return DeviceMesh.from_group(groups, device_type, own_grid, mesh_dim_names=("replicate", "shard"))


def host_mesh(mesh: Mesh) -> Mesh:
    """The same layout on gloo groups of its own, for a thread that communicates while the model's groups are busy."""
    return Mesh(mesh._grid, torch.device("cpu"), mesh.timeout, backend="gloo")


# Both are by the default process group, so that they end with it.
_meshes: weakref.WeakKeyDictionary[Any, dict[tuple[int, int, timedelta], Mesh]] = weakref.WeakKeyDictionary()
_default_data_axis: weakref.WeakKeyDictionary[Any, tuple[int, int]] = weakref.WeakKeyDictionary()


def data_parallel_place() -> tuple[int, int]:
    """This process's replica and the number of replicas, for a sampler that is not told them.

    They are those of the last model that the process built. Before any model, every rank counts as a replica.
    """
    if not dist.is_initialized():
        return int(os.environ.get("RANK", 0)), startup.world_size()
    return _default_data_axis.get(dist.group.WORLD, (dist.get_rank(), dist.get_world_size()))
