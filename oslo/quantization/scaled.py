"""The forms in which models are published: FP8, MXFP4 and NVFP4, for any rows and columns of a matrix.

In each, a value is a small float times the scale of its block. Two FP4 codes share a byte, with the first in its lower
half. A scale is a float, or the exponent of a power of two. In NVFP4 the whole matrix has one more, its factor.

Here every row comes with its own scales and its own copy of the factor, so that rows can be cut and joined freely.
"""

import functools
import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.integrations.mxfp4 import FP4_VALUES

from oslo.kernels import four_bits
from oslo.quantization.formats import QuantizedPart

FP4 = torch.float4_e2m1fn_x2
_EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)  # the dtypes of scales that are powers of two
_EXPONENT_BIAS = 127


@dataclass(frozen=True, kw_only=True)
class ScaledFormat:
    """How one whole matrix is stored. The codes and the scales of its parts are bytes.

    Attributes:
        element: the dtype of a value before it is scaled.
        word: the bytes in which a row's codes are counted. A cut lies between two of them.
        height, width: of a block. One at the edge may be smaller.
    """

    shape: tuple[int, int]
    element: torch.dtype
    bits: int
    word: int
    height: int
    width: int
    scale_dtype: torch.dtype
    has_factor: bool = False

    @property
    def codes_per_byte(self) -> float:
        return 8 / self.bits

    @property
    def is_by_row(self) -> bool:
        """Whether all of a row has one scale."""
        return self.width >= self.shape[1]

    def covering(self, columns: range) -> range:
        """The columns to store for these, so that the cuts lie on the edges of words and of blocks."""
        unit = math.lcm(math.lcm(8 * self.word, self.bits) // self.bits, 1 if self.is_by_row else self.width)
        return range(columns.start // unit * unit, min(math.ceil(columns.stop / unit) * unit, self.shape[1]))

    def words(self, columns: range) -> slice:
        """Those of a row that hold the codes of columns that `covering` has given."""
        return slice(
            columns.start * self.bits // (8 * self.word), math.ceil(columns.stop * self.bits / (8 * self.word))
        )

    def blocks(self, columns: range) -> slice:
        """Those of a row that these columns lie in."""
        return slice(columns.start // self.width, math.ceil(columns.stop / self.width))

    def row_bytes(self, columns: int) -> tuple[int, int]:
        """Of the codes and of the scales, for so many columns."""
        scales = sum(dtype.itemsize * count for dtype, count in self._fields(columns).values())
        return self.words(range(columns)).stop * self.word, scales

    def _fields(self, columns: int) -> dict[str, tuple[torch.dtype, int]]:
        """What a row's scales consist of, in order: the dtype and the number of each kind."""
        factor = {"factor": (torch.float32, 1)} if self.has_factor else {}
        return {"scales": (self.scale_dtype, self.blocks(range(columns)).stop), **factor}

    def _unpacked(self, scales: Tensor, columns: int) -> dict[str, Tensor]:
        """(rows, bytes) -> (rows, count) for each of `_fields`."""
        fields = self._fields(columns)
        parts = scales.split([dtype.itemsize * count for dtype, count in fields.values()], 1)
        return {name: from_bytes(part, fields[name][0]) for name, part in zip(fields, parts, strict=True)}

    def widen(self, part: QuantizedPart, columns: int, dtype: torch.dtype) -> Tensor:
        """`values`, by the kernel where that takes them."""
        if self.bits == 4 and part.codes.is_cpu and columns == 2 * part.codes.shape[1] and columns % self.width == 0:
            by_kernel = self._by_kernel(part, columns, dtype)
            if by_kernel is not None:
                return by_kernel
        return self.values(part, columns, dtype)

    def values(self, part: QuantizedPart, columns: int, dtype: torch.dtype) -> Tensor:
        """(rows, columns). The products are in fp32."""
        if self.element == FP4:
            values = F.embedding(part.codes.int(), _fp4_pairs(part.codes.device)).flatten(1)
        else:
            values = from_bytes(part.codes, self.element).to(torch.float32, copy=True)
        scales = self._scales(part, columns)
        if self.is_by_row:
            return values.mul_(scales).to(dtype)
        if lacking := -columns % self.width:
            values = F.pad(values, (0, lacking))
        values.view(len(values), -1, self.width).mul_(scales[..., None])
        return values[:, :columns].to(dtype)

    def _scales(self, part: QuantizedPart, columns: int) -> Tensor:
        """What each block's elements are multiplied by: (rows, blocks), in fp32."""
        fields = self._unpacked(part.scales, columns)
        scales = as_float(fields["scales"])
        return scales * fields["factor"] if self.has_factor else scales

    def _by_kernel(self, part: QuantizedPart, columns: int, dtype: torch.dtype) -> Tensor | None:
        swapped = (part.codes << 4).bitwise_or_(part.codes >> 4)  # the kernel reads a byte's upper half first
        return four_bits.widen(swapped, self._scales(part, columns), self._table(), dtype)

    def _table(self) -> Tensor:
        """The 16 values of 4-bit codes, on the host."""
        return _fp4_pairs(torch.device("cpu"))[:16, 0]


def as_float(scales: Tensor) -> Tensor:
    if scales.dtype in _EXPONENTS:
        return (scales.view(torch.uint8).float() - _EXPONENT_BIAS).exp2()
    return scales.float()


def as_bytes(rows: Tensor) -> Tensor:
    """(rows, ...) of any dtype -> (rows, bytes)."""
    return _flat(rows).view(torch.uint8).view(len(rows), -1)


def from_bytes(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """(rows, bytes) -> (rows, count)."""
    flat = _flat(rows)
    return (flat.clone() if flat.storage_offset() % dtype.itemsize else flat).view(dtype).view(len(rows), -1)


def _flat(tensor: Tensor) -> Tensor:
    """`flatten` may leave a single element with a stride for which torch refuses a view in another dtype."""
    return tensor.contiguous().as_strided((tensor.numel(),), (1,))


@functools.cache
def _fp4_pairs(device: torch.device) -> Tensor:
    """The two values of each byte: (256, 2)."""
    table = torch.tensor(FP4_VALUES, dtype=torch.float32, device=device)
    return torch.stack([table.repeat(16), table.repeat_interleave(16)], 1)
