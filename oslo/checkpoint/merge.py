"""Turns a split checkpoint into the folder that a merged save would have written, without loading the model."""

import copy
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import CONFIG_MAPPING, GenerationConfig, PreTrainedConfig
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME

from oslo import vendors
from oslo.checkpoint import preprocessors
from oslo.checkpoint.dtypes import dtype_name, dtypes_when_loaded, rounds, with_dtype
from oslo.checkpoint.folder import Names, Save, current, live_entry
from oslo.checkpoint.generation import stop_at_end_token, write_generation_config
from oslo.checkpoint.merged_files import MAX_SHARD_SIZE, size_in_bytes, write_merged
from oslo.checkpoint.published import Naming, Publisher, conversions_by_key
from oslo.checkpoint.source import read_tokenizer, refuse_old_split_files
from oslo.checkpoint.split_reader import SplitReader
from oslo.checkpoint.tensor_file import outline_of
from oslo.compat.transformers_private import build_on_meta, set_used_conversions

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
        dtype: by default the checkpoint's own. A trainer's checkpoint gets that of the model which the run began with.

    Returns:
        The names of the files written.
    """
    max_shard_size = size_in_bytes(max_shard_size)
    names = Names(variant)
    reader = _open(source, names)
    tensors = outline_of({name: (shape, reader.dtypes[name]) for name, shape in reader.shapes.items()})
    config_file, generation_file = (current(source, names, file) for file in (CONFIG_NAME, GENERATION_CONFIG_NAME))
    files = preprocessors.read_files(source)
    files[CONFIG_NAME] = config_file.read_bytes()
    if generation_file.is_file():
        files[GENERATION_CONFIG_NAME] = generation_file.read_bytes()
    config = _parse_config(config_file)
    cls = _model_class(config)

    is_of_trainer = current(source, names, _TRAINER_STATE).is_file()
    if is_of_trainer and target.resolve() == source.resolve() and not dtype:
        dtype = config.dtype  # these weights replace the checkpoint's, so they must not be rounded
    if is_of_trainer and not dtype:
        dtype = reader.source_dtype
        if dtype and config.dtype and rounds(config.dtype, dtype):
            message = f"The weights are rounded to {dtype_name(dtype)}, the source's dtype. --dtype fp32 keeps them."
            warnings.warn(message, stacklevel=2)
    dtypes = {}
    if dtype and dtype != config.dtype:
        dtypes = dtypes_when_loaded(cls, config, dtype, tensors)
        config = with_dtype(config, dtype)
    publisher = Publisher(tensors, _naming(cls, config, reader), config, dtypes)

    def whole(name: str) -> Tensor:
        with reader.open(name) as stored:
            return stored[...]

    save = Save.begin(target, names)
    try:
        preprocessors.write_files(files, save.path)
        tokenizer = read_tokenizer(str(source), {}) if is_of_trainer else None
        if tokenizer is not None and generation_file.is_file():
            generation_config = GenerationConfig.from_pretrained(save.path)
            stop_at_end_token(config, generation_config, tokenizer.eos_token_id)
            write_generation_config(generation_config, save.path)
        if dtypes or tokenizer is not None:
            config.save_pretrained(save.path)
        values = publisher.convert(map(whole, publisher.inputs))
        written = save.commit(write_merged(save, publisher.outline, values, max_shard_size))
    finally:
        save.close()
    preprocessors.remove_earlier_tokenizer(target, written)
    return written


def _open(source: Path, names: Names) -> SplitReader:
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


def _model_class(config: PreTrainedConfig) -> Any:
    """None for a class of the user's own."""
    names = config.architectures or []
    return vendors.model_class(config) or (getattr(transformers, names[0], None) if names else None)


def _naming(cls: Any, config: PreTrainedConfig, reader: SplitReader) -> Naming:
    if cls is None:
        if reader.conversions:
            message = f"transformers has no class {config.architectures}, so the tensors keep their names in memory."
            warnings.warn(f"{message} For the source's, load the checkpoint and call save_pretrained.", stacklevel=3)
        return Naming()
    model = build_on_meta(cls, copy.deepcopy(config))
    set_used_conversions(model, conversions_by_key(model, reader.conversions))
    return Naming.of(model)
