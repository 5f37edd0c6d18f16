"""Reads parts of the tensors in a Hugging Face checkpoint's weight files."""

import os
import pickle
import weakref
import zipfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from oslo.checkpoint.tensor_file import DTYPES_BY_CODE, outline_of
from oslo.compat.slices import StoredTensor

Listing = dict[str, tuple[tuple[int, ...], torch.dtype]]  # each tensor's shape and dtype
_ROWS_AT_ONCE = 1024


def _stamp(file: str | int) -> tuple[int, int] | None:
    """What tells this file from one that has taken its place. None if there is no file."""
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


class WeightFile:
    """One safetensors or pickled file, which stays the same file for as long as it is read.

    It is memory-mapped, so only the parts asked for are read.
    """

    def __init__(self, path: str) -> None:
        self.path = os.path.abspath(path)
        self._is_safetensors = self.path.endswith(".safetensors")
        self._stamp = _stamp(path)
        self._descriptor: int | None = None
        self._unpickled: dict[str, Tensor] | None = None
        if self._stamp is None:
            raise FileNotFoundError(f"The weight file {path} is missing.")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_descriptor": None, "_unpickled": None}

    def hold(self) -> None:
        """Keeps it open, so that it can still be read once it has been deleted or replaced."""
        if self._descriptor is None:
            self._descriptor = os.open(self._readable_path(), os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)

    def release_memory(self) -> None:
        self._unpickled = None

    def check(self) -> None:
        """Raises OSError if it can no longer be read."""
        self._readable_path()

    def _readable_path(self) -> str:
        if _stamp(self.path) == self._stamp:
            return self.path
        if self._descriptor is not None and _stamp(self._descriptor) == self._stamp:
            return f"/dev/fd/{self._descriptor}"
        raise OSError(f"{self.path} has been changed or removed since it was opened.")

    def listing(self) -> Listing:
        if not self._is_safetensors:
            return {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in self._tensors().items()}
        with self.mapped() as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            if unknown := {stored.get_dtype() for stored in slices.values()} - DTYPES_BY_CODE.keys():
                raise ValueError(f"{self.path} has tensors of the dtype {min(unknown)}, which oslo does not read.")
            return {name: (tuple(one.get_shape()), DTYPES_BY_CODE[one.get_dtype()]) for name, one in slices.items()}

    @contextmanager
    def open(self, name: str) -> Iterator[StoredTensor]:
        if self._is_safetensors:
            # Mapped for one tensor at a time, so that the pages already copied stop counting as this process's.
            with self.mapped() as file:
                yield file.get_slice(name)
        else:
            yield self._tensors()[name]

    @contextmanager
    def mapped(self) -> Iterator[Any]:
        """The file as safetensors opens it."""
        try:
            with safe_open(self._readable_path(), "pt") as file:
                yield file
        except SafetensorError as error:
            raise self._damaged(error) from error

    def _tensors(self) -> dict[str, Tensor]:
        if self._unpickled is None:
            path = self._readable_path()
            try:
                # Files from before torch 1.6 are not zip files, and can only be read whole.
                self._unpickled = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
            except (RuntimeError, EOFError, pickle.UnpicklingError) as error:
                raise self._damaged(error) from error
        return self._unpickled

    def _damaged(self, error: Exception) -> OSError:
        return OSError(f"The weight file {self.path} is damaged or incomplete: {error}")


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
