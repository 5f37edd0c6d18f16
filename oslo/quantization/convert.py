"""The quantization pass. It comes after the tensor pass and before FSDP2's, and never holds a whole weight.

whole model: choose the weights  ->  this rank's slices: replace them  ->  read, and perhaps quantize, row by row
"""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, PreTrainedModel
from transformers.utils.quantization_config import QuantizationConfigMixin

from oslo.checkpoint.initialize import Initializer
from oslo.checkpoint.load import Matching
from oslo.checkpoint.origin import origin_of
from oslo.compat.linear import is_stock_linear, matrix, output_dim
from oslo.compat.slices import StoredTensor
from oslo.compat.transformers_private import is_expert_stack, mark_as_quantized, quantizes_module
from oslo.distributed.shard import Shard, local_shards, records
from oslo.families.own_experts import calling_of
from oslo.quantization import config as configs
from oslo.quantization.expected import ExpectedFormats
from oslo.quantization.formats import INT8, Format
from oslo.quantization.layer import add_products
from oslo.quantization.matrices import PublishedTensor
from oslo.quantization.packing import CODES, NESTED, SCALES, Quantized, pack_weight, quantized_modules, restore_weights
from oslo.quantization.quantizer import Quantizer, chunks
from oslo.quantization.scaled import ScaledFormat, as_bytes
from oslo.quantization.stored import StoredMatrix, published_keys, published_tensor

Open = Callable[[str], AbstractContextManager[StoredTensor]]  # takes a weight's name
_NAMES = "_quantized_weights"  # an attribute of the model
_CHUNK = 1 << 20  # values that are quantized at once. bitsandbytes' CPU code takes about 20 bytes for each.
_COPIED_CHUNK = 1 << 25  # and those whose bytes are only copied


class _Choice(NamedTuple):
    format: Format | ScaledFormat
    is_transposed: bool = False  # whether the weight is the format's matrix with its last two dimensions swapped


