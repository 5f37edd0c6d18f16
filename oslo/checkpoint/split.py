"""A split checkpoint: the manifest of which file holds which part of each tensor, and its reader.

docs/checkpoints.md has the format.
"""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import BaseModel, Field, StrictInt
from torch import Tensor

from oslo.checkpoint.reader import Reader, WeightFile
from oslo.checkpoint.tensor_file import DTYPE_CODES, DTYPES_BY_CODE
from oslo.checkpoint.versioned import read_versioned, reporting_damage
from oslo.compat.slices import Index, StoredTensor, selected_ranges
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


class SplitReader(Reader):
    """The model's whole tensors, under the names that they have in memory, whatever layout saved them.

    Attributes:
        carried: the tensors of the model's source that the model did not hold, under their names there.
    """

    def __init__(self, manifest_path: Path) -> None:
        super().__init__([])
        self.manifest = Manifest.read(manifest_path)
        self._manifest_path = manifest_path
        self.shapes = {name: parts[0].shard.shape for name, parts in self.manifest.tensors.items()}
        self.dtypes = {name: parts[0].dtype for name, parts in self.manifest.tensors.items()}
        self._part_files = {}
        for name, size in self.manifest.file_sizes.items():
            path = str(manifest_path.with_name(name))
            if not os.path.isfile(path):
                raise FileNotFoundError(f"{path} is missing. It is part of the split checkpoint {manifest_path}.")
            if (found := os.path.getsize(path)) != size:
                fault = "is truncated" if found < size else "does not belong to this checkpoint"
                raise OSError(f"{path} {fault}: it has {found} bytes, and {manifest_path.name} says {size}.")
            self._part_files[name] = WeightFile(path)
        self.files = list(self._part_files.values())
        self.carried = Reader([])
        if self.manifest.carried:
            with self._mapped(self.manifest.carried):
                self.carried = Reader([self._part_files[self.manifest.carried].path])

    @contextmanager
    def open(self, name: str) -> Iterator[StoredTensor]:
        yield _Assembled(self.manifest.tensors[name], self._open_part)

    @contextmanager
    def _mapped(self, name: str) -> Iterator[Any]:
        with self._part_files[name].mapped() as file:
            # Its name holds the save's id and the rank, so this finds another save's file, or another rank's.
            if (saved_as := (file.metadata() or {}).get("name")) != name:
                path = self._part_files[name].path
                raise OSError(f"{path} does not belong to this checkpoint: it was saved as {saved_as}.")
            yield file

    @contextmanager
    def _open_part(self, part: Part) -> Iterator[StoredTensor]:
        shard = part.shard
        with self._mapped(part.file) as file:
            stored = file.get_slice(shard.name)
            if (tuple(stored.get_shape()), stored.get_dtype()) != (shard.local_shape, DTYPE_CODES[part.dtype]):
                path = self._part_files[part.file].path
                raise OSError(f"{shard.name} in {path} does not match {self._manifest_path.name}.")
            yield stored


class _Assembled:
    """Gives a block of the whole tensor when it is sliced, from the parts that overlap that block."""

    def __init__(self, parts: list[Part], open_part: Callable[[Part], AbstractContextManager[StoredTensor]]) -> None:
        self._parts = parts
        self._open_part = open_part

    def __getitem__(self, index: Index) -> Tensor:
        shape, dim = self._parts[0].shard.shape, self._parts[0].shard.tensor.dim
        wanted = selected_ranges(index, shape)
        block = [slice(span.start, span.stop) for span in wanted]
        out = torch.empty([len(span) for span in wanted], dtype=self._parts[0].dtype, device="cpu")
        if not out.numel():
            return out
        for part in self._parts:
            if part.shard.tensor.ranges is None:
                with self._open_part(part) as stored:
                    out.copy_(stored[tuple(block) or ...])
                continue
            offset = 0  # of the span in the part
            for span in part.shard.tensor.ranges:
                start = max(span.start, wanted[dim].start)
                stop = min(span.stop, wanted[dim].stop)
                if start < stop:
                    block[dim] = slice(offset + start - span.start, offset + stop - span.start)
                    with self._open_part(part) as stored:
                        out.narrow(dim, start - wanted[dim].start, stop - start).copy_(stored[tuple(block)])
                offset += len(span)
        return out
