"""Quantizes any rows and columns of a floating-point matrix, as bitsandbytes would the whole."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from oslo.compat.slices import StoredTensor, overlaps
from oslo.quantization.formats import INT8, NESTED_BLOCK_SIZE, Format, Nested, QuantizedPart, bitsandbytes, cut_codes
from oslo.quantization.packing import WeightPacking

_CHUNK = 1 << 20  # values whose scales are found at once


def chunks(rows: range, width: int, values: int) -> Iterator[range]:
    """Consecutive runs of the rows, each with about so many values."""
    size = math.ceil(values / width / 64) * 64
    return (rows[start : start + size] for start in range(0, len(rows), size))


class Quantizer:
    """Quantizes a few rows at a time, and gives what bitsandbytes would make of the whole matrix.

    Args:
        weight: the whole matrix or stack, in floating point.
        dtype: to which the values are rounded first.
        device: where the work is done.
    """

    def __init__(self, weight: StoredTensor, packing: WeightPacking, dtype: torch.dtype, device: torch.device) -> None:
        assert isinstance(packing.format, Format)
        self.format = packing.format
        self._weight = weight
        self._packing = packing
        self._dtype = dtype
        self._device = device
        self._functional = bitsandbytes().functional
        if self.format.is_nested:
            self._scale_codes, self._nested = self._quantize_scales()

    def nested(self) -> Nested:
        return self._nested

    def read(self, rows: range, columns: range) -> QuantizedPart:
        """`columns` are ones that `Format.covering` has given."""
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
        if self._packing.is_stack:
            by_expert = overlaps([self._packing.expert_rows] * self._packing.shard.shape[0], rows)
            parts = (self._weight[one : one + 1, span.start : span.stop, column_slice] for one, span in by_expert)
            values = torch.cat(list(parts), 1)[0]
        elif self._packing.is_transposed:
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
        for rows in chunks(range(out_features), in_features, _CHUNK):
            sizes = self._values(rows, range(in_features)).flatten().abs()
            padded = torch.nn.functional.pad(sizes, (0, -len(sizes) % self.format.block_size))
            parts.append(padded.view(-1, self.format.block_size).amax(1).float())
        scales = torch.cat(parts)
        offset = scales.mean()
        codes, state = self._functional.quantize_blockwise(scales - offset, blocksize=NESTED_BLOCK_SIZE)
        return codes, Nested(state.code, offset[None], state.absmax)
