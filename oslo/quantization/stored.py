"""Reads a quantized checkpoint as if it were a plain one: bitsandbytes' formats, and block-scaled FP8.

Each quantized weight appears under its usual name and shape, and gives floating-point values when it is sliced.
"""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from oslo.checkpoint.reader import Reader
from oslo.compat.linear import output_dim
from oslo.compat.slices import Index, StoredTensor, selected_ranges
from oslo.quantization.config import is_block_fp8
from oslo.quantization.formats import INT8, NESTED_BLOCK_SIZE, Format, Nested, QuantizedPart, cut_codes, dequantize

_STATE = ".quant_state.bitsandbytes__"  # between a 4-bit weight's name and its kind
_COMPANIONS_4BIT = (".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map")
_FP8_SCALES = "_scale_inv"  # after an FP8 weight's name
_FP8_BLOCK = (128, 128)


class StoredMatrix:
    """A weight that bitsandbytes has quantized. A layer that keeps it so takes its codes from `read`."""

    def __init__(
        self, reader: Reader, name: str, format: Format, offset: float, is_transposed: bool, codes: StoredTensor
    ) -> None:
        self.format = format
        self._reader = reader
        self._name = name
        self._codes = codes
        self._offset = offset  # of the scales, under double quantization
        self._is_transposed = is_transposed
        self._scales = reader.whole(name.removesuffix("weight") + "SCB" if format.kind == INT8 else f"{name}.absmax")

    def nested(self) -> Nested:
        table, scales = (self._reader.whole(f"{self._name}.nested_{part}") for part in ("quant_map", "absmax"))
        return Nested(table.float(), torch.tensor([self._offset], dtype=torch.float32), scales.float())

    def read(self, rows: range, columns: range) -> QuantizedPart:
        format = self.format
        if format.kind == INT8:
            codes = self._codes[rows.start : rows.stop, columns.start : columns.stop]
            return QuantizedPart(codes.view(torch.uint8), self._scales[rows.start : rows.stop, None].float())

        # The bytes are stored as a column, of any dtype. Blocks begin on the edges of its elements.
        width = format.shape[1]
        around = format.whole_blocks(rows)
        size = self._codes[:1].element_size()
        first = around.start * width // 2
        last = math.ceil(around.stop * width / 2)
        packed = self._codes[first // size : math.ceil(last / size)].flatten().view(torch.uint8)
        codes = cut_codes(packed, width, range(rows.start - around.start, rows.stop - around.start), columns)
        scales = self._scales[self._blocks(rows, columns)]
        return QuantizedPart(codes, scales if format.is_nested else scales.float())

    def _blocks(self, rows: range, columns: range) -> Tensor:
        return self.format.blocks_of(torch.arange(rows.start, rows.stop), columns)

    def __getitem__(self, index: Index) -> Tensor:
        if self._is_transposed:
            columns, rows = selected_ranges(index, self.format.shape[::-1])
            return self._values(rows, columns).t()
        return self._values(*selected_ranges(index, self.format.shape))

    def _values(self, rows: range, columns: range) -> Tensor:
        stored = self.format.covering(columns)
        part = self.read(rows, stored)
        if self.format.is_nested:
            part = QuantizedPart(part.codes, self.nested().expand(part.scales, self._blocks(rows, stored)))
        values = dequantize(part, self.format, len(stored), torch.float32)
        return values.narrow(1, columns.start - stored.start, len(columns))


class Fp8Tensor:
    """FP8 values of shape (..., rows, columns), with a factor for each block of the last two dimensions."""

    def __init__(self, values: StoredTensor, factors: Tensor, shape: Sequence[int], block: Sequence[int]) -> None:
        self._values = values
        self._shape = shape
        self._block = block
        # UE8M0 factors may be stored as the bytes of their exponents.
        self._factors = (factors.float() - 127).exp2() if factors.dtype == torch.uint8 else factors.float()

    def __getitem__(self, index: Index) -> Tensor:
        *leading, rows, columns = selected_ranges(index, self._shape)
        factors = self._factors[tuple(slice(span.start, span.stop) for span in leading)]
        by_column = factors[..., torch.arange(columns.start, columns.stop) // self._block[1]]
        values = self._values[index].float()
        height = self._block[0]
        for block in range(rows.start // height, math.ceil(rows.stop / height)):
            within = slice(max(block * height - rows.start, 0), (block + 1) * height - rows.start)
            values[..., within, :] *= by_column[..., block, None, :]
        return values


class DequantizingReader(Reader):
    """Finds the quantized weights by the entries beside them. They count as having the dtype of the other tensors.

    Args:
        model: the whole model. bitsandbytes stores the weight of a `Conv1D` transposed.
        fp8_block: the config's `weight_block_size`, if it has one.
    """

    def __init__(self, reader: Reader, model: PreTrainedModel, fp8_block: Sequence[int] | None) -> None:
        super().__init__([])
        self._reader = reader
        self._wrappers: dict[str, Callable[[StoredTensor], StoredTensor]] = {}
        self._prefix = f"{model.base_model_prefix}."
        conv1d_paths = (path for path, module in model.named_modules() if output_dim(module) == 1)
        self._transposed = {f"{path}.weight".removeprefix(self._prefix) for path in conv1d_paths}
        self.shapes = dict(reader.shapes)
        self.files = reader.files
        for key in reader.shapes:
            if _STATE in key:
                self._add_4bit(key.partition(_STATE)[0], key)
            elif key.endswith(".SCB"):
                self._add_int8(key.removesuffix("SCB"))
            elif key.endswith(_FP8_SCALES) and key.removesuffix(_FP8_SCALES) in reader.shapes:
                self._add_fp8(key.removesuffix(_FP8_SCALES), fp8_block or _FP8_BLOCK)
        self.dtypes = {name: reader.dtypes[name] for name in self.shapes if name not in self._wrappers}
        if fp8_block:
            self._check_all_are_scaled()
        self.dtypes |= dict.fromkeys(self._wrappers, self.dtype(otherwise=torch.bfloat16))

    def _hide(self, *keys: str) -> None:
        for key in keys:
            self.shapes.pop(key, None)

    def _add_4bit(self, name: str, state_key: str) -> None:
        state = json.loads(self._reader.whole(state_key).numpy().tobytes())
        is_nested = "nested_offset" in state
        if is_nested and state["nested_blocksize"] != NESTED_BLOCK_SIZE:
            raise ValueError(f"{name} has nested blocks of {state['nested_blocksize']} scales, and oslo reads 256.")
        companions = [name + suffix for suffix in _COMPANIONS_4BIT]
        self._require(name, *companions[: 4 if is_nested else 1])
        self._hide(state_key, *companions)
        format = Format(state["quant_type"], tuple(state["shape"]), is_nested, state["blocksize"])
        self._add_matrix(name, format, state.get("nested_offset", 0.0))

    def _add_int8(self, layer: str) -> None:
        name, layout = f"{layer}weight", f"{layer}weight_format"
        self._require(name)
        if layout in self._reader.shapes and self._reader.whole(layout).any():
            raise ValueError(f"{name} is stored in the tiles of an old bitsandbytes. Save it again with transformers.")
        self._hide(f"{layer}SCB", layout)
        out_features, in_features = self._reader.shapes[name]
        self._add_matrix(name, Format(INT8, (out_features, in_features)))

    def _add_matrix(self, name: str, format: Format, offset: float = 0.0) -> None:
        is_transposed = name.removeprefix(self._prefix) in self._transposed
        self.shapes[name] = format.shape[::-1] if is_transposed else format.shape
        self._wrappers[name] = partial(StoredMatrix, self._reader, name, format, offset, is_transposed)

    def _add_fp8(self, name: str, block: Sequence[int]) -> None:
        key = name + _FP8_SCALES
        shape = self._reader.shapes[name]
        blocks = (math.ceil(size / side) for size, side in zip(shape[-2:], block, strict=False))
        if self._reader.shapes[key] != (*shape[:-2], *blocks):
            raise ValueError(
                f"{key} has the shape {self._reader.shapes[key]}, which does not fit {name}, of shape {shape}, in "
                f"blocks of {list(block)}. Check weight_block_size in the config's quantization_config."
            )
        self._hide(key, name.removesuffix("weight") + "activation_scale", f"{name}_activation_scale")
        self._wrappers[name] = partial(self._scaled, key, shape, block)

    def _scaled(self, factors: str, shape: Sequence[int], block: Sequence[int], values: StoredTensor) -> Fp8Tensor:
        return Fp8Tensor(values, self._reader.whole(factors), shape, block)

    def _require(self, *keys: str) -> None:
        if missing := [key for key in keys if key not in self._reader.shapes]:
            raise OSError(f"The quantized checkpoint is incomplete: it has no {missing[0]}.")

    def _check_all_are_scaled(self) -> None:
        for name, dtype in self.dtypes.items():
            if len(self.shapes[name]) > 1 and dtype.is_floating_point and dtype.itemsize == 1:
                self._require(name + _FP8_SCALES)

    @contextmanager
    def open(self, name: str) -> Iterator[StoredTensor]:
        with self._reader.open(name) as stored:
            yield self._wrappers[name](stored) if name in self._wrappers else stored


def dequantizing(reader: Reader, model: PreTrainedModel, quantization: Mapping[str, Any]) -> Reader:
    """The reader itself, unless its checkpoint is quantized. `quantization` is from that checkpoint's config."""
    block = quantization["weight_block_size"] if is_block_fp8(quantization) else None
    has_companions = any(_STATE in key or key.endswith((".SCB", _FP8_SCALES)) for key in reader.shapes)
    return DequantizingReader(reader, model, block) if block or has_companions else reader
