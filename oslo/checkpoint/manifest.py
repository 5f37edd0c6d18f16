"""The JSON file that says which file of a split checkpoint holds which part of each tensor: docs/checkpoints.md."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import torch
from pydantic import BaseModel, Field, StrictInt

from oslo.checkpoint.tensor_file import DTYPE_CODES, DTYPES_BY_CODE
from oslo.checkpoint.versioned import read_versioned, reporting_damage
from oslo.distributed.shard import Partition, Shard

FORMAT, VERSION = "oslo-split", 2
_Size = Annotated[StrictInt, Field(ge=0)]


class _TensorEntry(BaseModel):
    shape: tuple[_Size, ...]
    dtype: str  # as safetensors names it
    dim: _Size  # along which it is split
    parts: dict[str, list[tuple[_Size, _Size]] | None]  # each file's ranges, or None for the whole tensor


class _ManifestFile(BaseModel):
    """The file's fields but for its format and version. Later ones than `conversions` need version 2."""

    files: dict[str, int]
    conversions: list[str] | None = None
    stored_as: dict[str, tuple[str, ...]] = {}
    carried: str | None = None
    text_class: str | None = None
    tensors: dict[str, _TensorEntry] = Field(min_length=1)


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
        stored = _ManifestFile(
            files=self.file_sizes,
            conversions=self.conversions,
            stored_as=self.stored_as,
            carried=self.carried,
            text_class=self.text_class,
            tensors={name: _entry(parts) for name, parts in self.tensors.items()},
        ).model_dump(exclude_defaults=True)
        rows = ",\n".join(f"  {json.dumps(name)}: {json.dumps(entry)}" for name, entry in stored.pop("tensors").items())
        version = 1 if stored.keys() <= {"files", "conversions"} else VERSION
        head = json.dumps({"format": FORMAT, "version": version, **stored}, indent=1)
        path.write_text(f'{head[:-2]},\n "tensors": {{\n{rows}\n }}\n}}\n', encoding="utf-8")  # a line for each tensor

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        way_out = "Upgrade oslo, or run `oslo merge` with the release that saved it."
        with reporting_damage(path):
            stored = _ManifestFile(**read_versioned(path, FORMAT, VERSION, way_out))
            for name in stored.files:
                if Path(name).name != name or not name.endswith(".safetensors"):
                    raise ValueError(f"{name!r} is not the name of a safetensors file in its folder")
            if stored.carried not in (None, *stored.files):
                raise ValueError(f"it does not list {stored.carried!r}")
            tensors = {name: _parts(name, entry, stored.files) for name, entry in stored.tensors.items()}
        return cls(stored.files, tensors, stored.conversions, stored.stored_as, stored.carried, stored.text_class)


def _entry(parts: list[Part]) -> _TensorEntry:
    first = parts[0]
    ranges = {part.file: _pairs(_cut_of(part.shard).ranges) for part in parts}
    dtype = DTYPE_CODES[first.dtype]
    return _TensorEntry(shape=first.shard.shape, dtype=dtype, dim=_cut_of(first.shard).dim, parts=ranges)


def _cut_of(shard: Shard) -> Partition:
    """What the tensor ranks and the expert ranks have left of the tensor. Both cut along the same dimension."""
    if not shard.is_expert:
        return shard.tensor
    ((dim, ranges),) = shard.ranges_by_dim().items()
    return Partition(dim, tuple(ranges))


def _pairs(ranges: tuple[range, ...] | None) -> list[tuple[int, int]] | None:
    return None if ranges is None else [(part.start, part.stop) for part in ranges]


def _parts(name: str, entry: _TensorEntry, files: dict[str, int]) -> list[Part]:
    shape, dim = entry.shape, entry.dim
    parts = []
    if dim >= max(len(shape), 1):
        raise ValueError(f"{name} has the shape {shape} and is split along dimension {dim}")
    for file, pairs in entry.parts.items():
        if file not in files:
            raise ValueError(f"{name} is in {file}, which it does not list")
        ranges = None if pairs is None else tuple(range(start, stop) for start, stop in pairs)
        parts.append(Part(file, Shard(name, shape, tensor=Partition(dim, ranges)), DTYPES_BY_CODE[entry.dtype]))
    if [part.shard.tensor.ranges for part in parts] != [None]:
        spans = sorted((span.start, span.stop) for part in parts for span in part.shard.tensor.ranges or [range(-1, 0)])
        starts, stops = ([span[end] for span in spans] for end in (0, 1))
        if not parts or [*starts, shape[dim]] != [0, *stops]:
            raise ValueError(f"the parts of {name} do not cover it exactly once")
    return parts
