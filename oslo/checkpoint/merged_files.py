"""Writes the weight files of a plain Hugging Face folder, with one tensor in memory at a time."""

import json
import re
from collections.abc import Iterator

from torch import Tensor

from oslo.checkpoint.folder import Save
from oslo.checkpoint.tensor_file import MetaTensors, write_tensors

MAX_SHARD_SIZE = "50GB"  # transformers' default


def size_in_bytes(size: int | str, name: str = "max_shard_size") -> int:
    """From a number, or text such as "5GB" or "200MiB"."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([KMGT])(I?))?B?", str(size).strip().upper())
    if not found or not float(found[1]):
        raise ValueError(f'{name} must be a number of bytes, or a size such as "5GB", not {size!r}.')
    return int(float(found[1]) * (1024 if found[3] else 1000) ** " KMGT".index(found[2] or " "))


def write_merged(save: Save, outline: MetaTensors, values: Iterator[Tensor], max_shard_size: int | str) -> str:
    """Returns the name of the entry file."""
    files: list[dict[str, Tensor]] = []
    limit = size_in_bytes(max_shard_size)
    room = -1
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
