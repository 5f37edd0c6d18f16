"""A linear layer whose frozen weight is stored quantized, and is widened for each product.

It has two parameters in place of `weight`, each with a row for each of this rank's output features. Both are bytes, so
that no cast of the model touches them, and FSDP2 gathers them together.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from oslo.compat.linear import OwnProduct, Projection, is_stock_linear, output_dim
from oslo.compat.mixins import add_mixin, with_innermost_mixin, without_mixins
from oslo.compat.torch_private import LazyTensor
from oslo.distributed.shard import Partition, Shard, records
from oslo.kernels.arguments import autocast_dtype, without_autocast
from oslo.kernels.linear import Products, linear_by, project
from oslo.quantization.formats import (
    INT8,
    NESTED_BLOCK_SIZE,
    Format,
    Nested,
    QuantizedPart,
    bitsandbytes,
    dequantize,
    quant_state,
)

CODES, SCALES = "weight_codes", "weight_scales"
_MOST_DECODING_ROWS = 32  # up to here, a product that needs no gradient is left to bitsandbytes' fused kernel
_TABLE_SIZE = 256
_READ_ONLY = (
    "This weight is quantized, so it cannot be changed. Call model.dequantize() first, or merge_and_unload() on the "
    "result of oslo.get_peft_model."
)


@dataclass(frozen=True)
class WeightPacking:
    """Which part of which quantized matrix a rank computes with."""

    format: Format
    shard: Shard  # of the floating-point weight that it stands for
    rows: tuple[range, ...]
    columns: range
    product_dtype: torch.dtype | None  # bnb_4bit_compute_dtype. None is the input's.

    @property
    def stored_columns(self) -> range:
        """`columns`, and the rest of any block that a tensor rank's cut goes through."""
        return self.format.covering(self.columns)

    @property
    def shape(self) -> tuple[int, int]:
        return sum(map(len, self.rows)), len(self.columns)


class _Quantized(OwnProduct):
    """The base of the mixins that `restore_weight` removes."""


class _CallsProduct(_Quantized):
    """Takes the place of the layer's own `forward`, behind any mixin that the tensor pass has added."""

    def forward(self, x: Tensor) -> Tensor:
        return self.product(x, self.bias)


class _IsOnlyProduct(_CallsProduct, Projection):
    """The same for a layer that has no other mixin, so that a fused branch need not call it."""