class Quantization:
    """The pass for one model. It does nothing unless the model's config has bitsandbytes' or a published form.

    Args:
        model: the whole model, before any pass.
        values: where its weights are: in a checkpoint, still to be drawn, or with None in the model itself.

    Attributes:
        chosen: the weights to quantize or to keep as they are stored, by name.
    """

    def __init__(self, model: PreTrainedModel, values: Matching | Initializer | None = None) -> None:
        self.chosen: dict[str, _Choice] = {}
        self._published: dict[str, PublishedTensor] = {}
        self._settings: BitsAndBytesConfig | None = None
        if getattr(model, "hf_quantizer", None) is not None:  # transformers has done it
            return
        if method := configs.foreign_method(model.config):
            raise ValueError(
                f"Only from_pretrained_with_parallel can quantize with {method}. Use a BitsAndBytesConfig."
            )
        fields = configs.fields_in(model.config)
        if configs.is_published(fields):
            self._choose_published(model, fields, values)
        elif (settings := configs.bitsandbytes_config(model.config)) is not None:
            self._settings = settings
            self._choose_for_bitsandbytes(model, settings, values, fields.get(configs.HAS_EXPERTS, False))

    def _choose_published(
        self, model: PreTrainedModel, fields: Mapping[str, Any], values: Matching | Initializer | None
    ) -> None:
        widened = tuple(fields.get(configs.WIDENED, ()))
        ends = _ends_and_tied(model)
        linear = {f"{path}.weight": one for path, one in model.named_modules() if isinstance(one, nn.Linear)}
        names = [name for name, layer in linear.items() if layer.weight not in ends] + _stacked_weights(model)
        names = [name for name in names if not any(path.endswith(widened) for path in _paths_to(name))]
        if isinstance(values, Matching):
            self._find_published([name for name in names if name in values.sources], values)
        elif values is None and model.device.type == "meta":  # for a plan
            expected = ExpectedFormats(fields)
            formats = {name: expected.of(name, tuple(model.get_parameter(name).shape)) for name in names}
            self.chosen = {name: _Choice(format) for name, format in formats.items() if format}

    def _find_published(self, names: list[str], values: Matching) -> None:
        converted = []
        for name in names:
            if (tensor := published_tensor(values.reader, values.sources[name])) is not None:
                self._published[name] = tensor
                self.chosen[name] = _Choice(tensor.format, tensor.is_transposed)
            elif published_keys(values.reader, values.sources[name]):
                converted.append(name)
        if converted:
            warnings.warn(
                f"{converted[0]} and {len(converted) - 1} more weights are widened, since they are put together from "
                "parts in different forms, or transformers rearranges them as it loads.",
                stacklevel=2,
            )

    def _choose_for_bitsandbytes(
        self,
        model: PreTrainedModel,
        settings: BitsAndBytesConfig,
        values: Matching | Initializer | None,
        has_experts: bool,
    ) -> None:
        is_covered = quantizes_module(model, settings.llm_int8_skip_modules)
        linear = {path: layer for path, layer in model.named_modules() if is_stock_linear(layer)}
        layers = {f"{path}.weight": layer for path, layer in linear.items() if is_covered(path)}
        stacked = [name for name in _stacked_weights(model) if has_experts and is_covered(name.rpartition(".")[0])]
        if has_experts and _stacks(model) and not _stacked_weights(model):
            warnings.warn(
                "This model's experts are not stacked in three dimensions, and keep their dtype.", stacklevel=2
            )
        self._open = _opener(model, [*layers, *stacked], values)
        formats = {}
        if isinstance(values, Matching):  # a new layer has to be trained, or saved with an adapter
            layers = {name: layer for name, layer in layers.items() if name in values.sources}
            stacked = [name for name in stacked if name in values.sources]
            formats = self._stored_formats(list(layers))
        formats = formats or {name: _new_format(settings, matrix(layer).shape) for name, layer in layers.items()}
        _check_layers(model, {name: layers[name] for name in formats})
        self.chosen = {name: _Choice(format, output_dim(layers[name]) == 1) for name, format in formats.items()}
        self.chosen |= {name: _Choice(_new_format(settings, model.get_parameter(name).shape)) for name in stacked}
        if not self.chosen:
            raise ValueError(f"quantization_config leaves {type(model).__name__} no linear layer to quantize.")
        model.config.quantization_config = settings
        configs.note_experts(model.config, bool(stacked))

    def _stored_formats(self, names: list[str]) -> dict[str, Format]:
        formats = {}
        for name in names:
            with self._open(name) as weight:
                if isinstance(weight, StoredMatrix):
                    formats[name] = weight.format
        return formats

    def replace_weights(self, model: PreTrainedModel, has_fsdp: bool = False) -> None:
        """Takes the model as one rank of a replica holds it. The new parameters are on the meta device."""
        if not self.chosen:
            if getattr(model, "hf_quantizer", None) is None:
                configs.forget_published(model.config)
            return
        for module in model.modules():
            own = {
                name: self.chosen[shard.name] for name, shard in records(module).items() if shard.name in self.chosen
            }
            for name, choice in own.items():
                pack_weight(module, name, *choice)
            if own:
                add_products(module, self._product_dtype(own.get("weight")))
        vars(model)[_NAMES] = frozenset(self.chosen)
        settings = self._settings or QuantizationConfigMixin(configs.fields_in(model.config)["quant_method"])
        mark_as_quantized(model, settings, _dequantize, invites_casts=self._settings is not None and not has_fsdp)

    def _product_dtype(self, choice: _Choice | None) -> torch.dtype | None:
        if self._settings is None or choice is None or getattr(choice.format, "kind", None) == INT8:
            return None
        return self._settings.bnb_4bit_compute_dtype

    def fill(self, model: PreTrainedModel, device: torch.device, weights_device: torch.device) -> None:
        """Gives those parameters their values. The work is done on `device`."""
        for module in quantized_modules(model):
            for name, packing in module.packings.items():
                if packing.shard.name in self._published:
                    _fill(module, name, self._published[packing.shard.name], device, weights_device)
                    continue
                with self._open(packing.shard.name) as weight:
                    dtype = module.weight_dtype
                    source = weight if isinstance(weight, StoredMatrix) else Quantizer(weight, packing, dtype, device)
                    _fill(module, name, source, device, weights_device)


def quantized_weights(model: nn.Module) -> frozenset[str]:
    """The names of the whole model's weights that are held quantized, on whichever rank."""
    return vars(model).get(_NAMES, frozenset())


def note_widened(model: nn.Module, names: list[str]) -> None:
    """Takes these weights out of `quantized_weights`."""
    vars(model)[_NAMES] = quantized_weights(model).difference(names)


def values_per_element(model: nn.Module) -> dict[Tensor, float]:
    """For each parameter that stands for a quantized weight, how many of that weight's values one of its bytes has."""
    found: dict[Tensor, float] = {}
    for module in quantized_modules(model):
        for name, packing in module.packings.items():
            found |= dict(zip(module.stored(name), (packing.format.codes_per_byte, 0), strict=True))
    return found


def _stacks(model: nn.Module) -> dict[str, nn.Module]:
    return {path: module for path, module in model.named_modules() if is_expert_stack(module) or calling_of(module)}


def _stacked_weights(model: nn.Module) -> list[str]:
    parameters = (one for path, stack in _stacks(model).items() for one in stack.named_parameters(path, recurse=False))
    return [name for name, parameter in parameters if parameter.ndim == 3]


def _paths_to(name: str) -> list[str]:
    """The name, and the paths of the modules around its tensor."""
    parts = name.split(".")
    return [".".join(parts[: count + 1]) for count in range(len(parts))]


def _ends_and_tied(model: PreTrainedModel) -> set[Tensor]:
    """The head's weight, which the loss reads itself, and the parameters that have several names."""
    owners = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    head = model.get_output_embeddings()
    return {*(() if head is None else head.parameters()), *(one for one, count in owners.items() if count > 1)}


