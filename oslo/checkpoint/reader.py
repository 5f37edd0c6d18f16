"""Reads parts of the tensors in a Hugging Face checkpoint's weight files."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor


class Reader:
    """The tensors of a checkpoint, by name. Files are memory-mapped, so only the parts asked for are read."""

    def __init__(self, paths: list[str]) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._paths: dict[str, str] = {}
        self._unpickled: dict[str, Tensor] = {}
        for path in paths:
            try:
                shapes = self._list(path)
            except (SafetensorError, RuntimeError, EOFError) as error:
                raise OSError(f"The weight file {path} is damaged or incomplete: {error}") from error
            self.shapes |= shapes
            self._paths |= dict.fromkeys(shapes, path)

    def _list(self, path: str) -> dict[str, tuple[int, ...]]:
        if path.endswith(".safetensors"):
            with safe_open(path, "pt") as file:
                return {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
        # Files from before torch 1.6 are not zip files, and can only be read whole.
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        self._unpickled |= tensors
        return {name: tuple(tensor.shape) for name, tensor in tensors.items()}

    @contextmanager
    def open(self, name: str) -> Iterator[Any]:
        """Yields an object that gives a tensor when it is sliced."""
        if name in self._unpickled:
            yield self._unpickled[name]
        else:
            # Mapped for one tensor at a time, so that the pages already copied stop counting as this process's.
            with safe_open(self._paths[name], "pt") as file:
                yield file.get_slice(name)

    def dtype(self) -> torch.dtype:
        """Of the first floating-point tensor."""
        for name, shape in self.shapes.items():
            with self.open(name) as tensor:
                if shape and tensor[:1].is_floating_point():
                    return tensor[:1].dtype
        return torch.get_default_dtype()

    def blocks_of_rows(self, name: str) -> Iterator[Tensor]:
        with self.open(name) as tensor:
            for start in range(0, self.shapes[name][0], 1024):
                yield tensor[start : min(start + 1024, self.shapes[name][0])]

    def are_equal(self, one: str, other: str) -> bool:
        pairs = zip(self.blocks_of_rows(one), self.blocks_of_rows(other), strict=True)
        return self.shapes[one] == self.shapes[other] and all(torch.equal(a, b) for a, b in pairs)