class QuantizedLinear(_Quantized):
    """(..., in_features) -> (..., out_features).

    Attributes:
        weight_codes: (out_features, bytes).
        weight_scales: (out_features, bytes): the scale of each run of values, in fp32 or as an 8-bit code.
        nested_scales: under double quantization, the bytes of the fields of `Nested`, end to end.
        whole_rows: under double quantization, the number of each row in the whole matrix.
    """

    name_prefix = "Quantized"
    packing: WeightPacking
    weight_dtype: torch.dtype
    weight_codes: nn.Parameter
    weight_scales: nn.Parameter
    nested_scales: Tensor
    whole_rows: Tensor

    def product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """`x @ weight.T + bias`. As in bitsandbytes, a 4-bit layer's output has its input's dtype."""
        dtype = autocast_dtype(x) or self.packing.product_dtype or x.dtype
        bias = None if bias is None else bias.to(dtype)
        weights = self.weight_codes, self.weight_scales
        with without_autocast(x):
            if self._has_decoding_kernel(x, bias):
                state = quant_state(self.part(*weights), self.packing.format, dtype)
                y = bitsandbytes().matmul_4bit(x.to(dtype), self.weight_codes, state, bias=bias)
                y = y.clone()  # it may be a view, to which autograd would not let LoRA add
            else:
                y = linear_by(_WidenedProducts(self), x.to(dtype), weights, bias)
        return y if self.packing.product_dtype is None else y.to(x.dtype)

    def _has_decoding_kernel(self, x: Tensor, bias: Tensor | None) -> bool:
        """Whether the product is of a few rows, needs no gradient, and reads whole 4-bit blocks."""
        needs_gradient = torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad))
        if needs_gradient or x.is_meta or x.shape[:-1].numel() > _MOST_DECODING_ROWS:
            return False
        packing, format = self.packing, self.packing.format
        return format.kind != INT8 and format.run == format.block_size and packing.columns == packing.stored_columns

    def part(self, codes: Tensor, scales: Tensor) -> QuantizedPart:
        """The two parameters' values, with the scales in fp32."""
        format = self.packing.format
        if not format.is_nested:
            return QuantizedPart(codes, scales.view(torch.float32))
        values = self.nested_scales.view(torch.float32)
        nested = Nested(*values.tensor_split([_TABLE_SIZE, _TABLE_SIZE + 1]))
        blocks = format.blocks_of(self.whole_rows, self.packing.stored_columns)
        return QuantizedPart(codes, nested.expand(scales, blocks))

    def matrix(self, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        """This rank's (out_features, in_features) of the weight, given the values of the two parameters."""
        columns, stored = self.packing.columns, self.packing.stored_columns
        values = dequantize(self.part(codes, scales), self.packing.format, len(stored), dtype)
        return values if columns == stored else values.narrow(1, columns.start - stored.start, len(columns))

    def dense_weight(self, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        """`matrix`, as the layer would store it."""
        matrix = self.matrix(codes.contiguous(), scales.contiguous(), dtype)
        return (matrix.t() if output_dim(self) == 1 else matrix).contiguous()

    @property
    def weight(self) -> Tensor:
        """For code that reads a layer's weight, as peft does. Its shape, dtype and device cost nothing."""
        weight = _WidenedWeight.with_shape(self.packing.shard.local_shape, self.weight_dtype, self.weight_codes.device)
        weight.layer = self
        return weight

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif not isinstance(value, _WidenedWeight):  # peft gives a layer its own weight back as it unwraps it
            raise ValueError(_READ_ONLY)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Behind `to` and `bfloat16`."""
        self.weight_dtype = fn(torch.empty(0, dtype=self.weight_dtype, device=self.weight_codes.device)).dtype
        return super()._apply(fn, recurse)


class _WidenedProducts(Products):
    """Its weights are a layer's codes and scales. Each product widens them again, so the matrix is never kept."""

    def __init__(self, layer: QuantizedLinear) -> None:
        self._layer = layer

    def output(self, x: Tensor, weights: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        codes, scales = weights
        return project(x, self._layer.matrix(codes, scales, x.dtype), bias)

    def input_gradient(self, dy: Tensor, weights: Sequence[Tensor]) -> Tensor:
        codes, scales = weights
        return project(dy, self._layer.matrix(codes, scales, dy.dtype).t())


class _WidenedWeight(LazyTensor):
    """A quantized layer's `weight`, which has the layer's present values whenever an operator reads it."""

    refusal_of_writes = _READ_ONLY
    layer: QuantizedLinear

    def build(self) -> Tensor:
        return self.layer.dense_weight(self.layer.weight_codes, self.layer.weight_scales, self.layer.weight_dtype)

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        raise ValueError(_READ_ONLY)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.build())


def quantized_layers(model: nn.Module) -> list[QuantizedLinear]:
    return [module for module in model.modules() if isinstance(module, QuantizedLinear)]


def weight_record(layer: nn.Module) -> Shard:
    """The shard record of a linear layer's weight, or of the weight that a quantized one stands for."""
    return layer.packing.shard if isinstance(layer, QuantizedLinear) else records(layer)["weight"]


def replace_weight(layer: nn.Module, format: Format, product_dtype: torch.dtype | None) -> QuantizedLinear:
    """Gives a layer, which may be a tensor rank's slice, quantized parameters on the meta device."""
    shard = records(layer).pop("weight")
    held = shard.ranges_by_dim()
    rows = held.get(output_dim(layer), [range(format.shape[0])])
    (columns,) = held.get(1 - output_dim(layer), [range(format.shape[1])])
    packing = WeightPacking(format, shard, tuple(rows), columns, product_dtype)
    weight_dtype = layer.get_parameter("weight").dtype
    del layer.weight

    cuts_rows = shard.tensor.dim == output_dim(layer)
    for name, (width, stored) in _bytes_of_row(packing).items():
        partition = shard.tensor
        if partition.ranges is not None:
            partition = replace(partition, dim=0) if cuts_rows else Partition(1, (stored,))
        record = replace(shard, name=shard.name.removesuffix("weight") + name, shape=(format.shape[0], width))
        records(layer)[name] = replace(record, tensor=partition)
        outline = torch.empty(packing.shape[0], len(stored), dtype=torch.uint8, device="meta")
        layer.register_parameter(name, nn.Parameter(outline, requires_grad=False))
    if format.is_nested:
        groups = math.ceil(math.prod(format.shape) / format.block_size / NESTED_BLOCK_SIZE)
        nested = torch.empty(4 * (_TABLE_SIZE + 1 + groups), dtype=torch.uint8, device="meta")
        layer.register_buffer("nested_scales", nested, persistent=False)
        layer.register_buffer("whole_rows", nested.new_empty(packing.shape[0], dtype=torch.int64), persistent=False)

    if not isinstance(layer, Projection):  # whose `forward` calls `product` already
        mixin = _IsOnlyProduct if is_stock_linear(layer) else _CallsProduct
        layer.__class__ = with_innermost_mixin(mixin, type(layer))
    return add_mixin(layer, QuantizedLinear, packing=packing, weight_dtype=weight_dtype)


def _bytes_of_row(packing: WeightPacking) -> dict[str, tuple[int, range]]:
    """For each of the two parameters, the bytes that a whole row has, and those of them that this rank stores."""
    format, columns = packing.format, packing.stored_columns

    def measure(values: int, size: int) -> tuple[int, range]:
        stored = range(columns.start // values * size, math.ceil(columns.stop / values) * size)
        return math.ceil(format.shape[1] / values) * size, stored

    return {CODES: measure(format.codes_per_byte, 1), SCALES: measure(format.run, format.scale_bytes)}


def restore_weight(layer: QuantizedLinear, dtype: torch.dtype) -> None:
    """Makes it an ordinary layer again, with the values that it has been computing with."""
    weight = layer.dense_weight(layer.weight_codes, layer.weight_scales, dtype)
    held = records(layer)
    held["weight"] = layer.packing.shard
    del held[CODES], held[SCALES]
    nested = ("nested_scales", "whole_rows") if layer.packing.format.is_nested else ()
    for name in (CODES, SCALES, *nested, "packing", "weight_dtype"):
        delattr(layer, name)
    layer.__class__ = without_mixins(type(layer), _Quantized)
    layer.register_parameter("weight", nn.Parameter(weight, requires_grad=False))
