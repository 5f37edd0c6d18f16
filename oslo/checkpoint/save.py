"""Saves a model from all its ranks, split or merged. No rank holds more than its share and one whole tensor."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from huggingface_hub import HfApi
from torch import Tensor, nn
from transformers import PreTrainedModel

from oslo.checkpoint.folder import Names, Save
from oslo.checkpoint.origin import Held, Read
from oslo.checkpoint.reader import Reader
from oslo.checkpoint.saved_form import SavedForm
from oslo.checkpoint.split import Manifest, TensorEntry
from oslo.checkpoint.tensor_file import MAX_SHARD_SIZE, outline_of, write_merged, write_tensors
from oslo.compat.transformers_private import refuse_saving
from oslo.distributed.collectives import all_gather_objects, failing_together, wait_for_transfer
from oslo.distributed.meeting import absent_ranks
from oslo.distributed.mesh import Mesh
from oslo.distributed.shard import Shard, local_shards, stored_buffers

_MOST_BYTES_AHEAD = 2**30


class ModelSave:
    """Saves the weights, the configs, and the source's tokenizer and processor files. Make and write it on every rank.

    Making it takes all that is needed from the model. So with copies in `held`, another thread can write it while
    the model goes on training.

    Args:
        options: those of `SavedForm`.
    """

    def __init__(self, model: PreTrainedModel, mesh: Mesh, is_merged: bool, options: dict[str, Any]) -> None:
        if getattr(model, "hf_quantizer", None) is not None:
            refuse_saving()
        check_that_all_ranks_save(mesh)
        buffers = all_gather_objects(list(stored_buffers(model)), mesh.model)
        with failing_together(mesh.world):
            self.held: Held = {shard.name: (parameter, shard) for parameter, shard in local_shards(model).items()}
            self._form = SavedForm(model, options, mesh.world.rank == 0)
            if self._form.dtype and not is_merged:
                raise ValueError("A split checkpoint keeps the model's dtype. Leave dtype out, or save with merging.")
        self.held |= _own_buffers(model, mesh, buffers)
        self._is_merged = is_merged
        self._options = options

    def write(self, mesh: Mesh, read: Read, folder: Path, write_more: Callable[[Path], None] | None = None) -> None:
        """Replaces the folder's checkpoint atomically.

        Args:
            read: gives a tensor of `held` as one replica has it.
            write_more: what it puts in the folder that it is given is replaced together with the weights.
        """
        form = self._form

        def write_files(path: Path) -> None:
            form.write_configs(path)
            if write_more:
                write_more(path)
            form.write_preprocessors(path, folder)

        gather = partial(all_gather_objects, axis=mesh.world)
        held, read = form.with_untrained_restored(_primary(self.held), read, gather)
        save_shards(held, mesh, read, folder, self._is_merged, self._options, write_files, form)
        with failing_together(mesh.world):
            form.tidy(folder, mesh.world.rank == 0)


def save_whole_model(model: PreTrainedModel, folder: Path, options: dict[str, Any]) -> None:
    """A merged save of a model that this rank holds whole. It involves no other rank."""
    form = SavedForm(model, options, is_writer=True)
    held = _distinct_tensors(model, options.get("state_dict"))
    held, read = form.with_untrained_restored(held, Tensor.detach, lambda value: [value])
    outline = {name: tensor.new_empty(shard.shape, device="meta") for name, (tensor, shard) in held.items()}
    publisher = form.publisher(outline)
    with closing(Save.begin(folder, Names(options.get("variant")))) as save:
        form.write_configs(save.path)
        form.write_preprocessors(save.path, folder)
        values = publisher.convert(read(held[name][0]) for name in publisher.inputs)
        entry = write_merged(save, publisher.outline, values, options.get("max_shard_size", MAX_SHARD_SIZE))
        written = save.commit(entry)
    form.tidy(folder, is_writer=True)
    if options.get("push_to_hub"):
        _push(folder, written, options)


def _distinct_tensors(model: PreTrainedModel, state_dict: dict[str, Tensor] | None) -> Held:
    """Those of the state dict, by default the model's, with a tied weight under the first of its names alone."""
    own = model.state_dict(keep_vars=True)
    first_names = {tensor: name for name, tensor in reversed(own.items())}
    held: Held = {}
    for name, tensor in (own if state_dict is None else state_dict).items():
        name = first_names[own[name]] if name in own else name
        held.setdefault(name, (tensor, Shard(name, tuple(tensor.shape))))
    return held


def _primary(held: Held) -> Held:
    """The shards that are no copies, with the records of what `read` gives for them."""
    return {name: (tensor, shard.gathered) for name, (tensor, shard) in held.items() if shard.is_primary}


def save_shards(
    held: Held,
    mesh: Mesh,
    read: Read,
    folder: Path,
    is_merged: bool,
    options: dict[str, Any],
    write_files: Callable[[Path], None] | None = None,
    form: SavedForm | None = None,
) -> None:
    """Saves any tensors that have shard records. Call it on every rank.

    Args:
        form: if they are a model's. Only those are merged.
    """
    save = None
    with ExitStack() as stack:
        with failing_together(mesh.world):
            if mesh.world.rank == 0:
                save = stack.enter_context(closing(Save.begin(folder, Names(options.get("variant")))))
                if write_files:
                    write_files(save.path)
        begun, forms = zip(*all_gather_objects((save, is_merged), mesh.world), strict=True)
        if len(set(forms)) > 1:
            raise ValueError("Some ranks are saving with merging and some without. Make the same call on every rank.")

        shares = _Shares(_primary(held), mesh, read)
        if is_merged:
            assert form is not None
            entry = shares.write_merged(begun[0], form, options.get("max_shard_size", MAX_SHARD_SIZE))
        else:
            # Machines may mount the folder at different paths.
            entry = shares.write_split(replace(begun[0], folder=folder), form)
        with failing_together(mesh.world):
            if save is not None:
                written = save.commit(entry)
                if options.get("push_to_hub"):
                    _push(folder, written, options)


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


class _Shares:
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
                tensors = {}
                for name, like in self._outline.items():
                    shards = {files[place][0]: shard for place, shard in self._holders[name].items()}
                    tensors[name] = TensorEntry.of(shards, like.dtype)
                manifest = Manifest(files={file: size for file, size in files if size}, tensors=tensors)
                if form is not None:
                    form.note_in(manifest)
                    _add_carried(manifest, form.carried, save, mesh.holders.size)
                manifest.write(save.path / save.names.manifest)
        return save.names.manifest

    def write_merged(self, save: Save, form: SavedForm, max_shard_size: int | str) -> str:
        world = self._mesh.world
        with failing_together(world):
            publisher = form.publisher(self._outline) if world.rank == 0 else None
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


def _add_carried(manifest: Manifest, carried: Reader, save: Save, number: int) -> None:
    """Writes the carried tensors, if there are any, as the save's part of that number."""
    if outline := carried.outlines():
        file = manifest.carried = save.names.part(save.id, number)
        write_tensors(save.path / file, outline, map(carried.whole, outline), {"name": file})
        manifest.file_sizes[file] = (save.path / file).stat().st_size
