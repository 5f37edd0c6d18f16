"""Writes a plain Hugging Face folder, with one whole tensor in memory at a time."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from torch import Tensor
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME

from oslo.checkpoint.folder import Names, Save, current, live_entry
from oslo.checkpoint.source import refuse_old_split_files
from oslo.checkpoint.split_reader import SplitReader
from oslo.checkpoint.tensor_file import Outline, outline_of, write_tensors

MAX_SHARD_SIZE = "50GB"  # transformers' default
_TOKENIZER_FILES = ("tokenizer*", "vocab*", "merges.txt", "*tokens*.json", "chat_template*", "*.model")


def size_in_bytes(size: int | str, name: str = "max_shard_size") -> int:
    """From a number, or text such as "5GB" or "200MiB"."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([KMGT])(I?))?B?", str(size).strip().upper())
    if not found or not float(found[1]):
        raise ValueError(f'{name} must be a number of bytes, or a size such as "5GB", not {size!r}.')
    return int(float(found[1]) * (1024 if found[3] else 1000) ** " KMGT".index(found[2] or " "))


def write_merged(save: Save, outline: Outline, values: Iterator[Tensor], max_shard_size: int | str) -> str:
    """Returns the name of the entry file."""
    files: list[dict[str, Tensor]] = []
    limit, room = size_in_bytes(max_shard_size), -1
    for name, like in outline.items():
        if like.nbytes > room:
            files.append({})
            room = limit
        files[-1][name] = like
        room -= like.nbytes
    if len(files) == 1:
        write_tensors(save.path / save.names.merged, outline, values, {})
        return save.names.merged

    weight_map: dict[str, str] = {}
    for number, tensors in enumerate(files, 1):
        file = f"{save.names.merged.removesuffix('.safetensors')}-{number:05}-of-{len(files):05}.safetensors"
        write_tensors(save.path / file, tensors, values, {})
        weight_map |= dict.fromkeys(tensors, file)
    metadata = {
        "total_parameters": sum(like.numel() for like in outline.values()),
        "total_size": sum(like.nbytes for like in outline.values()),
    }
    index = json.dumps({"metadata": metadata, "weight_map": weight_map}, indent=2, sort_keys=True)
    (save.path / save.names.index).write_text(index + "\n", encoding="utf-8")
    return save.names.index


def merge_folder(
    source: Path, target: Path, max_shard_size: int | str = MAX_SHARD_SIZE, variant: str | None = None
) -> list[str]:
    """Turns a split checkpoint into a plain one, with the tokenizer that lies beside it. Returns the files written."""
    names = Names(variant)
    refuse_old_split_files(str(source))
    entry = live_entry(source, names)
    if not source.is_dir():
        raise NotADirectoryError(f"{source} is not a folder.")
    if entry != names.manifest:
        reason = f"it is merged already, as {entry}" if entry else f"it has no {names.manifest}"
        raise FileNotFoundError(f"{source} is not a split checkpoint: {reason}.")
    reader = SplitReader(source / entry)
    outline = outline_of({name: (shape, reader.dtypes[name]) for name, shape in reader.shapes.items()})
    config, generation_config = (current(source, names, file) for file in (CONFIG_NAME, GENERATION_CONFIG_NAME))
    optional = {generation_config, *(path for pattern in _TOKENIZER_FILES for path in source.glob(pattern))}

    def whole(name: str) -> Tensor:
        with reader.open(name) as stored:
            return stored[...]

    copied = {path.name: path.read_bytes() for path in (config, *filter(Path.is_file, optional))}
    save = Save.begin(target, names)
    try:
        for name, content in copied.items():
            (save.path / name).write_bytes(content)
        return save.commit(write_merged(save, outline, map(whole, outline), max_shard_size))
    finally:
        save.close()
