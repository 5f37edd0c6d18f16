"""Reads a split checkpoint as if it held whole tensors, whatever layout saved it."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from oslo.checkpoint.manifest import Manifest, Part
from oslo.checkpoint.reader import Reader
from oslo.checkpoint.tensor_file import DTYPE_CODES
from oslo.checkpoint.weight_file import WeightFile
from oslo.compat.slices import Index, StoredTensor, selected_ranges


class SplitReader(Reader):
    """The model's tensors, under the names that they have in memory.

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
