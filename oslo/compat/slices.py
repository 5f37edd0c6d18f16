"""Reads the indices that transformers and safetensors give to a stored tensor: `...`, a slice, or a tuple of slices."""

from collections.abc import Sequence
from types import EllipsisType
from typing import Protocol

from torch import Tensor

SliceIndex = EllipsisType | slice | tuple[slice, ...]


class StoredTensor(Protocol):
    """Reads the part that it is sliced to, and no more."""

    def __getitem__(self, index: SliceIndex, /) -> Tensor: ...


def slices_in(index: SliceIndex) -> tuple[slice, ...]:
    """The slices of the leading dimensions. The dimensions after them are taken whole."""
    if index is ...:
        return ()
    return index if isinstance(index, tuple) else (index,)


def selected_ranges(index: SliceIndex, shape: Sequence[int]) -> list[range]:
    """The range that the index selects along each dimension."""
    slices = list(slices_in(index))
    slices += [slice(None)] * (len(shape) - len(slices))
    return [range(size)[part] for size, part in zip(shape, slices, strict=True)]


def overlaps(lengths: Sequence[int], wanted: range) -> list[tuple[int, range]]:
    """For runs of these lengths that lie end to end: the number of each that `wanted` meets, and the part of it."""
    found = []
    offset = 0
    for number, length in enumerate(lengths):
        if part := range(max(wanted.start - offset, 0), min(wanted.stop - offset, length)):
            found.append((number, part))
        offset += length
    return found
