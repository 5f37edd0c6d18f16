"""Writes the ranks' shares of some tensors: each to a file of its own, or joined on rank 0."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from oslo.checkpoint.folder import Save
from oslo.checkpoint.manifest import Manifest, Part
from oslo.checkpoint.merged_files import write_merged
from oslo.checkpoint.published import Publisher
from oslo.checkpoint.reader import Reader
from oslo.checkpoint.saved_form import SavedForm
from oslo.checkpoint.source_weights import Held, Read
from oslo.checkpoint.tensor_file import MetaTensors, outline_of, write_tensors
from oslo.distributed.collectives import all_gather_objects, failing_together, wait_for_transfer
from oslo.distributed.mesh import Mesh
from oslo.distributed.shard import Shard

_MOST_BYTES_AHEAD = 2**30


class Shares:
    """Each rank's primary shards. Every rank reads its own, and those of the first `mesh.holders` write them."""

    def __init__(self, held: Held, mesh: Mesh, read: Read) -> None:
        self._held = held
        self._mesh = mesh
        self._read = read
        self._buffers: dict[str, Tensor] = {}
        self._bytes_ahead = 0
        self._is_writer = mesh.expert_gradient.rank == 0
        own = {name: (shard, tensor.dtype) for name, (tensor, shard) in held.items() if mesh.is_first_holder(shard)}
        self._own_names = set(own)
        listings = all_gather_objects(list(own.values()), mesh.holders)
        self._holders: dict[str, dict[int, Shard]] = {}  # by place among the holders
        tensors: dict[str, tuple[tuple[int, ...], torch.dtype]] = {}
        for place, listing in enumerate(listings):
            for shard, dtype in listing:
                self._holders.setdefault(shard.name, {})[place] = shard
                if tensors.setdefault(shard.name, (shard.shape, dtype))[1] != dtype:
                    raise ValueError(f"The ranks hold {shard.name} in different dtypes. Cast it on every rank.")
        self._outline = outline_of(tensors)

    def write_split(self, save: Save, form: SavedForm | None) -> str:
        mesh = self._mesh
        names = [name for name in self._outline if name in self._own_names]
        file = save.names.part(save.id, mesh.holders.rank)
        size = None
        with self._drained(self._own_values()) as values:
            if self._is_writer and names:
                if not save.path.is_dir():
                    raise FileNotFoundError(
                        f"{save.folder} is not the folder in which rank 0 is saving. A split checkpoint needs one "
                        "folder that all ranks share. Without a shared disk, pass save_with_merging=True."
                    )
                outline = {name: self._outline[name].new_empty(self._held[name][1].local_shape) for name in names}
                write_tensors(save.path / file, outline, values, {"name": file})
                size = (save.path / file).stat().st_size
        files = all_gather_objects((file, size), mesh.holders)
        with failing_together(mesh.world):
            if mesh.world.rank == 0:
                tensors = {
                    name: [Part(files[place][0], shard, like.dtype) for place, shard in self._holders[name].items()]
                    for name, like in self._outline.items()
                }
                manifest = Manifest({file: size for file, size in files if size}, tensors)
                if form is not None:
                    manifest = _with_carried(form.noted_in(manifest), form.carried, save, mesh.holders.size)
                manifest.write(save.path / save.names.manifest)
        return save.names.manifest

    def write_merged(
        self, save: Save, publisher_for: Callable[[MetaTensors], Publisher], max_shard_size: int | str
    ) -> str:
        world = self._mesh.world
        with failing_together(world):
            publisher = publisher_for(self._outline) if world.rank == 0 else None
        order = all_gather_objects(publisher.inputs if publisher else [], world)[0]
        with self._drained(map(self._gather, order)) as values:
            if publisher is None:
                return ""
            return write_merged(save, publisher.outline, publisher.convert(values), max_shard_size)

    def _own_values(self) -> Iterator[Tensor]:
        """Reads the other tensors too, since the ranks that write those may be collecting them from this one."""
        for name in self._outline:
            value = self._read(self._held[name][0]) if name in self._held else None
            if value is not None and name in self._own_names:
                yield value

    def _gather(self, name: str) -> Tensor:
        """The whole tensor, on the CPU of rank 0, until the next call. Other ranks get it on the meta device."""
        mesh = self._mesh
        group = mesh.holders.group
        like = self._outline[name]
        self._keep_in_step(like.nbytes)
        local = self._read(self._held[name][0]) if name in self._held else None
        if mesh.world.rank != 0:
            if local is not None and self._is_writer and name in self._own_names:
                sent = self._on_host(local)
                sending: Any = dist.isend(sent, 0, group=group)
                wait_for_transfer(sending, sent, group)
            return like
        whole = self._reused("whole", like)
        for place, shard in self._holders[name].items():
            if place or local is None:
                local = self._reused("part", like.new_empty(shard.local_shape))
                receiving: Any = dist.irecv(local, mesh.holders.ranks[place], group=group)
                wait_for_transfer(receiving, local, group)
            shard.put(local, whole)
        return whole

    def _on_host(self, part: Tensor) -> Tensor:
        """Parts travel over gloo. NCCL would make a communicator for each pair of ranks, on GPUs that may be full."""
        return part.contiguous() if part.is_cpu else self._reused("part", part).copy_(part)

    def _keep_in_step(self, size: int) -> None:
        """Lets no rank run far ahead of the one that writes, or its last wait could outlast the group's timeout."""
        self._bytes_ahead += size
        if self._bytes_ahead >= _MOST_BYTES_AHEAD:
            self._bytes_ahead = 0
            all_gather_objects(None, self._mesh.world)

    def _reused(self, purpose: str, like: Tensor) -> Tensor:
        """A tensor on the host. Valid until the next call. Fresh tensors of many sizes would fragment the heap."""
        if purpose not in self._buffers or self._buffers[purpose].nbytes < like.nbytes:
            self._buffers.pop(purpose, None)  # before the next is allocated
            self._buffers[purpose] = torch.empty(like.nbytes, dtype=torch.uint8, device="cpu")
        return self._buffers[purpose][: like.nbytes].view(like.dtype).view(like.shape)

    @contextmanager
    def _drained(self, values: Iterator[Tensor]) -> Iterator[Iterator[Tensor]]:
        """Each value involves other ranks, so all are taken, even on a rank that writes none or whose disk is full."""
        with failing_together(self._mesh.world):
            try:
                yield values
            except (OSError, ValueError, FloatingPointError):
                deque(values, maxlen=0)
                raise
            deque(values, maxlen=0)


def _with_carried(manifest: Manifest, carried: Reader, save: Save, number: int) -> Manifest:
    """Writes the carried tensors, if there are any, as the save's part of that number."""
    if not carried.shapes:
        return manifest
    file = save.names.part(save.id, number)
    outline = carried.outlines()
    write_tensors(save.path / file, outline, map(carried.whole, outline), {"name": file})
    return replace(manifest, file_sizes=manifest.file_sizes | {file: (save.path / file).stat().st_size}, carried=file)
