"""A split checkpoint: the manifest of which file holds which part of each tensor, and its reader.

docs/checkpoints.md has the format.
"""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Generic, Self, TypeVar

import torch
from pydantic import BaseModel, Field, StrictInt
from torch import Tensor

from oslo.checkpoint.reader import Reader, WeightFile
from oslo.checkpoint.tensor_file import DTYPE_CODES, DTYPES_BY_CODE
from oslo.checkpoint.versioned import read_versioned, reporting_damage
from oslo.compat.slices import SliceIndex, StoredTensor, selected_ranges
from oslo.distributed.shard import Partition, Shard

FORMAT, VERSION = "oslo-split", 3
_Size = Annotated[StrictInt, Field(ge=0)]
_Spans = list[tuple[_Size, _Size]]  # each is [start, stop)
Holder = TypeVar("Holder")


@dataclass(frozen=True)
class Holders(Generic[Holder]):
    """Those who have the parts of one tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    shards: dict[Holder, Shard]


def holders_by_name(listings: Mapping[Holder, list[tuple[Shard, torch.dtype]]]) -> dict[str, Holders[Holder]]:
    """Takes what each holder has."""
    found: dict[str, Holders[Holder]] = {}
    for holder, listing in listings.items():
        for shard, dtype in listing:
            holders = found.setdefault(shard.name, Holders(shard.shape, dtype, {}))
            if holders.dtype != dtype:
                raise ValueError(f"The ranks hold {shard.name} in different dtypes. Cast it on every rank.")
            holders.shards[holder] = shard
    return found


class TensorEntry(BaseModel):
    """One tensor, whose parts hold each element once."""

    shape: tuple[_Size, ...]
    dtype: str  # as safetensors names it
    dim: _Size  # along which it is split
    parts: dict[str, _Spans | None]  # each file's ranges, or None for the whole tensor
    rows: dict[str, _Spans] = {}  # each file's ranges along dimension 0, if that is split as well as `dim`

    @classmethod
    def of(cls, shards: dict[str, Shard], dtype: torch.dtype) -> Self:
        """`shards` are by the file that holds each."""
        first = next(iter(shards.values()))
        dim = max(first.ranges_by_dim(), default=0)
        cuts = {
            file: {axis: [(part.start, part.stop) for part in ranges] for axis, ranges in shard.ranges_by_dim().items()}
            for file, shard in shards.items()
        }
        parts = {file: cut.get(dim) for file, cut in cuts.items()}
        rows = {file: cut[0] for file, cut in cuts.items() if len(cut) > 1}
        return cls(shape=first.shape, dtype=DTYPE_CODES[dtype], dim=dim, parts=parts, rows=rows)

    def part(self, file: str) -> Shard:
        """The record of what that file holds."""
        spans, rows = self.parts[file], self.rows.get(file)
        return Shard("", self.shape, tensor=Partition(self.dim, _ranges(spans)), data=Partition(0, _ranges(rows)))

    def check(self, name: str, files: Container[str]) -> None:
        if self.dim >= max(len(self.shape), 1):
            raise ValueError(f"{name} has the shape {self.shape} and is split along dimension {self.dim}")
        if self.dtype not in DTYPES_BY_CODE:
            raise KeyError(self.dtype)
        if unlisted := [file for file in self.parts if file not in files]:
            raise ValueError(f"{name} is in {unlisted[0]}, which it does not list")
        if (list(self.parts.values()) != [None] or self.rows) and not self._covers_once():
            raise ValueError(f"the parts of {name} do not cover it exactly once")

    def _covers_once(self) -> bool:
        if not self.parts or None in self.parts.values():
            return False
        if not self.rows:
            return _tile(self.parts.values(), self.shape[self.dim])
        if self.dim == 0 or self.rows.keys() != self.parts.keys():
            return False
        rows_by_spans = defaultdict(list)
        for file, spans in self.parts.items():
            if spans:
                rows_by_spans[tuple(spans)].append(self.rows[file])
        are_rows_whole = all(_tile(rows, self.shape[0]) for rows in rows_by_spans.values())
        return are_rows_whole and _tile(rows_by_spans, self.shape[self.dim])


def _tile(parts: Iterable[Sequence[tuple[int, int]] | None], size: int) -> bool:
    """Whether the parts' spans hold each index below `size` once."""
    spans = sorted(span for part in parts for span in part or ())
    return [*(start for start, _ in spans), size] == [0, *(stop for _, stop in spans)]


def _ranges(spans: _Spans | None) -> tuple[range, ...] | None:
    return None if spans is None else tuple(range(*span) for span in spans)


class Manifest(BaseModel):
    """The file's fields but for its format and version. Those after `conversions` need version 2, and `rows` 3."""

    file_sizes: dict[str, int] = Field(alias="files")
    conversions: list[str] | None = None  # the keys of those that transformers applied to the model's source
    stored_as: dict[str, tuple[str, ...]] = {}  # the source's names, where they differ
    carried: str | None = None  # the file with the source's tensors that the model does not hold
    text_class: str | None = None  # whose tensors these are, if only the config's language model was loaded
    tensors: dict[str, TensorEntry] = Field(min_length=1)

    def write(self, path: Path) -> None:
        stored = self.model_dump(by_alias=True, exclude_defaults=True)
        rows = ",\n".join(f"  {json.dumps(name)}: {json.dumps(entry)}" for name, entry in stored.pop("tensors").items())
        version = 1 if stored.keys() <= {"files", "conversions"} else 2
        if any(entry.rows for entry in self.tensors.values()):
            version = 3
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
            if (tuple(stored.get_shape()), stored.get_dtype()) != (entry.part(file).local_shape, entry.dtype):
                raise OSError(f"{name} in {self._part_files[file].path} does not match {self._manifest_path.name}.")
            yield stored


@dataclass
class _Assembled:
    """Gives a block of the whole tensor when it is sliced, from the parts that overlap that block."""

    entry: TensorEntry
    open_part: Callable[[str], AbstractContextManager[StoredTensor]]  # takes a file's name

    def __getitem__(self, index: SliceIndex) -> Tensor:
        wanted = selected_ranges(index, self.entry.shape)
        out = torch.empty([len(span) for span in wanted], dtype=DTYPES_BY_CODE[self.entry.dtype], device="cpu")
        for file in self.entry.parts:
            held = self.entry.part(file).ranges_by_dim()
            by_dim = [_overlaps(span, held.get(dim, [range(self.entry.shape[dim])])) for dim, span in enumerate(wanted)]
            for block in product(*by_dim):
                in_part, in_out = (tuple(pair[side] for pair in block) for side in (0, 1))
                with self.open_part(file) as stored:
                    out[in_out] = stored[in_part or ...]
        return out


def _overlaps(wanted: range, held: list[range]) -> list[tuple[slice, slice]]:
    """For each of the held ranges, which lie end to end, where the wanted indices are in the part and in the result."""
    found = []
    offset = 0  # of the range in the part
    for span in held:
        start, stop = max(span.start, wanted.start), min(span.stop, wanted.stop)
        if start < stop:
            in_part = slice(offset + start - span.start, offset + stop - span.start)
            found.append((in_part, slice(start - wanted.start, stop - wanted.start)))
        offset += len(span)
    return found
