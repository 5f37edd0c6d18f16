"""The JSON file that says which file of a split checkpoint holds which part of each tensor: docs/checkpoints.md."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from oslo.checkpoint.tensor_file import DTYPE_CODES, DTYPES_BY_CODE
from oslo.checkpoint.versioned import read_versioned
from oslo.distributed.shard import Partition, Shard

FORMAT, VERSION = "oslo-split", 2


@dataclass(frozen=True)
class Part:
    file: str
    shard: Shard
    dtype: torch.dtype


@dataclass(frozen=True)
class Manifest:
    file_sizes: dict[str, int]
    tensors: dict[str, list[Part]]  # whose parts hold each element once
    conversions: list[str] | None = None  # the keys of those that transformers applied to the model's source
    stored_as: dict[str, tuple[str, ...]] = field(default_factory=dict)  # the source's names, where they differ
    carried: str | None = None  # the file with the source's tensors that the model does not hold
    text_class: str | None = None  # whose tensors these are, if only the config's language model was loaded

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
        added = {"stored_as": self.stored_as, "carried": self.carried, "text_class": self.text_class}
        added = {name: value for name, value in added.items() if value}
        fields: dict[str, Any] = {"format": FORMAT, "version": VERSION if added else 1, "files": self.file_sizes}
        if self.conversions is not None:
            fields["conversions"] = self.conversions
        fields |= added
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
            conversions = list(map(str, stored["conversions"])) if "conversions" in stored else None
            stored_as = {name: tuple(map(str, keys)) for name, keys in stored.get("stored_as", {}).items()}
            carried = stored.get("carried")
            if carried is not None and carried not in sizes:
                raise ValueError(f"it does not list {carried!r}")
            text_class = str(stored["text_class"]) if "text_class" in stored else None
            return cls(sizes, tensors, conversions, stored_as, carried, text_class)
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
        parts.append(Part(file, Shard(name, shape, tensor=Partition(dim, ranges)), DTYPES_BY_CODE[entry["dtype"]]))
    if [part.shard.tensor.ranges for part in parts] != [None]:
        spans = sorted((span.start, span.stop) for part in parts for span in part.shard.tensor.ranges or [range(-1, 0)])
        starts, stops = ([span[end] for span in spans] for end in (0, 1))
        if not parts or [*starts, shape[dim]] != [0, *stops]:
            raise ValueError(f"the parts of {name} do not cover it exactly once")
    return parts
