"""Writes a plain Hugging Face folder from all the ranks' shards. Rank 0 gathers and writes one tensor at a time."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from oslo.checkpoint.folder import Save
from oslo.checkpoint.origin import Held, Read
from oslo.checkpoint.pace import Pace, drained
from oslo.checkpoint.saved_form import SavedForm
from oslo.checkpoint.split import holders_by_name
from oslo.checkpoint.tensor_file import outline_of, write_merged
from oslo.distributed.collectives import all_gather_objects, failing_together, wait_for_transfer
from oslo.distributed.mesh import Mesh


class MergedWriter:
    """Every rank reads its primary shards, and those of the first `mesh.holders` send them."""

    def __init__(self, held: Held, mesh: Mesh, read: Read) -> None:
        self._held = held
        self._mesh = mesh
        self._read = read
        self._buffers: dict[str, Tensor] = {}
        own = {name: (shard, tensor.dtype) for name, (tensor, shard) in held.items() if mesh.is_first_holder(shard)}
        self._sent = set(own) if mesh.expert_gradient.rank == 0 else set()
        self._holders = holders_by_name(dict(enumerate(all_gather_objects(list(own.values()), mesh.holders))))
        self._outline = outline_of({name: (one.shape, one.dtype) for name, one in self._holders.items()})

    def write(self, save: Save, form: SavedForm, max_shard_size: int | str) -> str:
        """Returns the name of the entry file."""
        world = self._mesh.world
        with failing_together(world):
            publisher = form.publisher(self._outline) if world.rank == 0 else None
        order = all_gather_objects(publisher.inputs if publisher else [], world)[0]
        with drained(self._whole_tensors(order), world) as values:
            if publisher is None:
                return ""
            return write_merged(save, publisher.outline, publisher.convert(values), max_shard_size)

    def _whole_tensors(self, names: list[str]) -> Iterator[Tensor]:
        pace = Pace(self._mesh.world)
        for name in names:
            pace.advance(self._outline[name].nbytes)
            yield self._gather(name)

    def _gather(self, name: str) -> Tensor:
        """The whole tensor, on the CPU of rank 0, until the next call. Other ranks get it on the meta device."""
        mesh = self._mesh
        group = mesh.holders.group
        like = self._outline[name]
        local = self._read(self._held[name][0]) if name in self._held else None
        if mesh.world.rank != 0:
            if local is not None and name in self._sent:
                sent = self._on_host(local)
                sending: Any = dist.isend(sent, 0, group=group)
                wait_for_transfer(sending, sent, group)
            return like
        whole = self._reused("whole", like)
        for place, shard in self._holders[name].shards.items():
            if place or local is None:
                local = self._reused("part", like.new_empty(shard.local_shape))
                receiving: Any = dist.irecv(local, mesh.holders.ranks[place], group=group)
                wait_for_transfer(receiving, local, group)
            shard.put(local, whole)
        return whole

    def _on_host(self, part: Tensor) -> Tensor:
        """Parts travel over gloo. NCCL would make a communicator for each pair of ranks, on GPUs that may be full."""
        return part.contiguous() if part.is_cpu else self._reused("part", part).copy_(part)

    def _reused(self, purpose: str, like: Tensor) -> Tensor:
        """A tensor on the host. Valid until the next call. Fresh tensors of many sizes would fragment the heap."""
        if purpose not in self._buffers or self._buffers[purpose].nbytes < like.nbytes:
            self._buffers.pop(purpose, None)  # before the next is allocated
            self._buffers[purpose] = torch.empty(like.nbytes, dtype=torch.uint8, device="cpu")
        return self._buffers[purpose][: like.nbytes].view(like.dtype).view(like.shape)
