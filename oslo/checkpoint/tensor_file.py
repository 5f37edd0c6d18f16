"""Writes safetensors files one tensor at a time. The library's own writer needs them all in memory at once."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor
from transformers.modeling_utils import str_to_torch_dtype

from oslo.checkpoint import checksums, pace
from oslo.checkpoint.folder import Save

DTYPES_BY_CODE = str_to_torch_dtype | {
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
}
DTYPE_CODES = {dtype: code for code, dtype in DTYPES_BY_CODE.items()}

MetaTensors = Mapping[str, Tensor]  # tensors on the meta device, in the order in which their values will come
MAX_SHARD_SIZE = "50GB"  # transformers' default


def outline_of(tensors: Mapping[str, tuple[tuple[int, ...], torch.dtype]]) -> dict[str, Tensor]:
    """Widest dtype first, so that each tensor starts at a multiple of its element's size."""
    ordered = sorted(tensors.items(), key=lambda item: -item[1][1].itemsize)
    return {name: torch.empty(shape, dtype=dtype, device="meta") for name, (shape, dtype) in ordered}


def write_tensors(path: Path, outline: MetaTensors, values: Iterator[Tensor], metadata: Mapping[str, str]) -> None:
    """Takes as many values as the outline has entries. The file is on the disk when this returns."""
    header: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    offset = 0
    for name, like in outline.items():
        span = [offset, offset := offset + like.nbytes]
        header[name] = {"dtype": DTYPE_CODES[like.dtype], "shape": list(like.shape), "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    try:
        with checksums.noting(path) as note, open(path, "xb") as file:
            head = memoryview(len(text).to_bytes(8, "little") + text)
            synced = 0
            for data in chain([head], (_bytes(name, next(values), like) for name, like in outline.items())):
                file.write(data)
                note(data)
                del data  # before the next tensor is made
                if file.tell() - synced >= pace.STRIDE:  # or the last sync would take as long as the model is large
                    synced = _sync(file)
            _sync(file)
    except OSError as error:
        if error.errno and not error.filename:  # a failed write does not say where
            error.filename = str(path)
        raise


def _sync(file: BinaryIO) -> int:
    """Returns how many bytes are on the disk."""
    file.flush()
    os.fsync(file.fileno())
    return file.tell()


def _bytes(name: str, value: Tensor, like: Tensor) -> memoryview:
    if (value.shape, value.dtype) != (like.shape, like.dtype):
        raise ValueError(f"{name} should be {like.dtype} {tuple(like.shape)}, not {value.dtype} {tuple(value.shape)}.")
    return value.cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def size_in_bytes(size: int | str, name: str = "max_shard_size") -> int:
    """From a number, or text such as "5GB" or "200MiB"."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([KMGT])(I?))?B?", str(size).strip().upper())
    if not found or not float(found[1]):
        raise ValueError(f'{name} must be a number of bytes, or a size such as "5GB", not {size!r}.')
    return int(float(found[1]) * (1024 if found[3] else 1000) ** " KMGT".index(found[2] or " "))


def write_merged(save: Save, outline: MetaTensors, values: Iterator[Tensor], max_shard_size: int | str) -> str:
    """Writes the weight files of a plain Hugging Face folder, and returns the name of the entry file."""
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
