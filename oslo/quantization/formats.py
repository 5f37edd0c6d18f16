"""bitsandbytes' formats, for any rows and columns of a matrix of shape (out_features, in_features).

In NF4 and FP4, the matrix is flattened and cut into blocks of 64 values. A value is `table[code] * scale`, with a
4-bit code of its own and its block's scale, and two codes share a byte. Double quantization stores each scale in 8 bits
as well. In int8, a value is `code * scale / 127`, with a scale for each row.

A part of a matrix always has the whole matrix's codes and scales, so its values do not depend on the layout.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from oslo import extras
from oslo.compat.bitsandbytes import import_bitsandbytes_offline
from oslo.kernels import four_bits

INT8 = "int8"
BLOCK_SIZE = 64  # values that share a scale
NESTED_BLOCK_SIZE = 256  # scales that share a scale of their own, under double quantization


@functools.cache
def bitsandbytes() -> Any:
    extras.require("quantization", "Quantization", "bitsandbytes")
    import_bitsandbytes_offline()
    import bitsandbytes

    return bitsandbytes


@dataclass(frozen=True)
class Format:
    """How one whole matrix is quantized."""

    kind: str  # "nf4", "fp4" or "int8"
    shape: tuple[int, int]  # (out_features, in_features)
    is_nested: bool = False  # double quantization
    block_size: int = BLOCK_SIZE
    height: ClassVar[int] = 1  # of the rows that share their scales

    @property
    def codes_per_byte(self) -> int:
        return 1 if self.kind == INT8 else 2

    @property
    def run(self) -> int:
        """Each row consists of runs of this many values with one scale. It is a block, unless blocks span rows."""
        return self.shape[1] if self.kind == INT8 else math.gcd(self.block_size, self.shape[1])

    def row_bytes(self, columns: int) -> tuple[int, int]:
        """Of the codes and of the scales, for so many columns."""
        return math.ceil(columns / self.codes_per_byte), math.ceil(columns / self.run) * (1 if self.is_nested else 4)

    def covering(self, columns: range) -> range:
        """The columns to store for these, so that the cuts lie on the edges of runs and of bytes."""
        unit = 1 if self.kind == INT8 else math.lcm(self.run, 2)
        return range(columns.start // unit * unit, min(math.ceil(columns.stop / unit) * unit, self.shape[1]))

    def whole_blocks(self, rows: range) -> range:
        """The fewest rows around these that begin and end with a block."""
        unit = self.block_size // self.run
        return range(rows.start // unit * unit, min(math.ceil(rows.stop / unit) * unit, self.shape[0]))

    def blocks_of(self, rows: Tensor, columns: range) -> Tensor:
        """The index of each run's block in the whole matrix. rows: (count) -> (count, runs)."""
        offsets = torch.arange(columns.start, columns.stop, self.run, device=rows.device)
        return (rows[:, None] * self.shape[1] + offsets) // self.block_size


class Nested(NamedTuple):
    """Under double quantization, a block's scale is `table[its code] * scales[its index // 256] + offset`."""

    table: Tensor  # (256)
    offset: Tensor  # (1)
    scales: Tensor  # (blocks of the whole matrix / 256)

    def expand(self, codes: Tensor, blocks: Tensor) -> Tensor:
        """The scales of the blocks with these codes and these indices."""
        return self.table[codes.int()] * self.scales[blocks // NESTED_BLOCK_SIZE] + self.offset


class QuantizedPart(NamedTuple):
    """Some rows and columns of a quantized matrix."""

    codes: Tensor  # uint8, (rows, columns / codes_per_byte)
    scales: Tensor  # (rows, runs): fp32, or under double quantization their uint8 codes. In a published form, bytes.


def pack(codes: Tensor) -> Tensor:
    """4-bit codes, (rows, columns) -> (rows, columns / 2), with the first of each pair in the upper half."""
    even = F.pad(codes, (0, codes.shape[1] % 2))
    return even[:, ::2] << 4 | even[:, 1::2]


def unpack(packed: Tensor) -> Tensor:
    """(..., bytes) -> (..., 2 * bytes)."""
    return torch.stack([packed >> 4, packed & 15], -1).flatten(-2)


def cut_codes(packed: Tensor, width: int, rows: range, columns: range) -> Tensor:
    """Some rows and columns of a matrix that has `width` columns, from its flattened 4-bit codes."""
    if width % 2 == 0:
        return packed.view(-1, width // 2)[rows.start : rows.stop, columns.start // 2 : math.ceil(columns.stop / 2)]
    codes = unpack(packed.flatten())[rows.start * width : rows.stop * width]
    return pack(codes.view(-1, width)[:, columns.start : columns.stop])


def dequantize(part: QuantizedPart, format: Format, columns: int, dtype: torch.dtype) -> Tensor:
    """The values, (rows, columns), of a part whose scales are in fp32."""
    codes, scales = part
    if format.kind == INT8:
        return codes.view(torch.int8).to(dtype).mul_(scales * (1 / 127))
    table = _table(format.kind, codes.device)
    if format.run == format.block_size:
        if (widened := four_bits.widen(codes, scales, table, dtype)) is not None:
            return widened
        return bitsandbytes().functional.dequantize_4bit(codes.reshape(-1, 1), quant_state(part, format, dtype))
    values = table[unpack(codes)[:, :columns].int()]
    return (values.view(len(codes), -1, format.run) * scales[..., None]).flatten(1).to(dtype)


def quant_state(part: QuantizedPart, format: Format, dtype: torch.dtype) -> Any:
    """How bitsandbytes describes a 4-bit part that consists of whole blocks."""
    shape = torch.Size([len(part.codes), 2 * part.codes.shape[1]])
    state = bitsandbytes().functional.QuantState
    return state(part.scales.reshape(-1), shape, blocksize=format.block_size, quant_type=format.kind, dtype=dtype)


@functools.cache
def _table(kind: str, device: torch.device) -> Tensor:
    return bitsandbytes().functional.get_4bit_type(kind, device=device)
