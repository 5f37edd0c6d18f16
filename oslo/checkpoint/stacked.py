"""transformers' commonest conversions, done on the part of a tensor that is asked for: stacking and transposing."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor
from transformers.core_model_loading import Concatenate, MergeModulelist, Transpose, WeightConverter

from oslo.checkpoint.reader import Reader
from oslo.compat.slices import SliceIndex, StoredTensor, overlaps, selected_ranges


@dataclass(frozen=True)
class Assembly:
    """How a stack of matrices, (experts, rows, columns), is put together from stored tensors.

    Attributes:
        keys: the tensors whose rows, end to end, are the stack's. One that is stored as a stack is alone.
        is_transposed: whether that one has its last two dimensions the other way round.
    """

    keys: tuple[str, ...]
    is_transposed: bool = False


def assembly_of(
    converter: WeightConverter, sources: list[tuple[str, str]], stored: Reader, shape: tuple[int, ...]
) -> Assembly | None:
    """None for any other conversion. Each source is a name, in the experts' order, with the pattern that it matched."""
    dimensions = {len(stored.shapes[key]) for key, _ in sources}
    match converter.operations:
        case [MergeModulelist(dim=0)] | [MergeModulelist(dim=0), Concatenate(dim=1)] if dimensions == {2}:
            lists = [[key for key, own in sources if own == pattern] for pattern in converter.source_patterns]
            return Assembly(tuple(key for of_expert in zip(*filter(None, lists), strict=True) for key in of_expert))
        case [Transpose(dim0=1, dim1=2) as transpose] if dimensions == {3} and len(sources) == 1:
            key = sources[0][0]
            return Assembly((key,), not transpose.check_dims or stored.shapes[key] != shape)
    return None


@dataclass(frozen=True)
class Stacked:
    """Stored matrices as one tensor, (experts, rows, columns). Slicing it reads only those experts' rows."""

    reader: Reader
    keys: Sequence[str]
    shape: tuple[int, ...]

    def __getitem__(self, index: SliceIndex) -> Tensor:
        experts, rows, columns = selected_ranges(index, self.shape)
        count = len(self.keys) // self.shape[0]  # for each expert
        parts = []
        for expert in experts:
            keys = self.keys[expert * count : (expert + 1) * count]
            for place, span in overlaps([self.reader.shapes[key][0] for key in keys], rows):
                with self.reader.open(keys[place]) as stored:
                    parts.append(stored[span.start : span.stop, columns.start : columns.stop])
        dtype = reduce(torch.promote_types, {part.dtype for part in parts})
        return torch.cat([part.to(dtype) for part in parts]).view(len(experts), len(rows), len(columns))


@dataclass(frozen=True)
class Transposed:
    """A stored tensor with its last two dimensions swapped, which gives it this shape."""

    stored: StoredTensor
    shape: tuple[int, ...]

    def __getitem__(self, index: SliceIndex) -> Tensor:
        *leading, rows, columns = (slice(span.start, span.stop) for span in selected_ranges(index, self.shape))
        return self.stored[(*leading, columns, rows)].mT
