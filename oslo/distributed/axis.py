"""One direction of the mesh, and the process groups behind the axes."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from oslo.distributed import startup

DEFAULT_TIMEOUT = timedelta(minutes=10)


@dataclass(frozen=True)
class Axis:
    """The ranks that this one works with in one direction of the mesh."""

    group: dist.ProcessGroup
    ranks: tuple[int, ...]  # their ranks in the world
    rank: int  # this process's place among them

    @classmethod
    def of(cls, group: dist.ProcessGroup) -> Self:
        return cls(group, tuple(dist.get_process_group_ranks(group)), group.rank())

    @property
    def size(self) -> int:
        return len(self.ranks)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> Any:
        # Only a lone rank means the same thing in another process.
        if self.size > 1:
            raise TypeError("A model that spans ranks cannot be pickled. Save it with save_pretrained on every rank.")
        return _lone_axis, ()


def _lone_axis() -> Axis:
    device = startup.start(DEFAULT_TIMEOUT)
    return ProcessGroups(device, DEFAULT_TIMEOUT).axis(torch.arange(dist.get_world_size(), device="cpu"), dims=())


def _with_host_backend(config: str) -> str | None:
    """For the default group's backends, such as "cuda:nccl", those of a new group. None keeps the same ones."""
    return None if "cpu:" in config else f"cpu:gloo,{config}"


class ProcessGroups:
    """Makes process groups. Axes with the same ranks share one, since each holds memory on a GPU.

    Every group also carries tensors that are on the host, over gloo. Checks, objects and checkpoints go that way, so
    they neither wait for a GPU nor take its memory.
    """

    def __init__(self, device: torch.device, timeout: timedelta, backend: str | None = None) -> None:
        self._device = device
        self._timeout = timeout
        self._backend = backend or _with_host_backend(dist.get_backend_config())
        self._made: dict[tuple[int, ...], dist.ProcessGroup] = {}

    def set_timeout(self, timeout: timedelta) -> None:
        """Of this rank's groups, and of those that are made later."""
        self._timeout = timeout
        for ranks, group in self._made.items():
            if dist.get_rank() in ranks:
                group.set_timeout(timeout)

    def axis(self, grid: Tensor, dims: tuple[int, ...]) -> Axis:
        """This rank's axis through a grid of all the ranks' numbers. Call it on every rank.

        Args:
            grid: has one dimension for each axis of a mesh.
            dims: the dimensions along which the ranks of one group differ.
        """
        found = self.axis_if_member(grid, dims)
        assert found is not None
        return found

    def axis_if_member(self, grid: Tensor, dims: tuple[int, ...]) -> Axis | None:
        """As `axis`, for a grid that leaves some ranks out. Those get None."""
        others = [dim for dim in range(grid.ndim) if dim not in dims]
        rows = grid.permute(*others, *dims).flatten(0, len(others) - 1) if others else grid[None]
        own = None
        for ranks in map(tuple, rows.reshape(len(rows), -1).tolist()):
            is_new = ranks not in self._made
            if is_new:
                self._made[ranks] = dist.new_group(list(ranks), timeout=self._timeout, backend=self._backend)
            if dist.get_rank() in ranks:
                own = Axis.of(self._made[ranks])
                own_is_new = is_new
        if own is not None and own_is_new and own.size > 1:
            # NCCL needs every member in a group's first operation, which a send between two stages would not have.
            dist.all_reduce(torch.zeros(1, device=self._device), group=own.group)
        return own
