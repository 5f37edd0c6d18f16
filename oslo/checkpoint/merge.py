"""Turns a split checkpoint into the folder that a merged save would have written, without loading the model."""

import copy
import os
import warnings
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from pathlib import Path

import torch
from transformers import CONFIG_MAPPING, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME

from oslo.checkpoint import preprocessors, vendors
from oslo.checkpoint.dtypes import dtypes_when_loaded, with_dtype
from oslo.checkpoint.folder import FileNames, Save, current, live_entry
from oslo.checkpoint.generation import stop_at_end_token, write_generation_config
from oslo.checkpoint.hub import HubOptions, locate
from oslo.checkpoint.published import Naming, Publisher, conversions_by_key
from oslo.checkpoint.reader import Reader
from oslo.checkpoint.source import open_split, read_tokenizer, refuse_old_split_files
from oslo.checkpoint.split import Manifest, SplitReader
from oslo.checkpoint.tensor_file import MAX_SHARD_SIZE, size_in_bytes, write_merged
from oslo.compat.slices import StoredTensor
from oslo.compat.transformers_private import build_on_meta, named_class, set_used_conversions

_TRAINER_STATE = "oslo_trainer.json"


def merge_folder(
    source: Path,
    target: Path,
    max_shard_size: int | str = MAX_SHARD_SIZE,
    variant: str | None = None,
    dtype: torch.dtype | None = None,
) -> list[str]:
    """Merges a split checkpoint, with the tokenizer and processor files that lie beside it.

    Args:
        dtype: to cast the model's tensors to. By default each keeps its own.

    Returns:
        The names of the files written.
    """
    max_shard_size = size_in_bytes(max_shard_size)
    names = FileNames(variant)
    reader = _open(source, names)
    config_file, generation_file = (current(source, names, file) for file in (CONFIG_NAME, GENERATION_CONFIG_NAME))
    files = preprocessors.read_files(source)
    files[CONFIG_NAME] = config_file.read_bytes()
    if generation_file.is_file():
        files[GENERATION_CONFIG_NAME] = generation_file.read_bytes()
    config = _parse_config(config_file)
    publisher = _publisher(reader, config, dtype)
    if dtype:
        config = with_dtype(config, dtype)
    is_of_trainer = current(source, names, _TRAINER_STATE).is_file()

    with closing(Save.begin(target, names)) as save:
        preprocessors.write_files(files, save.path)
        tokenizer = read_tokenizer(str(source), {}) if is_of_trainer else None
        if tokenizer is not None and generation_file.is_file():
            generation_config = GenerationConfig.from_pretrained(save.path)
            stop_at_end_token(config, generation_config, tokenizer.eos_token_id)
            write_generation_config(generation_config, save.path)
        if dtype or tokenizer is not None:
            config.save_pretrained(save.path)
        values = publisher.convert(map(reader.whole, publisher.inputs))
        written = save.commit(write_merged(save, publisher.outline, values, max_shard_size))
    preprocessors.remove_earlier_tokenizer(target, written)
    return written


def split_folder(source: str, hub: HubOptions, variant: str | None) -> Path:
    """The folder itself, or for a hub name one that has all that `merge_folder` reads."""
    if os.path.exists(source):
        return Path(source)
    manifest = locate(source, FileNames(variant).manifest, hub)
    if manifest is None:
        raise FileNotFoundError(f"{source} is not a folder here, nor a split checkpoint or an adapter on the hub.")
    open_split(source, Path(manifest), hub)
    for name in (CONFIG_NAME, GENERATION_CONFIG_NAME, _TRAINER_STATE):
        locate(source, name, hub)
    return preprocessors.fetch_files(source, hub)


class MergedReader(Reader):
    """Reads a split checkpoint as if it had been merged. `config` is the checkpoint's."""

    def __init__(self, split: SplitReader, config: PreTrainedConfig) -> None:
        super().__init__([])
        self._split = split
        self._publisher = _publisher(split, config, None)
        self.shapes = {name: tuple(like.shape) for name, like in self._publisher.outline.items()}
        self.dtypes = {name: like.dtype for name, like in self._publisher.outline.items()}
        self.files = [*split.files, *split.carried.files]

    def open(self, name: str) -> AbstractContextManager[StoredTensor]:
        return self._publisher.open(name, self._split)


def _publisher(reader: SplitReader, config: PreTrainedConfig, dtype: torch.dtype | None) -> Publisher:
    if reader.manifest.text_class:
        config = copy.deepcopy(config.get_text_config())
        config.architectures = [reader.manifest.text_class]
    cls = vendors.model_class(config) or named_class(config)  # None for a class of the user's own
    tensors = reader.outlines()
    dtypes = dtypes_when_loaded(cls, config, dtype, tensors) if dtype else {}
    return Publisher(tensors, _naming(cls, config, reader.manifest), config, dtypes, reader.carried)


def _open(source: Path, names: FileNames) -> SplitReader:
    refuse_old_split_files(str(source))
    entry = live_entry(source, names)
    if not source.is_dir():
        raise NotADirectoryError(f"{source} is not a folder.")
    if entry != names.manifest:
        reason = f"it is merged already, as {entry}" if entry else f"it has no {names.manifest}"
        raise FileNotFoundError(f"{source} is not a split checkpoint: {reason}.")
    return SplitReader(source / entry)


def _parse_config(path: Path) -> PreTrainedConfig:
    """A model type that transformers does not know gets the base class, which keeps every field."""
    stored, _ = PreTrainedConfig.get_config_dict(path)
    if stored.get("model_type") in CONFIG_MAPPING:
        return CONFIG_MAPPING[stored["model_type"]].from_dict(stored)
    if stored.get("model_type") == vendors.Baichuan2Config.model_type:
        return vendors.Baichuan2Config.from_dict(stored)
    unknown = type("UnknownConfig", (PreTrainedConfig,), {"model_type": stored.get("model_type", "")})
    return unknown.from_dict(stored)  # type: ignore[attr-defined]


def _naming(cls: type[PreTrainedModel] | None, config: PreTrainedConfig, manifest: Manifest) -> Naming:
    if cls is None:
        if manifest.conversions:
            message = f"transformers has no class {config.architectures}, so the tensors keep their names in memory."
            warnings.warn(f"{message} For the source's, load the checkpoint and call save_pretrained.", stacklevel=4)
        return Naming()
    model = build_on_meta(cls, copy.deepcopy(config))
    set_used_conversions(model, conversions_by_key(model, manifest.conversions))
    return replace(Naming.of(model), stored_as=manifest.stored_as)
