"""Saves a model from all its ranks, split or merged. No rank holds more than its share and one whole tensor."""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from huggingface_hub import HfApi
from torch import Tensor, nn
from transformers import PreTrainedModel

from oslo.checkpoint.folder import Names, Save
from oslo.checkpoint.manifest import Manifest, Part
from oslo.checkpoint.merge import MAX_SHARD_SIZE, write_merged
from oslo.checkpoint.tensor_file import outline_of, write_tensors
from oslo.distributed.collectives import all_gather_objects, failing_together
from oslo.distributed.mesh import Mesh
from oslo.distributed.roll_call import absent_ranks
from oslo.distributed.shard import Shard, local_shards, stored_buffers

Read = Callable[[nn.Parameter], Tensor]  # called on every replica, since ZeRO 3 collects a parameter from them all
Held = dict[str, tuple[Any, Shard]]  # tensors with their records, by name


def save_model(
    model: PreTrainedModel,
    mesh: Mesh,
    read: Read,
    folder: Path,
    is_merged: bool,
    options: dict[str, Any],
    write_more: Callable[[Path], None] | None = None,
) -> None:
    """`options` are `save_pretrained`'s. What `write_more` puts in a folder is replaced together with the weights."""
    check_that_all_ranks_save(mesh)
    buffers = all_gather_objects(list(stored_buffers(model)), mesh.model)
    with failing_together(mesh.world):
        held: Held = {shard.name: (parameter, shard) for parameter, shard in local_shards(model).items()}

    def write_files(path: Path) -> None:
        _write_configs(model, path)
        if write_more:
            write_more(path)

    save_shards(held | _own_buffers(model, mesh, buffers), mesh, read, folder, is_merged, options, write_files)


def save_shards(
    held: Held,
    mesh: Mesh,
    read: Read,
    folder: Path,
    is_merged: bool,
    options: dict[str, Any],
    write_files: Callable[[Path], None] | None = None,
) -> None:
    save = None
    try:
        with failing_together(mesh.world):
            if mesh.world.rank == 0:
                save = Save.begin(folder, Names(options.get("variant")))
                if write_files:
                    write_files(save.path)
        begun, forms = zip(*all_gather_objects((save, is_merged), mesh.world), strict=True)
        if len(set(forms)) > 1:
            raise ValueError("Some ranks are saving with merging and some without. Make the same call on every rank.")

        shares = _Shares({name: item for name, item in held.items() if item[1].is_primary}, mesh, read)
        if is_merged:
            entry = shares.write_merged(begun[0], options.get("max_shard_size", MAX_SHARD_SIZE))
        else:
            entry = shares.write_split(replace(begun[0], folder=folder))  # machines may mount it at different paths
        with failing_together(mesh.world):
            if save is not None:
                written = save.commit(entry)
                if options.get("push_to_hub"):
                    _push(folder, written, options)
    finally:
        if save is not None:
            save.close()


def _own_buffers(model: nn.Module, mesh: Mesh, names_by_rank: list[list[str]]) -> dict[str, tuple[Tensor, Shard]]:
    """Those that no earlier rank of the replica holds."""
    earlier = {name for names in names_by_rank[: mesh.model.rank] for name in names}
    own = {name: buffer for name, buffer in stored_buffers(model).items() if name not in earlier}
    return {name: (buffer, Shard(name, tuple(buffer.shape))) for name, buffer in own.items()}


def check_that_all_ranks_save(mesh: Mesh) -> None:
    # Rank 0 is often late for good reason, and is the one that calls alone by mistake. So it alone waits briefly.
    timeout = mesh.timeout.total_seconds()
    patience = min(timeout / 2, max(10, timeout / 20)) if mesh.world.rank == 0 else timeout
    if absent := absent_ranks(mesh, "save", mesh.world.ranks, patience):
        raise RuntimeError(
            f"The model must be saved on every rank, since each holds a part of it, but ranks {absent} did not call "
            "the save in time. Do not put it under `if rank == 0`. If they are only late, call "
            "torch.distributed.barrier() first. Nothing was written."
        )


def _write_configs(model: PreTrainedModel, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    config.dtype, config.architectures = model.dtype, [type(model).__name__]
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)


