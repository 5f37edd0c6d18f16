"""The quantization pass. It comes after the tensor pass and before FSDP2's, and never holds a whole weight.

whole model: choose the layers  ->  this rank's slices: replace their weights  ->  read and quantize, row by row
"""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, PreTrainedModel

from oslo.checkpoint.initialize import Initializer
from oslo.checkpoint.load import Matching
from oslo.compat.linear import is_stock_linear, matrix, output_dim
from oslo.compat.slices import StoredTensor
from oslo.compat.transformers_private import is_expert_stack, mark_as_quantized, quantizes_module
from oslo.distributed.shard import Shard, local_shards, records
from oslo.quantization.config import bitsandbytes_config, foreign_method
from oslo.quantization.formats import INT8, NESTED_BLOCK_SIZE, Format, Nested, QuantizedPart, bitsandbytes, cut_codes
from oslo.quantization.layer import CODES, QuantizedLinear, quantized_layers, replace_weight, restore_weight
from oslo.quantization.stored import StoredMatrix

Open = Callable[[str], AbstractContextManager[StoredTensor]]  # takes a weight's name
_NAMES = "_quantized_weights"  # an attribute of the model
_CHUNK = 1 << 20  # values that are quantized at once. bitsandbytes' CPU code takes about 20 bytes for each.


class Quantization:
    """The pass for one model. It does nothing unless the model's config has bitsandbytes' `quantization_config`.

    Args:
        model: the whole model, before any pass.
        values: where its weights are: in a checkpoint, still to be drawn, or with None in the model itself.
    """

    def __init__(self, model: PreTrainedModel, values: Matching | Initializer | None = None) -> None:
        is_done = getattr(model, "hf_quantizer", None) is not None  # by transformers
        if not is_done and (method := foreign_method(model.config)):
            raise ValueError(
                f"Only from_pretrained_with_parallel can quantize with {method}. Use a BitsAndBytesConfig."
            )
        self._settings = None if is_done else bitsandbytes_config(model.config)
        self._formats: dict[str, Format] = {}  # by the weights' names
        if self._settings is None:
            return
        is_covered = quantizes_module(model, self._settings.llm_int8_skip_modules)
        linear = {path: layer for path, layer in model.named_modules() if is_stock_linear(layer)}
        layers = {f"{path}.weight": layer for path, layer in linear.items() if is_covered(path)}
        self._open = _opener(layers, values)
        if isinstance(values, Matching):  # a new layer has to be trained, or saved with an adapter
            layers = {name: layer for name, layer in layers.items() if name in values.sources}
            self._formats = self._stored_formats(list(layers))
        if not self._formats:
            self._formats = {name: _new_format(self._settings, layer) for name, layer in layers.items()}
        _check_layers(model, {name: layers[name] for name in self._formats})

    def _stored_formats(self, names: list[str]) -> dict[str, Format]:
        formats = {}
        for name in names:
            with self._open(name) as weight:
                if isinstance(weight, StoredMatrix):
                    formats[name] = weight.format
        return formats

    def replace_weights(self, model: PreTrainedModel, has_fsdp: bool = False) -> None:
        """Takes the model as one rank of a replica holds it. The new parameters are on the meta device."""
        if self._settings is None:
            return
        for layer in model.modules():
            shard = records(layer).get("weight")
            if shard is not None and (format := self._formats.get(shard.name)):
                product_dtype = None if format.kind == INT8 else self._settings.bnb_4bit_compute_dtype
                replace_weight(layer, format, product_dtype)
        vars(model)[_NAMES] = frozenset(self._formats)
        mark_as_quantized(model, self._settings, _dequantize, invites_casts=not has_fsdp)

    def fill(self, model: PreTrainedModel, device: torch.device, weights_device: torch.device) -> None:
        """Gives those parameters their values. The work is done on `device`."""
        for layer in quantized_layers(model):
            with self._open(layer.packing.shard.name) as weight:
                source = weight if isinstance(weight, StoredMatrix) else _Quantizer(weight, layer, device)
                _fill_layer(layer, source, device, weights_device)


def quantized_weights(model: nn.Module) -> frozenset[str]:
    """The names of the whole model's weights that the pass has quantized, on whichever rank."""
    return vars(model).get(_NAMES, frozenset())


def _new_format(settings: BitsAndBytesConfig, layer: nn.Module) -> Format:
    out_features, in_features = matrix(layer).shape
    if settings.load_in_8bit:
        return Format(INT8, (out_features, in_features))
    return Format(settings.bnb_4bit_quant_type, (out_features, in_features), settings.bnb_4bit_use_double_quant)


def _opener(layers: dict[str, nn.Module], values: Matching | Initializer | None) -> Open:
    if isinstance(values, Matching):
        return lambda name: values.reader.open(values.sources[name])
    if isinstance(values, Initializer):
        return lambda name: nullcontext(values.tensor(name))
    wholes = {name: layer.get_parameter("weight").detach() for name, layer in layers.items()}
    return lambda name: nullcontext(wholes.pop(name))  # so that each is freed once it is quantized