def _new_format(settings: BitsAndBytesConfig, shape: torch.Size) -> Format:
    """As bitsandbytes does, it takes a stack for one matrix."""
    flat = math.prod(shape[:-1]), shape[-1]
    if settings.load_in_8bit:
        return Format(INT8, flat)
    return Format(settings.bnb_4bit_quant_type, flat, settings.bnb_4bit_use_double_quant)


def _opener(model: nn.Module, names: list[str], values: Matching | Initializer | None) -> Open:
    if isinstance(values, Matching):
        return lambda name: values.reader.open(values.sources[name])
    if isinstance(values, Initializer):
        return lambda name: nullcontext(values.tensor(name))
    wholes = {name: model.get_parameter(name).detach() for name in names}
    return lambda name: nullcontext(wholes.pop(name))  # so that each is freed once it is quantized


def _check_layers(model: PreTrainedModel, layers: dict[str, nn.Module]) -> None:
    ends = _ends_and_tied(model)
    for name, layer in layers.items():
        if layer.weight in ends:
            path = name.removesuffix(".weight")
            raise ValueError(
                f"oslo quantizes neither a language model's head nor a tied weight. Add {path!r} to "
                "llm_int8_skip_modules, which replaces the default list."
            )


def _fill(
    module: Quantized,
    name: str,
    source: PublishedTensor | StoredMatrix | Quantizer,
    device: torch.device,
    weights_device: torch.device,
) -> None:
    packing = module.packings[name]
    size = _COPIED_CHUNK if isinstance(source, PublishedTensor) else _CHUNK
    values = {one: torch.empty_like(getattr(module, name + one), device=weights_device) for one in (CODES, SCALES)}
    # FSDP2 cuts each parameter by itself, so a replica may have the scales of other rows than it has the codes of.
    spans = {one: tuple(packing.rows_in(records(module)[name + one], one)) for one in values}
    for own in dict.fromkeys(spans.values()):
        done = {one: 0 for one in values if spans[one] == own}
        for rows in (rows for span in own for rows in chunks(span, packing.format.shape[1], size)):
            codes, scales = source.read(rows, packing.stored_columns)
            read = {CODES: codes, SCALES: as_bytes(scales)[-rows.start % packing.height :: packing.height]}
            for one, start in done.items():
                values[one].flatten(0, -2)[start : start + len(read[one])] = read[one]
                done[one] += len(read[one])
    for suffix, value in values.items():
        setattr(module, name + suffix, nn.Parameter(value, requires_grad=False))
    if packing.is_nested and not isinstance(source, PublishedTensor):
        setattr(module, name + NESTED, torch.cat([as_bytes(field[None])[0].to(device) for field in source.nested()]))


def dense_parameters(
    model: nn.Module, gathered_value: Callable[[Tensor], Tensor]
) -> Iterator[tuple[nn.Parameter, Shard, Callable[[], Tensor]]]:
    """This rank's parameters, with their records and functions that give their values as one replica has them.

    A quantized weight appears once, as its codes, with the record and the values of the weight that they stand for.
    """
    shards = local_shards(model)
    for module in quantized_modules(model):
        for name, packing in module.packings.items():
            codes, scales = module.stored(name)
            del shards[codes], shards[scales]
            yield codes, packing.shard, partial(_gathered_weight, module, name, gathered_value)
    for parameter, shard in shards.items():
        yield parameter, shard, partial(_gathered_parameter, parameter, gathered_value)


def _gathered_weight(module: Quantized, name: str, gathered_value: Callable[[Tensor], Tensor]) -> Tensor:
    """A published form's values are given in bf16, in which they are the same whatever the model's dtype."""
    packing = module.packings[name]
    dtype = torch.float32 if isinstance(packing.format, Format) and not packing.is_stack else torch.bfloat16
    return module.widened(name, list(map(gathered_value, module.stored(name))), dtype)


def _gathered_parameter(parameter: Tensor, gathered_value: Callable[[Tensor], Tensor]) -> Tensor:
    value = gathered_value(parameter)
    is_quantized_elsewhere = type(value) is not Tensor and type(value).__module__.startswith(("torchao", "optimum"))
    return value.dequantize() if is_quantized_elsewhere else value


def _dequantize(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Behind transformers' `model.dequantize()`."""
    modules = quantized_modules(model)
    stored = values_per_element(model)
    if any(type(parameter) is not nn.Parameter or not parameter.numel() for parameter in stored):
        raise ValueError("FSDP2 or ZeRO 3 has this model's weights, so it cannot be dequantized. Load it without.")
    del stored  # so that each module's bytes are freed as it is widened
    for module in modules:
        values = {name: module.widened(name, module.stored(name), dtype).contiguous() for name in module.packings}
        restore_weights(module, values, requires_grad=not hasattr(model, "peft_config"))
    origin_of(model).published_form = None  # an adapter now leaves them wide
    del vars(model)[_NAMES]
