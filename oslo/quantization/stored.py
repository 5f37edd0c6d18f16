"""Reads a quantized checkpoint as if it were a plain one: bitsandbytes' formats, and the published forms.

Each quantized weight appears under its usual name and shape, and gives floating-point values when it is sliced.
"""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from oslo.checkpoint.published import ConvertedReader
from oslo.checkpoint.reader import Reader, is_ordinary
from oslo.checkpoint.stacked import Transposed
from oslo.compat.linear import output_dim
from oslo.compat.slices import SliceIndex, StoredTensor, selected_ranges
from oslo.quantization.companions import Companions, require
from oslo.quantization.formats import INT8, NESTED_BLOCK_SIZE, Format, Nested, QuantizedPart, cut_codes, dequantize
from oslo.quantization.matrices import PublishedTensor

_STATE = ".quant_state.bitsandbytes__"  # between a 4-bit weight's name and its kind
_COMPANIONS_4BIT = (".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map")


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

    def __getitem__(self, index: SliceIndex) -> Tensor:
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


class DequantizingReader(Reader):
    """Finds the quantized weights by the entries beside them. They count as having the dtype of the largest other.

    Args:
        model: the whole model. bitsandbytes stores the weight of a `Conv1D` transposed.
        companions: the weights in published forms, if it has none in bitsandbytes'.

    Attributes:
        published: those weights, by name.
    """

    def __init__(self, reader: Reader, model: PreTrainedModel, companions: Companions | None) -> None:
        super().__init__([])
        self._reader = reader
        self._wrappers: dict[str, Callable[[StoredTensor], StoredTensor]] = {}
        self._prefix = f"{model.base_model_prefix}."
        conv1d_paths = (path for path, module in model.named_modules() if output_dim(module) == 1)
        self._transposed = {f"{path}.weight".removeprefix(self._prefix) for path in conv1d_paths}
        self.shapes = dict(reader.shapes)
        self.files = reader.files
        self.published = companions.tensors if companions else {}
        self._hide(*(companions.used if companions else ()))
        for name, tensor in self.published.items():
            *leading, rows, columns = tensor.shape
            self.shapes[name] = (*leading, columns, rows) if tensor.is_transposed else tensor.shape
        for key in reader.shapes:
            if _STATE in key:
                self._add_4bit(key.partition(_STATE)[0], key)
            elif key.endswith(".SCB"):
                self._add_int8(key.removesuffix("SCB"))
        quantized = self._wrappers.keys() | self.published.keys()
        self.dtypes = {name: reader.dtypes[name] for name in self.shapes if name not in quantized}
        ordinary = [name for name, dtype in self.dtypes.items() if is_ordinary(dtype)]
        largest = max(ordinary, key=lambda name: math.prod(self.shapes[name]), default=None)
        self.dtypes = (
            dict.fromkeys(sorted(quantized), self.dtypes[largest] if largest else torch.bfloat16) | self.dtypes
        )

    def _hide(self, *keys: str) -> None:
        for key in keys:
            self.shapes.pop(key, None)

    def _add_4bit(self, name: str, state_key: str) -> None:
        state = json.loads(self._reader.whole(state_key).numpy().tobytes())
        is_nested = "nested_offset" in state
        if is_nested and state["nested_blocksize"] != NESTED_BLOCK_SIZE:
            raise ValueError(f"{name} has nested blocks of {state['nested_blocksize']} scales, and oslo reads 256.")
        companions = [name + suffix for suffix in _COMPANIONS_4BIT]
        require(self._reader, name, *companions[: 4 if is_nested else 1])
        self._hide(state_key, *companions)
        format = Format(state["quant_type"], tuple(state["shape"]), is_nested, state["blocksize"])
        self._add_matrix(name, format, state.get("nested_offset", 0.0))

    def _add_int8(self, layer: str) -> None:
        name, layout = f"{layer}weight", f"{layer}weight_format"
        require(self._reader, name)
        if layout in self._reader.shapes and self._reader.whole(layout).any():
            raise ValueError(f"{name} is stored in the tiles of an old bitsandbytes. Save it again with transformers.")
        self._hide(f"{layer}SCB", layout)
        out_features, in_features = self._reader.shapes[name]
        self._add_matrix(name, Format(INT8, (out_features, in_features)))

    def _add_matrix(self, name: str, format: Format, offset: float = 0.0) -> None:
        is_transposed = name.removeprefix(self._prefix) in self._transposed
        self.shapes[name] = format.shape[::-1] if is_transposed else format.shape
        self._wrappers[name] = partial(StoredMatrix, self._reader, name, format, offset, is_transposed)

    @contextmanager
    def open(self, name: str) -> Iterator[StoredTensor]:
        if (tensor := self.published.get(name)) is not None:
            yield Transposed(tensor, self.shapes[name]) if tensor.is_transposed else tensor
        else:
            with self._reader.open(name) as stored:
                yield self._wrappers[name](stored) if name in self._wrappers else stored


def dequantizing(reader: Reader, model: PreTrainedModel, quantization: Mapping[str, Any]) -> Reader:
    """The reader itself, unless its checkpoint is quantized. `quantization` is from that checkpoint's config."""
    if any(_STATE in key or key.endswith(".SCB") for key in reader.shapes):
        return DequantizingReader(reader, model, None)
    companions = Companions(reader, quantization, {name.rpartition(".")[2] for name in model.state_dict()})
    return DequantizingReader(reader, model, companions) if companions.tensors else reader


def published_keys(reader: Reader, entry: str) -> list[str]:
    """Of the stored tensors that an entry of a model's reader comes from, those that are in a published form."""
    if not isinstance(reader, ConvertedReader) or not isinstance(reader.stored, DequantizingReader):
        return []
    return [key for key in reader.stored_as[entry] if key in reader.stored.published]


def published_tensor(reader: Reader, entry: str) -> PublishedTensor | None:
    """An entry as it is stored. None unless it has one published form, and transformers leaves its rows as they are."""
    if not isinstance(reader, ConvertedReader) or not isinstance(reader.stored, DequantizingReader):
        return None
    assembly, published = reader.assemblies.get(entry), reader.stored.published
    if assembly is None or not all(key in published for key in assembly.keys):
        return None
    first = published[assembly.keys[0]]
    if len(first.shape) == len(reader.shapes[entry]):
        return replace(first, is_transposed=first.is_transposed != assembly.is_transposed)
    return PublishedTensor.joined([published[key] for key in assembly.keys], reader.shapes[entry])