def _check_layers(model: PreTrainedModel, layers: dict[str, nn.Module]) -> None:
    head = model.get_output_embeddings()
    owners = [parameter for _, parameter in model.named_parameters(remove_duplicate=False)]
    shared = {parameter for parameter, count in Counter(owners).items() if count > 1}
    for name, layer in layers.items():
        if layer is head or layer.weight in shared:
            path = name.removesuffix(".weight")
            raise ValueError(
                f"oslo quantizes neither a language model's head nor a tied weight. Add {path!r} to "
                "llm_int8_skip_modules, which replaces the default list."
            )
    if not layers:
        raise ValueError(f"quantization_config leaves {type(model).__name__} no linear layer to quantize.")
    if any(map(is_expert_stack, model.modules())):
        warnings.warn("bitsandbytes quantizes linear layers, so the stacked experts keep their dtype.", stacklevel=2)


def _fill_layer(
    layer: QuantizedLinear, source: "StoredMatrix | _Quantizer", device: torch.device, weights_device: torch.device
) -> None:
    packing = layer.packing
    codes = torch.empty_like(layer.weight_codes, device=weights_device)
    scales = torch.empty_like(layer.weight_scales, device=weights_device)
    done = 0
    # The rows of the whole matrix that this rank stores, which under FSDP2 are fewer than it computes with.
    for span in records(layer)[CODES].ranges_by_dim().get(0, [range(packing.format.shape[0])]):
        for rows in _chunks(span, packing.format.shape[1]):
            part = source.read(rows, packing.stored_columns)
            codes[done : done + len(rows)] = part.codes
            scales[done : done + len(rows)] = _as_bytes(part.scales).view(len(rows), -1)
            done += len(rows)
    layer.weight_codes = nn.Parameter(codes, requires_grad=False)
    layer.weight_scales = nn.Parameter(scales, requires_grad=False)
    if packing.format.is_nested:
        layer.nested_scales = torch.cat([_as_bytes(field).to(device) for field in source.nested()])
        layer.whole_rows = torch.cat([torch.arange(span.start, span.stop, device=device) for span in packing.rows])


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8)


def dense_parameters(
    model: nn.Module, gathered_value: Callable[[Tensor], Tensor]
) -> Iterator[tuple[nn.Parameter, Shard, Callable[[], Tensor]]]:
    """This rank's parameters, with their records and functions that give their values as one replica has them.

    A quantized layer appears once, with the record and the values of the weight that it stands for.
    """
    shards = local_shards(model)
    for layer in quantized_layers(model):
        del shards[layer.weight_codes], shards[layer.weight_scales]
        yield layer.weight_codes, layer.packing.shard, partial(_gathered_weight, layer, gathered_value)
    for parameter, shard in shards.items():
        yield parameter, shard, partial(_gathered_parameter, parameter, gathered_value)


def _gathered_weight(layer: QuantizedLinear, gathered_value: Callable[[Tensor], Tensor]) -> Tensor:
    codes, scales = gathered_value(layer.weight_codes), gathered_value(layer.weight_scales)
    return layer.dense_weight(codes, scales, torch.float32)


def _gathered_parameter(parameter: Tensor, gathered_value: Callable[[Tensor], Tensor]) -> Tensor:
    value = gathered_value(parameter)
    is_quantized_elsewhere = type(value) is not Tensor and type(value).__module__.startswith(("torchao", "optimum"))
    return value.dequantize() if is_quantized_elsewhere else value


def _dequantize(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Behind transformers' `model.dequantize()`."""
    layers = quantized_layers(model)
    if any(type(layer.weight_codes) is not nn.Parameter or not layer.weight_codes.numel() for layer in layers):
        raise ValueError("FSDP2 or ZeRO 3 has this model's weights, so it cannot be dequantized. Load it without.")
    for layer in layers:
        restore_weight(layer, dtype)
    del vars(model)[_NAMES]


def _chunks(rows: range, width: int) -> Iterator[range]:
    """Consecutive runs of the rows, each of a convenient size."""
    size = math.ceil(_CHUNK / width / 64) * 64
    return (rows[start : start + size] for start in range(0, len(rows), size))


class _Quantizer:
    """Quantizes a few rows at a time, and gives what bitsandbytes would make of the whole matrix.

    Args:
        weight: the whole matrix, in floating point.
        layer: which gives the format, and the dtype to which the values are rounded first.
        device: where the work is done.
    """

    def __init__(self, weight: StoredTensor, layer: QuantizedLinear, device: torch.device) -> None:
        self.format = layer.packing.format
        self._weight = weight
        self._is_transposed = output_dim(layer) == 1
        self._dtype = layer.weight_dtype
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
        for rows in _chunks(range(out_features), in_features):
            sizes = self._values(rows, range(in_features)).flatten().abs()
            padded = torch.nn.functional.pad(sizes, (0, -len(sizes) % self.format.block_size))
            parts.append(padded.view(-1, self.format.block_size).amax(1).float())
        scales = torch.cat(parts)
        offset = scales.mean()
        codes, state = self._functional.quantize_blockwise(scales - offset, blocksize=NESTED_BLOCK_SIZE)
        return codes, Nested(state.code, offset[None], state.absmax)
