"""Writes a plain model in the low-precision forms in which models are published, for checks and tests.

It shares no code with the reader. compressed-tensors packs its own forms, and gives the values that they stand for.
"""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations.mxfp4 import FP4_VALUES
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_NAME

from oslo import extras
from oslo.checkpoint.published import ConvertedReader
from oslo.checkpoint.reader import Reader
from oslo.compat.transformers_private import is_expert_stack, meta_twin, quantizes_module
from oslo.families.own_experts import calling_of

BlockShape = tuple[int, int]
Encoded = tuple[dict[str, Tensor], Tensor]  # the tensors to store, and the values that they stand for
Pack = Callable[[str, Tensor, BlockShape], Encoded | None]  # of a name and its weight. None if the sizes do not fit.

_FP8_MOST, _FP4_MOST = 448.0, 6.0
_ROUTERS = ("gate", "router")


def _largest(weight: Tensor, block: BlockShape) -> Tensor:
    """The largest magnitude in each block of the last two dimensions. A block at the edge is smaller."""
    sizes = F.pad(weight.float().abs(), (0, -weight.shape[-1] % block[1], 0, -weight.shape[-2] % block[0]))
    return sizes.unflatten(-1, (-1, block[1])).amax(-1).unflatten(-2, (-1, block[0])).amax(-2).clamp(min=1e-8)


def _spread(scales: Tensor, block: BlockShape, like: Tensor) -> Tensor:
    by_value = scales.float().repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    return by_value[..., : like.shape[-2], : like.shape[-1]]


def _power_of_two(scales: Tensor) -> Tensor:
    return scales.log2().ceil().exp2().to(torch.float8_e8m0fnu)


def _to_fp8(
    weight: Tensor, block: BlockShape, rounded: Callable[[Tensor], Tensor] = Tensor.float
) -> tuple[Tensor, ...]:
    """Codes, scales and values."""
    scales = rounded(_largest(weight, block) / _FP8_MOST)
    spread = _spread(scales, block, weight)
    codes = (weight / spread).clamp(-_FP8_MOST, _FP8_MOST).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * spread


