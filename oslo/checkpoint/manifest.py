"""The JSON file that says which file of a split checkpoint holds which part of each tensor: docs/checkpoints.md."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from oslo.checkpoint.tensor_file import DTYPE_CODES
from oslo.checkpoint.versioned import read_versioned
from oslo.distributed.shard import Partition, Shard

FORMAT, VERSION = "oslo-split", 1
_DTYPES = {code: dtype for dtype, code in DTYPE_CODES.items()}


@dataclass(frozen=True)
class Part:
    file: str
    shard: Shard
    dtype: torch.dtype


@dataclass(frozen=True)
class Manifest:
    file_sizes: dict[str, int]
    tensors: dict[str, list[Part]]  # whose parts hold each element once
    source_dtype: torch.dtype | None = None  # of the checkpoint that the model was first loaded from
    conversions: list[str] | None = None  # the keys of those that transformers applied to that checkpoint

    def write(self, path: Path) -> None:
        tensors = {
            name: {
                "shape": parts[0].shard.shape,
                "dtype": DTYPE_CODES[parts[0].dtype],
                "dim": _cut_of(parts[0].shard).dim,
                "parts": {part.file: _pairs(_cut_of(part.shard).ranges) for part in parts},
            }
            for name, parts in self.tensors.items()
        }
        rows = ",\n".join(f"  {json.dumps(name)}: {json.dumps(entry)}" for name, entry in tensors.items())
        fields: dict[str, Any] = {"format": FORMAT, "version": VERSION, "files": self.file_sizes}
        if self.source_dtype is not None:
            fields["source_dtype"] = DTYPE_CODES[self.source_dtype]
        if self.conversions is not None:
            fields["conversions"] = self.conversions
        head = json.dumps(fields, indent=1)
        path.write_text(f'{head[:-2]},\n "tensors": {{\n{rows}\n }}\n}}\n', encoding="utf-8")  # a line for each tensor

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        try:
            way_out = "Upgrade oslo, or run `oslo merge` with the release that saved it."
            stored = read_versioned(path, FORMAT, VERSION, way_out)
            sizes = {name: int(size) for name, size in stored["files"].items()}
            for name in sizes:
                if Path(name).name != name or not name.endswith(".safetensors"):
                    raise ValueError(f"{name!r} is not the name of a safetensors file in its folder")
            if not stored["tensors"]:
                raise ValueError("it lists no tensors")
            tensors = {name: _parts(name, entry, sizes) for name, entry in stored["tensors"].items()}
            source_dtype = _DTYPES[stored["source_dtype"]] if "source_dtype" in stored else None
            conversions = list(map(str, stored["conversions"])) if "conversions" in stored else None
            return cls(sizes, tensors, source_dtype, conversions)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError) as error:
            cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
            raise OSError(f"The manifest {path} is damaged or incomplete: {cause}.") from error


def _cut_of(shard: Shard) -> Partition:
    """What the tensor ranks and the expert ranks have left of the tensor. Both cut along the same dimension."""
    if not shard.is_expert:
        return shard.tensor
    ((dim, ranges),) = shard.ranges_by_dim().items()
    return Partition(dim, tuple(ranges))


def _pairs(ranges: tuple[range, ...] | None) -> list[list[int]] | None:
    return None if ranges is None else [[part.start, part.stop] for part in ranges]


def _parts(name: str, entry: dict[str, Any], files: dict[str, int]) -> list[Part]:
    shape = tuple(entry["shape"])
    dim = entry["dim"]
    parts = []
    if not all(type(number) is int and number >= 0 for number in (*shape, dim)) or dim >= max(len(shape), 1):
        raise ValueError(f"{name} has the shape {shape} and is split along dimension {dim}")
    for file, pairs in entry["parts"].items():
        if file not in files:
            raise ValueError(f"{name} is in {file}, which it does not list")
        ranges = None if pairs is None else tuple(range(start, stop) for start, stop in pairs)
        parts.append(Part(file, Shard(name, shape, tensor=Partition(dim, ranges)), _DTYPES[entry["dtype"]]))
    if [part.shard.tensor.ranges for part in parts] != [None]:
        spans = sorted((span.start, span.stop) for part in parts for span in part.shard.tensor.ranges or [range(-1, 0)])
        starts, stops = ([span[end] for span in spans] for end in (0, 1))
        if not parts or [*starts, shape[dim]] != [0, *stops]:
            raise ValueError(f"the parts of {name} do not cover it exactly once")
    return parts
