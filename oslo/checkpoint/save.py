"""Saves a model from all its ranks, split or merged. No rank holds more than its share and one whole tensor."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from oslo.checkpoint.folder import FileNames, Save
from oslo.checkpoint.merged_writer import MergedWriter
from oslo.checkpoint.origin import Held, Read
from oslo.checkpoint.saved_form import SavedForm
from oslo.checkpoint.split_writer import write_split
from oslo.checkpoint.tensor_file import MAX_SHARD_SIZE, write_merged
from oslo.compat.tags import untagged
from oslo.compat.transformers_private import refuse_saving
from oslo.distributed.collectives import all_gather_objects, failing_together
from oslo.distributed.meeting import absent_ranks
from oslo.distributed.mesh import Mesh
from oslo.distributed.shard import Shard, local_shards, stored_buffers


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

        save_shards(self.held, mesh, read, folder, self._is_merged, self._options, write_files, form)
        with failing_together(mesh.world):
            form.tidy(folder, mesh.world.rank == 0)


def save_whole_model(model: PreTrainedModel, folder: Path, options: dict[str, Any]) -> None:
    """A merged save of a model that this rank holds whole. It involves no other rank."""
    form = SavedForm(model, options, is_writer=True)
    held = _distinct_tensors(model, options.get("state_dict"))
    held, read = form.with_untrained_restored(held, Tensor.detach, lambda value: [value])
    outline = {name: tensor.new_empty(shard.shape, device="meta") for name, (tensor, shard) in held.items()}
    publisher = form.publisher(outline)
    with closing(Save.begin(folder, FileNames(options.get("variant")))) as save:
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


def _as_gathered(held: Held) -> Held:
    """The shards that are no copies, with the records of what an engine gathers for them."""
    return {name: (tensor, shard.gathered) for name, (tensor, shard) in held.items() if shard.is_primary}


def _for_split_checkpoint(held: Held, read: Read, mesh: Mesh, save: Save) -> tuple[Held, Read]:
    """Leaves FSDP2's rows where they are, if each replica can write its own."""
    gathered = _as_gathered(held)
    rows = {name: held[name] for name in gathered if isinstance(held[name][0], DTensor)}
    if not all(all_gather_objects(not rows or save.path.is_dir(), mesh.world)):
        if mesh.world.rank == 0:
            message = f"Not all the ranks see {save.folder}, so the first replica gathers and writes all the weights."
            warnings.warn(f"{message} On a shared disk, each writes its own part.", stacklevel=2)
        return gathered, read

    def read_own(tensor: Tensor) -> Tensor:
        plain = untagged(tensor)
        return plain.to_local() if isinstance(plain, DTensor) else read(tensor)

    return gathered | rows, read_own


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
                save = stack.enter_context(closing(Save.begin(folder, FileNames(options.get("variant")))))
                if write_files:
                    write_files(save.path)
        begun, forms = zip(*all_gather_objects((save, is_merged), mesh.world), strict=True)
        if len(set(forms)) > 1:
            raise ValueError("Some ranks are saving with merging and some without. Make the same call on every rank.")

        here = replace(begun[0], folder=folder)  # machines may mount the folder at different paths
        held, read = (_as_gathered(held), read) if is_merged else _for_split_checkpoint(held, read, mesh, here)
        if form is not None:
            held, read = form.with_untrained_restored(held, read, partial(all_gather_objects, axis=mesh.world))
        if is_merged:
            assert form is not None
            entry = MergedWriter(held, mesh, read).write(here, form, options.get("max_shard_size", MAX_SHARD_SIZE))
        else:
            entry = write_split(held, mesh, read, here, form)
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
    names = FileNames(options.get("variant"))
    hub.upload_folder(
        repo_id=repository.repo_id,
        folder_path=folder,
        allow_patterns=files,
        delete_patterns=[entry for entry in names.entries if entry not in files],  # or a loader might prefer it
        commit_message=options.get("commit_message"),
        create_pr=options.get("create_pr"),
    )