def _to_fp4(weight: Tensor, scales: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Bytes, with the first of each pair in the lower half, and values."""
    table, spread = torch.tensor(FP4_VALUES), _spread(scales, (1, width), weight)
    codes = ((weight / spread)[..., None] - table).abs().argmin(-1)
    return (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8), table[codes] * spread


def _to_mxfp4(weight: Tensor) -> tuple[Tensor, ...]:
    scales = _power_of_two(_largest(weight, (1, 32)) / _FP4_MOST)
    codes, values = _to_fp4(weight, scales, 32)
    return codes, scales, values


def _beside(name: str, attribute: str) -> str:
    """The name of another tensor of the same layer, or of the same stacked weight."""
    return name.removesuffix("weight") + attribute if name.endswith(".weight") else f"{name}_{attribute}"


def _whole(weight: Tensor) -> BlockShape:
    return weight.shape[-2], weight.shape[-1]


def _mxfp4(name: str, weight: Tensor, block: BlockShape) -> Encoded | None:
    """gpt-oss has its experts as (experts, in_features, out_features), and stores them the other way round."""
    if weight.ndim != 3 or weight.shape[1] % 32:
        return None
    codes, scales, values = _to_mxfp4(weight.mT)
    return {f"{name}_blocks": codes.unflatten(-1, (-1, 16)), f"{name}_scales": scales.view(torch.uint8)}, values.mT


def _block_fp8(name: str, weight: Tensor, block: BlockShape) -> Encoded:
    codes, scales, values = _to_fp8(weight, block)
    return {name: codes, f"{name}_scale_inv": scales}, values


def _tensor_fp8(name: str, weight: Tensor, block: BlockShape, scale: str | None = None) -> Encoded:
    codes, scales, values = _to_fp8(weight, _whole(weight), Tensor.bfloat16)
    key = _beside(name, scale) if scale and weight.ndim == 2 else f"{name}_scale_inv"
    of_inputs = torch.ones(weight.shape[:-2], dtype=torch.bfloat16)
    scales = scales.squeeze() if weight.ndim == 2 else scales
    return {name: codes, key: scales, _beside(name, "activation_scale"): of_inputs}, values


def _power_of_two_fp8(name: str, weight: Tensor, block: BlockShape) -> Encoded:
    if ".experts." in name and weight.shape[-1] % 32 == 0:
        codes, scales, values = _to_mxfp4(weight)
        codes = codes.view(torch.int8)
    else:
        codes, scales, values = _to_fp8(weight, block, _power_of_two)
    return {name: codes, _beside(name, "scale") if weight.ndim == 2 else f"{name}_scale_inv": scales}, values


def _mxfp8(name: str, weight: Tensor, block: BlockShape) -> Encoded:
    codes, scales, values = _to_fp8(weight, (1, 32), _power_of_two)
    return {name: codes, f"{name}_scale_inv": scales.view(torch.uint8)}, values


def _row_fp8(name: str, weight: Tensor, block: BlockShape) -> Encoded:
    codes, scales, values = _to_fp8(weight, (1, weight.shape[-1]))
    return {name: codes, f"{name}_scale": scales}, values


def _modelopt_fp8(name: str, weight: Tensor, block: BlockShape) -> Encoded:
    codes, scales, values = _to_fp8(weight, _whole(weight))
    return {name: codes, f"{name}_scale": scales.squeeze(), _beside(name, "input_scale"): torch.ones(())}, values


def _modelopt_nvfp4(name: str, weight: Tensor, block: BlockShape) -> Encoded | None:
    if weight.shape[-1] % 16:
        return None
    factor = _largest(weight, _whole(weight)) / (_FP4_MOST * _FP8_MOST)
    scales = (_largest(weight, (1, 16)) / _FP4_MOST / factor).clamp(2**-9, _FP8_MOST).to(torch.float8_e4m3fn)
    codes, values = _to_fp4(weight, scales.float() * factor, 16)
    tensors = {name: codes, f"{name}_scale": scales, f"{name}_scale_2": factor.squeeze()}
    return tensors | {_beside(name, "input_scale"): torch.ones(())}, values


def _compressed(format: str, weights: dict[str, Any], name: str, weight: Tensor, block: BlockShape) -> Encoded | None:
    extras.require("compressed-tensors", "This form", "compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    width = weights.get("group_size", weight.shape[-1])
    if weight.ndim != 2 or weight.shape[1] % width:
        return None
    state = {"weight": weight.bfloat16()}
    groups = state["weight"].unflatten(1, (-1, width))
    if weights["strategy"] == "tensor_group":
        state["weight_global_scale"] = generate_gparam(weight.min().float(), weight.max().float())
    least, most = groups.amin(-1), groups.amax(-1)
    if weights["strategy"] in ("block", "tensor"):
        most = _largest(weight, weights.get("block_structure") or _whole(weight)).bfloat16()
        least = -most
    state["weight_scale"], state["weight_zero_point"] = calculate_qparams(
        least, most, scheme.weights, state.get("weight_global_scale")
    )
    compressor = BaseCompressor.get_value_from_registry(format)
    stored = compressor.compress(state, scheme)
    tensors = {name.removesuffix("weight") + key: value for key, value in stored.items()}
    return tensors, compressor.decompress(stored, scheme)["weight"]


@dataclass(frozen=True)
class LowPrecisionForm:
    """
    Attributes:
        fields: the `quantization_config`, in which "weight_block_size": True stands for the block that is asked for.
        ignored: the field that lists the layers that are not quantized.
        only_experts: in a model that has any.
    """

    pack: Pack
    fields: dict[str, Any]
    ignored: str = "modules_to_not_convert"
    only_experts: bool = False


def compressed_form(format: str, only_experts: bool = False, **weights: Any) -> LowPrecisionForm:
    """One of compressed-tensors' forms. `weights` are its `QuantizationArgs`."""
    fields = {"quant_method": "compressed-tensors", "format": format, "quantization_status": "compressed"}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return LowPrecisionForm(
        partial(_compressed, format, weights), fields | {"config_groups": groups}, "ignore", only_experts
    )


_IN_BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": True}
_BY_TENSOR = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None, "dequantize": False}
_NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
FORMS = {
    "mxfp4": LowPrecisionForm(_mxfp4, {"quant_method": "mxfp4"}, only_experts=True),  # gpt-oss
    "fp8": LowPrecisionForm(_block_fp8, _IN_BLOCKS),  # DeepSeek-V3, Kimi K2, Qwen, GLM
    "fp8-ue8m0": LowPrecisionForm(
        _power_of_two_fp8, _IN_BLOCKS | {"scale_fmt": "ue8m0"}
    ),  # DeepSeek-V4, with FP4 experts
    "fp8-tensor": LowPrecisionForm(_tensor_fp8, _BY_TENSOR),  # Mistral 3 and 4
    "fp8-qscale": LowPrecisionForm(partial(_tensor_fp8, scale="qscale_weight"), _BY_TENSOR),
    "mxfp8": LowPrecisionForm(_mxfp8, {"quant_method": "mxfp8", "weight_block_size": [1, 32], "scale_fmt": "ue8m0"}),
    "fbgemm-fp8": LowPrecisionForm(
        _row_fp8, {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}
    ),  # Llama 3.1
    "int4": compressed_form("pack-quantized", True, num_bits=4, type="int", strategy="group", group_size=32),  # Kimi
    "nvfp4": compressed_form("nvfp4-pack-quantized", group_size=16, **_NVFP4),  # type: ignore[arg-type]
    "compressed-fp8": compressed_form("float-quantized", num_bits=8, type="float", strategy="channel"),
    "modelopt-fp8": LowPrecisionForm(_modelopt_fp8, {"quant_algo": "FP8"}, "exclude_modules"),  # Nemotron 3
    "modelopt-nvfp4": LowPrecisionForm(_modelopt_nvfp4, {"quant_algo": "NVFP4", "group_size": 16}, "exclude_modules"),
}


