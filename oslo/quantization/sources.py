"""Where a layer's codes come from: a matrix of floating-point values that is quantized a few rows at a time."""

import math
from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor

from oslo.compat.slices import StoredTensor
from oslo.quantization.formats import INT8, NESTED_BLOCK_SIZE, Format, Nested, QuantizedPart, bitsandbytes, cut_codes

_CHUNK = 1 << 20  # values that are quantized at once. bitsandbytes' CPU code takes about 20 bytes for each.


class Source(Protocol):
    """A quantized matrix, of which parts can be read."""

    format: Format

    def nested(self) -> Nested:
        """The second level of scales, if the format has one."""

    def read(self, rows: range, columns: range) -> QuantizedPart:
        """`columns` are ones that `Format.covering` has given."""


def chunks(rows: range, width: int) -> Iterator[range]:
    """Consecutive runs of the rows, each of a convenient size."""
    size = math.ceil(_CHUNK / width / 64) * 64
    return (rows[start : start + size] for start in range(0, len(rows), size))


class Quantizer:
    """A `Source` that gives what bitsandbytes would make of the whole matrix.

    Args:
        weight: the whole matrix, in floating point.
        is_transposed: whether it is (in_features, out_features), as a `Conv1D`'s is.
        dtype: the model's, to which the values are rounded first.
        device: where the work is done.
    """

    def __init__(
        self, weight: StoredTensor, format: Format, is_transposed: bool, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.format = format
        self._weight = weight
        self._is_transposed = is_transposed
        self._dtype = dtype
        self._device = device
        self._functional = bitsandbytes().functional
        if format.is_nested:
            self._scale_codes, self._nested = self._quantize_scales()

    def nested(self) -> Nested:
        return self._nested

    def read(self, rows: range, columns: range) -> QuantizedPart:
        format = self.format
        all_columns = range(format.shape[1])
        if format.kind == INT8:  # a row's scale depends on all of it
            codes, scales, _ = self._functional.int8_vectorwise_quant(self._values(rows, all_columns).half())
            return QuantizedPart(codes[:, columns.start : columns.stop].view(torch.uint8), scales[:, None])

        blocks = format.blocks_of(torch.arange(rows.start, rows.stop, device=self._device), columns)
        if format.run == format.block_size:
            packed, scales = self._quantize(self._values(rows, columns))
            part = QuantizedPart(packed.view(len(rows), -1), scales.view(len(rows), -1))
        else:
            around = format.whole_blocks(rows)
            packed, scales = self._quantize(self._values(around, all_columns))
            within = range(rows.start - around.start, rows.stop - around.start)
            first_block = around.start * len(all_columns) // format.block_size
            part = QuantizedPart(cut_codes(packed, len(all_columns), within, columns), scales[blocks - first_block])
        return QuantizedPart(part.codes, self._scale_codes[blocks]) if format.is_nested else part

    def _values(self, rows: range, columns: range) -> Tensor:
        row_slice, column_slice = slice(rows.start, rows.stop), slice(columns.start, columns.stop)
        if self._is_transposed:
            values = self._weight[column_slice, row_slice].t()
        else:
            values = self._weight[row_slice, column_slice]
        return values.to(self._device, self._dtype).contiguous()

    def _quantize(self, values: Tensor) -> tuple[Tensor, Tensor]:
        format = self.format
        packed, state = self._functional.quantize_4bit(values, blocksize=format.block_size, quant_type=format.kind)
        return packed, state.absmax

    def _quantize_scales(self) -> tuple[Tensor, Nested]:
        """Reads the whole matrix, since the offset is the mean of all its scales."""
        out_features, in_features = self.format.shape
        parts = []
        for rows in chunks(range(out_features), in_features):
            sizes = self._values(rows, range(in_features)).flatten().abs()
            padded = torch.nn.functional.pad(sizes, (0, -len(sizes) % self.format.block_size))
            parts.append(padded.view(-1, self.format.block_size).amax(1).float())
        scales = torch.cat(parts)
        offset = scales.mean()
        codes, state = self._functional.quantize_blockwise(scales - offset, blocksize=NESTED_BLOCK_SIZE)
        return codes, Nested(state.code, offset[None], state.absmax)
