"""Reads any rows and columns of a weight that is stored in a published form, as bytes or as values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from oslo.checkpoint.reader import Reader
from oslo.compat.slices import SliceIndex, overlaps, selected_ranges
from oslo.quantization.compressed import unpack_zero_points
from oslo.quantization.formats import QuantizedPart
from oslo.quantization.scaled import ScaledFormat, as_bytes


@dataclass(frozen=True)
class ScaledMatrix:
    """One matrix, by the names of the tensors that it is stored in.

    Attributes:
        expert: its place in those tensors, if they hold a stack.
    """

    reader: Reader
    format: ScaledFormat
    codes: str
    scales: str
    factor: str | None = None
    zero_points: str | None = None
    expert: int | None = None

    def read(self, rows: range, columns: range) -> QuantizedPart:
        """`columns` are ones that the format's `covering` has given."""
        format = self.format
        codes = self._slice(self.codes, slice(rows.start, rows.stop), format.words(columns))
        of_blocks = slice(rows.start // format.height, math.ceil(rows.stop / format.height))
        fields = [as_bytes(self._by_block(self.scales, of_blocks, format.blocks(columns)))]
        if self.factor:
            factors = self.reader.whole(self.factor).float().flatten()
            factor = factors[self.expert if len(factors) > 1 else 0]
            fields.append(as_bytes(factor.expand(len(fields[0]), 1)))
        if self.zero_points:
            fields.append(as_bytes(self._zero_points(self.zero_points, of_blocks, format.blocks(columns))))
        places = torch.arange(rows.start, rows.stop, device="cpu") // format.height - of_blocks.start
        return QuantizedPart(as_bytes(codes), torch.cat(fields, 1)[places])

    def _slice(self, key: str, rows: slice, columns: slice) -> Tensor:
        with self.reader.open(key) as stored:
            if self.expert is None:
                return stored[rows, columns]
            return stored[self.expert : self.expert + 1, rows, columns][0]

    def _by_block(self, key: str, rows: slice, columns: slice) -> Tensor:
        """A part of a tensor that has an element for each block. A small one may lack dimensions, or have more."""
        if len(self.reader.shapes[key]) == (2 if self.expert is None else 3):
            return self._slice(key, rows, columns)
        format = self.format
        grid = math.ceil(format.shape[0] / format.height), math.ceil(format.shape[1] / format.width)
        by_expert = self.reader.whole(key).reshape(-1, *grid)
        return by_expert[self.expert if len(by_expert) > 1 else 0, rows, columns]

    def _zero_points(self, key: str, rows: slice, columns: slice) -> Tensor:
        if self.reader.dtypes[key] != torch.int32:
            return self._by_block(key, rows, columns).to(torch.int8)
        return unpack_zero_points(self._slice(key, slice(None), columns), self.format.bits, self.format.shape[0])[rows]


@dataclass(frozen=True)
class PublishedTensor:
    """Matrices of one format, whose rows lie end to end: a layer's weight, or a stack's.

    Attributes:
        shape: (rows, columns) or (experts, rows, columns).
        is_transposed: whether the model has its last two dimensions the other way round.
    """

    matrices: Sequence[ScaledMatrix]
    shape: tuple[int, ...]
    is_transposed: bool = False

    @classmethod
    def joined(cls, parts: Sequence["PublishedTensor"], shape: tuple[int, ...]) -> "PublishedTensor | None":
        """Some tensors as the one that the model has, of that shape. None if their formats differ."""
        matrices = [matrix for part in parts for matrix in part.matrices]
        formats = {matrix.format for matrix in matrices}
        if len({replace(format, shape=(0, format.shape[1]), height=0) for format in formats}) > 1:
            return None
        return cls(matrices, shape)

    @cached_property
    def format(self) -> ScaledFormat:
        """Of all the rows, as one matrix."""
        formats = {matrix.format for matrix in self.matrices}
        height = math.gcd(*(size for format in formats for size in (format.height, format.shape[0])))
        return replace(self.matrices[0].format, shape=(math.prod(self.shape[:-1]), self.shape[-1]), height=height)

    def read(self, rows: range, columns: range) -> QuantizedPart:
        """Of that matrix. `columns` are ones that its format's `covering` has given."""
        heights = [matrix.format.shape[0] for matrix in self.matrices]
        parts = [self.matrices[place].read(span, columns) for place, span in overlaps(heights, rows)]
        return parts[0] if len(parts) == 1 else QuantizedPart(*map(torch.cat, zip(*parts, strict=True)))

    def __getitem__(self, index: SliceIndex) -> Tensor:
        """The values, in fp32."""
        *leading, rows, columns = selected_ranges(index, self.shape)
        stored = self.format.covering(columns)
        matrices = []
        for expert in leading[0] if leading else [0]:
            first = expert * self.shape[-2]
            part = self.read(range(first + rows.start, first + rows.stop), stored)
            values = self.format.values(part, len(stored), torch.float32)
            matrices.append(values.narrow(1, columns.start - stored.start, len(columns)))
        return torch.stack(matrices) if leading else matrices[0]
