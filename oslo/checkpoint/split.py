"""A split checkpoint: the manifest of which file holds which part of each tensor, and its reader.

docs/checkpoints.md has the format.
"""

import json
import os
from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Self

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


class TensorEntry(BaseModel):
    """One tensor, whose parts hold each element once."""

    shape: tuple[_Size, ...]
    dtype: str  # as safetensors names it
    dim: _Size  # along which it is split
    parts: dict[str, list[tuple[_Size, _Size]] | None]  # each file's ranges, or None for the whole tensor

    @classmethod
    def of(cls, shards: dict[str, Shard], dtype: torch.dtype) -> Self:
        """`shards` are by the file that holds each."""
        first = next(iter(shards.values()))
        parts = {file: _pairs(_cut_of(shard).ranges) for file, shard in shards.items()}
        return cls(shape=first.shape, dtype=DTYPE_CODES[dtype], dim=_cut_of(first).dim, parts=parts)

    def part_shape(self, file: str) -> tuple[int, ...]:
        shape = list(self.shape)
        if (spans := self.parts[file]) is not None:
            shape[self.dim] = sum(stop - start for start, stop in spans)
        return tuple(shape)

    def check(self, name: str, files: Container[str]) -> None:
        if self.dim >= max(len(self.shape), 1):
            raise ValueError(f"{name} has the shape {self.shape} and is split along dimension {self.dim}")
        if self.dtype not in DTYPES_BY_CODE:
            raise KeyError(self.dtype)
        if unlisted := [file for file in self.parts if file not in files]:
            raise ValueError(f"{name} is in {unlisted[0]}, which it does not list")
        if list(self.parts.values()) != [None]:
            spans = sorted(span for part in self.parts.values() for span in part or [(-1, 0)])
            starts, stops = ([span[end] for span in spans] for end in (0, 1))
            if not self.parts or [*starts, self.shape[self.dim]] != [0, *stops]:
                raise ValueError(f"the parts of {name} do not cover it exactly once")


class Manifest(BaseModel):
    """The file's fields but for its format and version. Later ones than `conversions` need version 2."""

    file_sizes: dict[str, int] = Field(alias="files")
    conversions: list[str] | None = None  # the keys of those that transformers applied to the model's source
    stored_as: dict[str, tuple[str, ...]] = {}  # the source's names, where they differ
    carried: str | None = None  # the file with the source's tensors that the model does not hold
    text_class: str | None = None  # whose tensors these are, if only the config's language model was loaded
    tensors: dict[str, TensorEntry] = Field(min_length=1)

    def write(self, path: Path) -> None:
        stored = self.model_dump(by_alias=True, exclude_defaults=True)
        rows = ",\n".join(f"  {json.dumps(name)}: {json.dumps(entry)}" for name, entry in stored.pop("tensors").items())
        version = 1 if stored.keys() <= {"files", "conversions"} else VERSION
        head = json.dumps({"format": FORMAT, "version": version, **stored}, indent=1)
        path.write_text(f'{head[:-2]},\n "tensors": {{\n{rows}\n }}\n}}\n', encoding="utf-8")  # a line for each tensor

    @classmethod
    def read(cls, path: Path) -> Self:
        way_out = "Upgrade oslo, or run `oslo merge` with the release that saved it."
        with reporting_damage(path):
            manifest = cls(**read_versioned(path, FORMAT, VERSION, way_out))
            for name in manifest.file_sizes:
                if Path(name).name != name or not name.endswith(".safetensors"):
                    raise ValueError(f"{name!r} is not the name of a safetensors file in its folder")
            if manifest.carried not in (None, *manifest.file_sizes):
                raise ValueError(f"it does not list {manifest.carried!r}")
            for name, entry in manifest.tensors.items():
                entry.check(name, manifest.file_sizes)
        return manifest


def _cut_of(shard: Shard) -> Partition:
    """What the tensor ranks and the expert ranks have left of the tensor. Both cut along the same dimension."""
    if not shard.is_expert:
        return shard.tensor
    ((dim, ranges),) = shard.ranges_by_dim().items()
    return Partition(dim, tuple(ranges))


def _pairs(ranges: tuple[range, ...] | None) -> list[tuple[int, int]] | None:
    return None if ranges is None else [(part.start, part.stop) for part in ranges]


class SplitReader(Reader):
    """The model's whole tensors, under the names that they have in memory, whatever layout saved them.

    Attributes:
        carried: the tensors of the model's source that the model did not hold, under their names there.
    """

    def __init__(self, manifest_path: Path) -> None:
        super().__init__([])
        self.manifest = Manifest.read(manifest_path)
        self._manifest_path = manifest_path
        self.shapes = {name: entry.shape for name, entry in self.manifest.tensors.items()}
        self.dtypes = {name: DTYPES_BY_CODE[entry.dtype] for name, entry in self.manifest.tensors.items()}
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
        yield _Assembled(self.manifest.tensors[name], partial(self._open_part, name))

    @contextmanager
    def _mapped(self, name: str) -> Iterator[Any]:
        with self._part_files[name].mapped() as file:
            # Its name holds the save's id and the rank, so this finds another save's file, or another rank's.
            if (saved_as := (file.metadata() or {}).get("name")) != name:
                path = self._part_files[name].path
                raise OSError(f"{path} does not belong to this checkpoint: it was saved as {saved_as}.")
            yield file

    @contextmanager
    def _open_part(self, name: str, file: str) -> Iterator[StoredTensor]:
        entry = self.manifest.tensors[name]
        with self._mapped(file) as tensors:
            stored = tensors.get_slice(name)
            if (tuple(stored.get_shape()), stored.get_dtype()) != (entry.part_shape(file), entry.dtype):
                raise OSError(f"{name} in {self._part_files[file].path} does not match {self._manifest_path.name}.")
            yield stored


@dataclass
class _Assembled:
    """Gives a block of the whole tensor when it is sliced, from the parts that overlap that block."""

    entry: TensorEntry
    open_part: Callable[[str], AbstractContextManager[StoredTensor]]  # takes a file's name

    def __getitem__(self, index: Index) -> Tensor:
        dim = self.entry.dim
        wanted = selected_ranges(index, self.entry.shape)
        block = [slice(span.start, span.stop) for span in wanted]
        out = torch.empty([len(span) for span in wanted], dtype=DTYPES_BY_CODE[self.entry.dtype], device="cpu")
        if not out.numel():
            return out
        for file, spans in self.entry.parts.items():
            if spans is None:
                with self.open_part(file) as stored:
                    return out.copy_(stored[tuple(block) or ...])
            offset = 0  # of the span in the part
            for first, end in spans:
                start, stop = max(first, wanted[dim].start), min(end, wanted[dim].stop)
                if start < stop:
                    block[dim] = slice(offset + start - first, offset + stop - first)
                    with self.open_part(file) as stored:
                        out.narrow(dim, start - wanted[dim].start, stop - start).copy_(stored[tuple(block)])
                offset += end - first
        return out
