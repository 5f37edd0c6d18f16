"""Reads parts of the tensors in a Hugging Face checkpoint's weight files."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from oslo.checkpoint.tensor_file import outline_of
from oslo.checkpoint.weight_file import WeightFile
from oslo.compat.slices import StoredTensor

_ROWS_AT_ONCE = 1024


def is_ordinary(dtype: torch.dtype) -> bool:
    """Whether a model can be in this dtype."""
    return dtype.is_floating_point and dtype.itemsize > 1


class Reader:
    """The tensors of a checkpoint, by name. A subclass may show another reader's under other names or shapes.

    Attributes:
        dtypes: those in which the tensors are stored.
        files: all that it reads from.
    """

    def __init__(self, paths: list[str]) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, torch.dtype] = {}
        self.files = [WeightFile(path) for path in paths]
        self._file_of: dict[str, WeightFile] = {}
        for file in self.files:
            for name, (shape, dtype) in file.listing().items():
                self.shapes[name], self.dtypes[name], self._file_of[name] = shape, dtype, file

    def open(self, name: str) -> AbstractContextManager[StoredTensor]:
        return self._file_of[name].open(name)

    def files_of(self, names: Collection[str]) -> list[WeightFile]:
        """Those that reading these tensors may need."""
        if self._file_of:
            return list(dict.fromkeys(self._file_of[name] for name in names))
        return self.files if names else []

    def whole(self, name: str) -> Tensor:
        with self.open(name) as stored:
            return stored[...]

    def outline(self, name: str) -> Tensor:
        """A tensor like the stored one, on the meta device."""
        return torch.empty(self.shapes[name], dtype=self.dtypes[name], device="meta")

    def outlines(self) -> dict[str, Tensor]:
        """All of them, in the order in which a file takes them."""
        return outline_of({name: (shape, self.dtypes[name]) for name, shape in self.shapes.items()})

    def dtype(self, otherwise: torch.dtype = torch.float32) -> torch.dtype:
        """Of the first tensor that has 16 or more bits of floating point."""
        return next(filter(is_ordinary, self.dtypes.values()), otherwise)

    def blocks_of_rows(self, name: str) -> Iterator[Tensor]:
        rows = self.shapes[name][0]
        with self.open(name) as tensor:
            for start in range(0, rows, _ROWS_AT_ONCE):
                yield tensor[start : min(start + _ROWS_AT_ONCE, rows)]

    def are_equal(self, one: str, other: str) -> bool:
        pairs = zip(self.blocks_of_rows(one), self.blocks_of_rows(other), strict=True)
        return self.shapes[one] == self.shapes[other] and all(torch.equal(a, b) for a, b in pairs)


class Selection(Reader):
    """Some of another reader's tensors."""

    def __init__(self, reader: Reader, names: Iterable[str]) -> None:
        super().__init__([])
        self._reader = reader
        self.shapes = {name: reader.shapes[name] for name in names}
        self.dtypes = {name: reader.dtypes[name] for name in self.shapes}
        self.files = reader.files_of(self.shapes)

    def open(self, name: str) -> AbstractContextManager[StoredTensor]:
        return self._reader.open(name)

    def whole(self, name: str) -> Tensor:
        return super().whole(name).to(self.dtypes[name])  # a quantized tensor is read in fp32
