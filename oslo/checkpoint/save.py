"""Saves a model from all its ranks, split or merged. No rank holds more than its share and one whole tensor."""

import copy
import inspect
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

from oslo.checkpoint import preprocessors
from oslo.checkpoint.dtypes import as_dtype, dtypes_when_loaded, with_dtype
from oslo.checkpoint.folder import Names, Save
from oslo.checkpoint.generation import write_generation_config
from oslo.checkpoint.manifest import Manifest, Part
from oslo.checkpoint.merged_files import MAX_SHARD_SIZE, write_merged
from oslo.checkpoint.origin import Origin, origin_of
from oslo.checkpoint.published import Naming, Publisher, conversion_key
from oslo.checkpoint.tensor_file import Outline, outline_of, write_tensors
from oslo.compat.mixins import original_classes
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
    """Saves the weights, the configs, and the source's tokenizer and processor files. Call it on every rank.

    Args:
        read: gives this rank's value of a parameter.
        options: `save_pretrained`'s, and two more. `dtype` is the one to merge into. `preprocessor_files` are saved
            in place of the source's, and replace the folder's. The source's replace nothing.
        write_more: what it puts in the folder that it is given is replaced together with the weights.
    """
    check_that_all_ranks_save(mesh)
    buffers = all_gather_objects(list(stored_buffers(model)), mesh.model)
    with failing_together(mesh.world):
        held: Held = {shard.name: (parameter, shard) for parameter, shard in local_shards(model).items()}
        dtype = None if options.get("dtype") is None else as_dtype(options["dtype"])
        if dtype and not is_merged:
            raise ValueError("A split checkpoint keeps the model's dtype. Leave dtype out, or save with merging.")
    held |= _own_buffers(model, mesh, buffers)
    origin = origin_of(model)
    given_files = options.get("preprocessor_files")

    def write_files(path: Path) -> None:
        _write_configs(model, dtype, path)
        if write_more:
            write_more(path)
        files = given_files
        if files is None:
            files = preprocessors.missing_from(path, preprocessors.missing_from(folder, origin.files))
        preprocessors.write_files(files, path)

    def publisher_for(tensors: Outline) -> Publisher:
        naming = origin.naming
        if not options.get("save_original_format", True):
            naming = replace(naming, conversions=())
        dtypes = dtypes_when_loaded(_rebuildable_class(model), model.config, dtype, tensors) if dtype else {}
        return Publisher(tensors, naming, model.config, dtypes)

    save_shards(held, mesh, read, folder, is_merged, options, write_files, origin, publisher_for)
    with failing_together(mesh.world):
        if given_files and mesh.world.rank == 0:
            preprocessors.remove_earlier_tokenizer(folder, given_files)


def add_source_files(model: PreTrainedModel, folder: Path) -> None:
    """Completes a folder that transformers has saved the model in, with the source's files that it lacks."""
    preprocessors.write_files(preprocessors.missing_from(folder, origin_of(model).files), folder)


def _as_in_memory(tensors: Outline) -> Publisher:
    return Publisher(tensors, Naming(), None, {})


def save_shards(
    held: Held,
    mesh: Mesh,
    read: Read,
    folder: Path,
    is_merged: bool,
    options: dict[str, Any],
    write_files: Callable[[Path], None] | None = None,
    origin: Origin | None = None,
    publisher_for: Callable[[Outline], Publisher] = _as_in_memory,
) -> None:
    """Saves any tensors that have shard records. Call it on every rank.

    Args:
        origin: a split checkpoint notes what `oslo merge` needs of it.
        publisher_for: plans a merged save, given the whole tensors.
    """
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
            entry = shares.write_merged(begun[0], publisher_for, options.get("max_shard_size", MAX_SHARD_SIZE))
        else:
            # Machines may mount the folder at different paths.
            entry = shares.write_split(replace(begun[0], folder=folder), origin)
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


def _rebuildable_class(model: PreTrainedModel) -> type | None:
    """The model's own class, unless that needs more than a config."""
    cls = original_classes(type(model))[0]
    try:
        inspect.signature(cls).bind(model.config)
    except TypeError:
        return None
    return cls


def _write_configs(model: PreTrainedModel, dtype: torch.dtype | None, folder: Path) -> None:
    config = with_dtype(model.config, dtype) if dtype else copy.deepcopy(model.config)
    config.dtype = dtype or model.dtype
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    if model.can_generate():
        write_generation_config(model.generation_config, folder)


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

    def write_split(self, save: Save, origin: Origin | None) -> str:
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
                manifest = Manifest({file: size for file, size in files if size}, tensors)
                if origin is not None:
                    conversions = list(map(conversion_key, origin.naming.conversions))
                    manifest = replace(manifest, source_dtype=origin.dtype, conversions=conversions)
                manifest.write(save.path / save.names.manifest)
        return save.names.manifest

    def write_merged(self, save: Save, publisher_for: Callable[[Outline], Publisher], max_shard_size: int | str) -> str:
        world = self._mesh.world
        with failing_together(world):
            publisher = publisher_for(self._outline) if world.rank == 0 else None
        order = all_gather_objects(publisher.inputs if publisher else [], world)[0]
        with self._drained(map(self._gather, order)) as values:
            if publisher is None:
                return ""
            return write_merged(save, publisher.outline, publisher.convert(values), max_shard_size)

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
            except (OSError, ValueError, FloatingPointError):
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