def write_low_precision(
    model: PreTrainedModel,
    folder: Path,
    form: str | LowPrecisionForm,
    widened: Path | None = None,
    block: BlockShape = (128, 128),
) -> list[str]:
    """Saves a small plain model with the matrices of its language model's blocks in a published form.

    A matrix whose rows are no multiple of the form's groups, of 16 or 32 values, is stored as it is.

    Args:
        form: a key of `FORMS`.
        widened: a folder for a plain checkpoint with the values that the form stands for, in the model's dtype.
        block: of block-scaled FP8.

    Returns:
        The stored names of the weights that were quantized.
    """
    chosen = FORMS[form] if isinstance(form, str) else form
    model.save_pretrained(folder)
    if widened is not None:
        shutil.copytree(folder, widened, dirs_exist_ok=True)
    file = folder / SAFE_WEIGHTS_NAME
    stored_as = ConvertedReader(Reader([str(file)]), meta_twin(model)).stored_as
    stored = {name: value.clone() for name, value in load_file(file).items()}
    plain = dict(stored)
    quantized: dict[str, str] = {}  # each stored name, with its module's path
    for name in _matrices(model, chosen.only_experts):
        for key in stored_as[name]:
            if (packed := chosen.pack(key, plain[key], block)) is not None:
                plain[key] = packed[1].to(stored.pop(key).dtype)
                stored |= packed[0]
                quantized[key] = name.rpartition(".")[0]
    if not quantized:
        raise ValueError(f"No matrix of this {type(model).__name__} has sizes that fit the form {form}.")

    for target, tensors in ((folder, stored), (widened, plain)):
        if target is not None:
            dense = {name: value.contiguous() for name, value in tensors.items()}
            save_file(dense, target / SAFE_WEIGHTS_NAME, {"format": "pt"})
    linear = [path for path, module in model.named_modules() if isinstance(module, nn.Linear)]
    fields = chosen.fields | {chosen.ignored: [path for path in linear if path not in quantized.values()]}
    if fields.get("weight_block_size") is True:
        fields["weight_block_size"] = list(block)
    _write_fields(folder, fields, in_text_config=chosen.only_experts)
    return list(quantized)


def _matrices(model: PreTrainedModel, only_experts: bool) -> list[str]:
    """The names in memory of the weights that publishers quantize."""
    is_covered = quantizes_module(model, None)
    in_decoder = set(model.get_decoder().modules())
    modules = {path: module for path, module in model.named_modules() if module in in_decoder and is_covered(path)}
    experts = [
        f"{path}.{name}"
        for path, module in modules.items()
        for name, parameter in module.named_parameters(recurse=False)
        if (is_expert_stack(module) or calling_of(module)) and parameter.ndim == 3
    ]
    linear = [path for path, module in modules.items() if isinstance(module, nn.Linear) and not path.endswith(_ROUTERS)]
    return experts if experts and only_experts else [*experts, *(f"{path}.weight" for path in linear)]


def _write_fields(folder: Path, fields: dict[str, Any], in_text_config: bool) -> None:
    if "quant_algo" in fields:  # NVIDIA's checkpoints say it in a file of their own
        contents = {"producer": {"name": "modelopt"}, "quantization": fields}
        (folder / "hf_quant_config.json").write_text(json.dumps(contents))
        return
    config = json.loads((folder / CONFIG_NAME).read_text())
    owner = config.get("text_config", config) if in_text_config else config
    owner["quantization_config"] = fields
    (folder / CONFIG_NAME).write_text(json.dumps(config))
