"""Where each rank stands in a layout, and the process groups that follow from it."""

import os
import weakref
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist

from oslo.distributed import startup


@dataclass(frozen=True)
class Axis:
    """The ranks that this one works with in one direction of the mesh."""

    group: dist.ProcessGroup
    ranks: tuple[int, ...]  # their ranks in the world
    rank: int  # this process's place among them

    @property
    def size(self) -> int:
        return len(self.ranks)

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> Any:
        # Only a lone rank means the same thing in another process.
        if self.size > 1:
            raise TypeError("A model that spans ranks cannot be pickled. Save it with save_pretrained on every rank.")
        return _lone_axis, ()


def _lone_axis() -> Axis:
    return Mesh.create(1, 1, timedelta(minutes=10)).tensor


def check_process_count(tensor_size: int, pipeline_size: int) -> None:
    needed, running = tensor_size * pipeline_size, startup.world_size()
    if running % needed:
        raise ValueError(
            f"tensor_parallel_size={tensor_size} x pipeline_parallel_size={pipeline_size} needs a multiple of "
            f"{needed} processes, but {running} {'is' if running == 1 else 'are'} running. "
            f"Start it with `torchrun --nproc-per-node {needed} your_script.py`, or for inference pass deployment=True."
        )


def rank_grid(ranks: int, tensor_size: int, pipeline_size: int) -> torch.Tensor:
    """Each rank's number, by (stage, replica, slice)."""
    return torch.arange(ranks, device="cpu").view(pipeline_size, -1, tensor_size)


def _axis(rows: torch.Tensor, timeout: timedelta, device: torch.device) -> Axis | None:
    """Makes a group of each row of ranks, (groups, size), and returns this rank's."""
    found = None
    for ranks in rows.tolist():
        group = dist.new_group(ranks, timeout=timeout)
        if dist.get_rank() in ranks:
            found = Axis(group, tuple(ranks), ranks.index(dist.get_rank()))
    if found and found.size > 1:
        # NCCL needs every member in a group's first operation, which a send between two stages would not have.
        dist.all_reduce(torch.zeros(1, device=device), group=found.group)
    return found


@dataclass(frozen=True)
class Mesh:
    """`model.mpu`. Ranks are numbered tensor first, so the busiest traffic stays within a machine, and stage last."""

    device: torch.device
    timeout: timedelta
    tensor: Axis
    pipeline: Axis
    data: Axis
    model: Axis  # one replica: tensor x pipeline
    world: Axis
    ends: Axis | None  # the first and the last stage, which share tied embeddings

    @staticmethod
    def create(tensor_size: int, pipeline_size: int, timeout: timedelta) -> "Mesh":
        """Call on every rank. Models with the same layout share one mesh, since a group holds memory on a GPU."""
        check_process_count(tensor_size, pipeline_size)
        device = startup.start(timeout)
        known = _meshes.setdefault(dist.group.WORLD, {})
        key = (tensor_size, pipeline_size, timeout)
        if key not in known:
            grid = rank_grid(dist.get_world_size(), tensor_size, pipeline_size)
            rows = {
                "tensor": grid.flatten(0, 1),
                "pipeline": grid.flatten(1).t(),
                "data": grid.transpose(1, 2).flatten(0, 1),
                "model": grid.transpose(0, 1).flatten(1),
                "world": grid.view(1, -1),
                "ends": grid[[0, -1]].flatten(1).t() if pipeline_size > 1 else grid[:0],
            }
            axes: dict[str, Any] = {name: _axis(ranks, timeout, device) for name, ranks in rows.items()}
            known[key] = Mesh(device, timeout, **axes)
        _latest[dist.group.WORLD] = known[key].data.rank, known[key].data.size
        return known[key]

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


_meshes: weakref.WeakKeyDictionary[Any, dict[tuple[int, int, timedelta], Mesh]] = weakref.WeakKeyDictionary()
_latest: weakref.WeakKeyDictionary[Any, tuple[int, int]] = weakref.WeakKeyDictionary()


def data_parallel_place() -> tuple[int, int]:
    """This process's replica and the number of them: in the last model that it built, or else in the world."""
    if not dist.is_initialized():
        return int(os.environ.get("RANK", 0)), startup.world_size()
    return _latest.get(dist.group.WORLD, (dist.get_rank(), dist.get_world_size()))