class _Shares:
    """The primary shards of each rank of a replica. The first replica writes them."""

    def __init__(self, held: dict[str, tuple[nn.Parameter, Shard]], mesh: Mesh, read: Read) -> None:
        self._held, self._mesh, self._read = held, mesh, read
        self._buffers: dict[str, Tensor] = {}
        listings = all_gather_objects([(shard, parameter.dtype) for parameter, shard in held.values()], mesh.model)
        self._holders: dict[str, dict[int, Shard]] = {}  # by place in the replica
        tensors: dict[str, tuple[tuple[int, ...], torch.dtype]] = {}
        for place, listing in enumerate(listings):
            for shard, dtype in listing:
                self._holders.setdefault(shard.name, {})[place] = shard
                if tensors.setdefault(shard.name, (shard.shape, dtype))[1] != dtype:
                    raise ValueError(f"The ranks hold {shard.name} in different dtypes. Cast it on every rank.")
        self._outline = outline_of(tensors)

    def write_split(self, save: Save) -> str:
        mesh, names = self._mesh, [name for name in self._outline if name in self._held]
        file, size = save.names.part(save.id, mesh.model.rank), None
        with self._drained(self._read(self._held[name][0]) for name in names) as values:
            if mesh.data.rank == 0 and names:
                if not save.path.is_dir():
                    raise FileNotFoundError(
                        f"{save.folder} is not the folder in which rank 0 is saving. A split checkpoint needs one "
                        "folder that all ranks share. Without a shared disk, pass save_with_merging=True."
                    )
                outline = {name: self._outline[name].new_empty(self._held[name][1].local_shape) for name in names}
                write_tensors(save.path / file, outline, values, {"name": file})
                size = (save.path / file).stat().st_size
        files = all_gather_objects((file, size), mesh.model)
        with failing_together(mesh.world):
            if mesh.world.rank == 0:
                tensors = {
                    name: [Part(files[place][0], shard, like.dtype) for place, shard in self._holders[name].items()]
                    for name, like in self._outline.items()
                }
                Manifest({file: size for file, size in files if size}, tensors).write(save.path / save.names.manifest)
        return save.names.manifest

    def write_merged(self, save: Save, max_shard_size: int | str) -> str:
        with self._drained(map(self._gather, self._outline)) as values:
            return write_merged(save, self._outline, values, max_shard_size) if self._mesh.world.rank == 0 else ""

    def _gather(self, name: str) -> Tensor:
        """The whole tensor, on the CPU of rank 0, until the next call. Other ranks get it on the meta device."""
        mesh, like = self._mesh, self._outline[name]
        local = self._read(self._held[name][0]) if name in self._held else None
        if mesh.world.rank != 0:
            if local is not None and mesh.data.rank == 0:
                dist.send(local.contiguous(), 0, group=mesh.model.group)
            return like
        whole = self._reused("whole", like, torch.device("cpu"))
        for place, shard in self._holders[name].items():
            if place or local is None:
                local = self._reused("part", like.new_empty(shard.local_shape), mesh.device)
                dist.recv(local, mesh.model.ranks[place], group=mesh.model.group)
            shard.put(local, whole)
        return whole

    def _reused(self, purpose: str, like: Tensor, device: torch.device) -> Tensor:
        """Valid until the next call. Fresh tensors of many sizes would fragment the heap."""
        if purpose not in self._buffers or self._buffers[purpose].nbytes < like.nbytes:
            self._buffers.pop(purpose, None)  # before the next is allocated
            self._buffers[purpose] = torch.empty(like.nbytes, dtype=torch.uint8, device=device)
        return self._buffers[purpose][: like.nbytes].view(like.dtype).view(like.shape)

    @contextmanager
    def _drained(self, values: Iterator[Tensor]) -> Iterator[Iterator[Tensor]]:
        """Each value involves other ranks, so all are taken, even on a rank that writes none or whose disk is full."""
        with failing_together(self._mesh.world):
            try:
                yield values
            except (OSError, ValueError):
                deque(values, maxlen=0)
                raise
            deque(values, maxlen=0)


def _push(folder: Path, files: list[str], options: dict[str, Any]) -> None:
    hub = HfApi(token=options.get("token"))
    repository = hub.create_repo(options.get("repo_id", folder.name), private=options.get("private"), exist_ok=True)
    names = Names(options.get("variant"))
    hub.upload_folder(
        repo_id=repository.repo_id,
        folder_path=folder,
        allow_patterns=files,
        delete_patterns=[entry for entry in names.entries if entry not in files],  # or a loader might prefer it
        commit_message=options.get("commit_message"),
        create_pr=options.get("create_pr"),
    )
