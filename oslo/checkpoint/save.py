"""Saves a model from all its ranks, split or merged. No rank holds more than its share and one whole tensor."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import HfApi
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from oslo.checkpoint import preprocessors
from oslo.checkpoint.dtypes import as_dtype, dtypes_when_loaded, with_dtype
from oslo.checkpoint.folder import Names, Save
from oslo.checkpoint.generation import write_generation_config
from oslo.checkpoint.merged_files import MAX_SHARD_SIZE
from oslo.checkpoint.origin import Origin, origin_of
from oslo.checkpoint.published import Naming, Publisher
from oslo.checkpoint.shares import Held, Read, Shares
from oslo.checkpoint.tensor_file import Outline
from oslo.compat.mixins import original_classes
from oslo.compat.transformers_quantizers import refuse_saving
from oslo.distributed.collectives import all_gather_objects, failing_together
from oslo.distributed.mesh import Mesh
from oslo.distributed.roll_call import absent_ranks
from oslo.distributed.shard import Shard, local_shards, stored_buffers


class ModelSave:
    """Saves the weights, the configs, and the source's tokenizer and processor files. Make and write it on every rank.

    Making it takes all that is needed from the model. So with copies in `held`, another thread can write it while
    the model goes on training.

    Args:
        options: `save_pretrained`'s, and two more. `dtype` is the one to merge into. `preprocessor_files` are saved
            in place of the source's, and replace the folder's. The source's replace nothing.
    """

    def __init__(self, model: PreTrainedModel, mesh: Mesh, is_merged: bool, options: dict[str, Any]) -> None:
        if getattr(model, "hf_quantizer", None) is not None:
            refuse_saving()
        check_that_all_ranks_save(mesh)
        buffers = all_gather_objects(list(stored_buffers(model)), mesh.model)
        with failing_together(mesh.world):
            self.held: Held = {shard.name: (parameter, shard) for parameter, shard in local_shards(model).items()}
            self._dtype = None if options.get("dtype") is None else as_dtype(options["dtype"])
            if self._dtype and not is_merged:
                raise ValueError("A split checkpoint keeps the model's dtype. Leave dtype out, or save with merging.")
        self.held |= _own_buffers(model, mesh, buffers)
        self._is_merged = is_merged
        self._options = options
        self._origin = origin_of(model)
        self._model = model
        self._config = _config_to_save(model, self._dtype)
        self._generation_config = copy.deepcopy(model.generation_config) if model.can_generate() else None

    def write(self, mesh: Mesh, read: Read, folder: Path, write_more: Callable[[Path], None] | None = None) -> None:
        """Replaces the folder's checkpoint atomically.

        Args:
            read: gives a tensor of `held` as one replica has it.
            write_more: what it puts in the folder that it is given is replaced together with the weights.
        """
        given_files = self._options.get("preprocessor_files")

        def write_files(path: Path) -> None:
            self._config.save_pretrained(path)
            if self._generation_config is not None:
                write_generation_config(self._generation_config, path)
            if write_more:
                write_more(path)
            files = given_files
            if files is None:
                files = preprocessors.missing_from(path, preprocessors.missing_from(folder, self._origin.files))
            preprocessors.write_files(files, path)

        save_shards(
            self.held, mesh, read, folder, self._is_merged, self._options, write_files, self._origin, self._publisher
        )
        with failing_together(mesh.world):
            if given_files and mesh.world.rank == 0:
                preprocessors.remove_earlier_tokenizer(folder, given_files)

    def _publisher(self, tensors: Outline) -> Publisher:
        model, naming = self._model, self._origin.naming
        if not self._options.get("save_original_format", True):
            naming = replace(naming, conversions=())
        dtypes = (
            dtypes_when_loaded(_rebuildable_class(model), model.config, self._dtype, tensors) if self._dtype else {}
        )
        return Publisher(tensors, naming, model.config, dtypes)


def save_model(
    model: PreTrainedModel,
    mesh: Mesh,
    read: Read,
    folder: Path,
    is_merged: bool,
    options: dict[str, Any],
    write_more: Callable[[Path], None] | None = None,
) -> None:
    """Makes a `ModelSave` and writes it at once."""
    ModelSave(model, mesh, is_merged, options).write(mesh, read, folder, write_more)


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

        primary = {name: (tensor, shard.gathered) for name, (tensor, shard) in held.items() if shard.is_primary}
        shares = Shares(primary, mesh, read)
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


def _config_to_save(model: PreTrainedModel, dtype: torch.dtype | None) -> PreTrainedConfig:
    config = with_dtype(model.config, dtype) if dtype else copy.deepcopy(model.config)
    config.dtype = dtype or model.dtype
    config.architectures = [type(model).__name__]
    return config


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
