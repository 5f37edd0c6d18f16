"""What a model's `quantization_config` asks for, which layers it covers, and who can load it."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from transformers import BitsAndBytesConfig, PreTrainedConfig, PreTrainedModel
from transformers.quantizers import AutoQuantizationConfig

BITSANDBYTES = "bitsandbytes"
COMPRESSED_TENSORS = "compressed-tensors"
MODELOPT = "modelopt"
_UNNAMED = "an unnamed method"
# The methods of the published forms, which oslo reads by slices and does not write.
_PUBLISHED = ("fp8", "mxfp8", "fbgemm_fp8", "mxfp4", COMPRESSED_TENSORS, MODELOPT)
_MODELOPT_ALGORITHMS = (
    *("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8"),
    *("NVFP4", "W4A16_NVFP4", "NVFP4_W4A16", "MIXED_PRECISION"),
)
# Two fields of oslo's own, which a model's `quantization_config` has in memory.
WIDENED = "widened_modules"  # beside a published form's: the ends of the names of modules that do not keep it
HAS_EXPERTS = "quantize_experts"  # beside bitsandbytes': stacked experts are quantized too

Dequantize = bool | Sequence[str] | None  # the argument of `from_pretrained_with_parallel`


def fields_in(config: PreTrainedConfig) -> dict[str, Any]:
    """The `quantization_config` of the model or its language model, as it would be in config.json. It may be empty."""
    own = getattr(config, "quantization_config", None)
    return _as_fields(own or getattr(config.get_text_config(decoder=True), "quantization_config", None))


def _as_fields(quantization: object) -> dict[str, Any]:
    if not quantization:
        return {}
    if isinstance(quantization, Mapping):
        return dict(quantization)
    if not hasattr(quantization, "quant_method") or not hasattr(quantization, "to_dict"):
        raise TypeError(f"quantization_config must be a BitsAndBytesConfig or a dict, not {quantization!r}.")
    return quantization.to_dict()


def method_of(fields: Mapping[str, Any]) -> str | None:
    """The name of the quantization method, such as "bitsandbytes" or "gptq". None if there is no quantization."""
    if not fields:
        return None
    if fields.get("load_in_4bit") or fields.get("load_in_8bit"):  # older checkpoints name no method
        return BITSANDBYTES
    method = fields.get("quant_method", _UNNAMED)
    return str(getattr(method, "value", method))


def is_published(fields: Mapping[str, Any]) -> bool:
    """Whether they describe one of the forms that oslo widens, or under an adapter keeps as it is stored."""
    return method_of(fields) in _PUBLISHED and _obstacle(fields) is None


def _obstacle(fields: Mapping[str, Any]) -> str | None:
    """What a compressed-tensors checkpoint has besides quantized weights, which only transformers can then load."""
    if method_of(fields) != COMPRESSED_TENSORS:
        return None
    if (fields.get("sparsity_config") or {}).get("format", "dense") != "dense":
        return "sparsity_config"
    if fields.get("transform_config"):
        return "transform_config"
    return "dense weights" if fields.get("config_groups") and fields.get("format", "dense") == "dense" else None


def foreign_method(config: PreTrainedConfig) -> str | None:
    """The name of the model's quantization method, if only transformers can load it."""
    fields = fields_in(config)
    if method_of(fields) == BITSANDBYTES or is_published(fields):
        return None
    obstacle = _obstacle(fields)
    return f"{method_of(fields)} and {obstacle}" if obstacle else method_of(fields)


def is_quantized(config: PreTrainedConfig) -> bool:
    """Whether a model holds quantized weights. Takes its own config, and not that of its checkpoint."""
    return bool(fields_in(config))


def asks_to_dequantize(quantization: object) -> bool:
    """Whether the argument `quantization_config` is one such as `Mxfp4Config(dequantize=True)`."""
    if isinstance(quantization, Mapping):
        return bool(quantization.get("dequantize"))
    return bool(getattr(quantization, "dequantize", False))


def forget_published(config: PreTrainedConfig) -> None:
    """Makes the config that of a model whose weights have been widened."""
    for part in (config, config.get_text_config(decoder=True)):
        fields = _as_fields(getattr(part, "quantization_config", None))
        if not fields or is_published(fields):
            vars(part).pop("quantization_config", None)


def keep_published(config: PreTrainedConfig, fields: Mapping[str, Any], dequantize: Dequantize) -> None:
    """Makes a widened model's config that of one which holds its weights as `fields` say, if `dequantize` asks so."""
    if dequantize not in (None, True) and is_published(fields) and not is_quantized(config):
        config.quantization_config = {**fields, WIDENED: list(dequantize or ())}  # type: ignore[arg-type]


def request(config: PreTrainedConfig, quantization: object, quantize_experts: bool | None = None) -> None:
    """Puts the argument `quantization_config` into the model's config, and checks what that then says.

    A published form is taken out of it, since its weights are widened unless `keep_published` follows.

    Args:
        config: the checkpoint's, which is changed in place.
        quantization: one of transformers' quantization configs, its fields as a dict, or None.
        quantize_experts: by default they are if `quantization` is given, and otherwise as the config says.
    """
    stored = fields_in(config)
    wanted = _as_fields(quantization)
    if method_of(stored) == MODELOPT and stored.get("quant_algo") not in _MODELOPT_ALGORITHMS:
        raise ValueError(f"oslo does not read ModelOpt's {stored.get('quant_algo')}. Load another checkpoint.")
    if method_of(wanted) in _PUBLISHED and not foreign_method(config):
        _check_loading_options(stored, wanted, asks_to_dequantize(quantization))
        wanted = {}
    forget_published(config)
    if wanted and is_quantized(config) and _format_name(stored) != _format_name(wanted):
        _refuse_another(stored, wanted)
    if quantize_experts is None:
        quantize_experts = wanted.get(HAS_EXPERTS, True) if wanted else stored.get(HAS_EXPERTS, False)
    wanted.pop(HAS_EXPERTS, None)
    unknown = wanted.keys() - BitsAndBytesConfig().to_dict().keys()
    if unknown and method_of(wanted) in (BITSANDBYTES, _UNNAMED):
        raise ValueError(f"quantization_config has {min(unknown)!r}, which is no setting of BitsAndBytesConfig.")
    if method_of(wanted) == _UNNAMED:
        raise ValueError("quantization_config needs load_in_4bit=True or load_in_8bit=True.")
    if wanted:
        config.quantization_config = copy.deepcopy(quantization)
    if (settings := bitsandbytes_config(config)) is not None:
        config.quantization_config = settings
        note_experts(config, bool(quantize_experts))
        if settings.load_in_8bit and settings.llm_int8_threshold != BitsAndBytesConfig().llm_int8_threshold:
            warnings.warn(
                "llm_int8_threshold has no effect: oslo quantizes weights, and not activations.", stacklevel=4
            )


def _check_loading_options(stored: Mapping[str, Any], wanted: Mapping[str, Any], dequantizes: bool) -> None:
    """The config of a published form can only say how a checkpoint in that form is loaded."""
    if not stored and not dequantizes:
        method = method_of(wanted)
        raise ValueError(
            f"oslo reads {method} checkpoints, but does not quantize to {method}. Use a BitsAndBytesConfig."
        )
    if stored and str(method_of(stored)).replace("mxfp8", "fp8") != str(method_of(wanted)).replace("mxfp8", "fp8"):
        _refuse_another(stored, wanted)


def _refuse_another(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> NoReturn:
    raise ValueError(
        f"The model is quantized with {_format_name(stored)} already, so it cannot be loaded as "
        f"{_format_name(wanted)}. Leave the quantization out, or load the unquantized checkpoint."
    )


def note_experts(config: PreTrainedConfig, are_quantized: bool) -> None:
    """The field is absent unless it is true, as in the records of releases that quantized no experts."""
    fields = vars(config.quantization_config)
    fields.pop(HAS_EXPERTS, None)
    if are_quantized:
        fields[HAS_EXPERTS] = True


def leaves_experts(fields: Mapping[str, Any]) -> bool:
    """Whether a record's `quantization_config` is bitsandbytes', with any stacked experts in the model's dtype."""
    return method_of(fields) == BITSANDBYTES and not fields.get(HAS_EXPERTS)


def with_quantization(
    model_args: Mapping[str, Any], name: str | None, dtype: torch.dtype | str | None
) -> dict[str, Any]:
    """The loading arguments, with the `quantization_config` that the setting `quantization` stands for.

    Its products are in the model's dtype, which is `dtype` unless the arguments name one.
    """
    if name is None:
        return dict(model_args)
    if model_args.get("quantization_config"):
        raise ValueError("Both quantization and model_args.quantization_config are given. Leave one of them out.")
    kind, _, double = name.partition("-")
    fields: dict[str, Any] = {"load_in_8bit": True}
    if kind != "int8":
        fields = {"load_in_4bit": True, "bnb_4bit_quant_type": kind, "bnb_4bit_use_double_quant": bool(double)}
        dtypes = (model_args.get("dtype"), model_args.get("torch_dtype"), dtype, "float32")
        chosen = next(one for one in dtypes if one not in (None, "auto"))
        fields["bnb_4bit_compute_dtype"] = str(chosen).removeprefix("torch.")
    return {**model_args, "quantization_config": fields}


def _format_name(fields: Mapping[str, Any]) -> str | None:
    if method_of(fields) != BITSANDBYTES:
        return method_of(fields)
    return "int8" if fields.get("load_in_8bit") else fields.get("bnb_4bit_quant_type", "fp4")


def bitsandbytes_config(config: PreTrainedConfig) -> BitsAndBytesConfig | None:
    """The model's quantization, if it is bitsandbytes'. Raises if that has a setting that oslo cannot honour."""
    fields = fields_in(config)
    if method_of(fields) != BITSANDBYTES:
        return None
    settings = BitsAndBytesConfig.from_dict({name: value for name, value in fields.items() if name != HAS_EXPERTS})
    if not settings.is_quantizable():
        raise ValueError("quantization_config needs load_in_4bit=True or load_in_8bit=True.")
    if settings.quantization_method() is None:
        raise ValueError(f'bnb_4bit_quant_type must be "nf4" or "fp4", not {settings.bnb_4bit_quant_type!r}.')
    if settings.load_in_8bit and settings.llm_int8_has_fp16_weight:
        raise ValueError("llm_int8_has_fp16_weight keeps the 16-bit weights. Leave it out, or do not quantize.")
    return settings


def check_shardable(model: PreTrainedModel) -> None:
    """Raises if the whole model's quantization does not let ranks hold different parts of it."""
    if method := foreign_method(model.config):
        raise ValueError(
            f"oslo cannot shard a model that is quantized with {method}. Leave out tensor ranks, stages, expert ranks "
            "and FSDP2, or load a checkpoint that is unquantized, or in a form that docs/quantization.md lists."
        )
    if getattr(model, "hf_quantizer", None) is not None:
        raise ValueError(
            f"oslo cannot shard a model that transformers has quantized with {method_of(fields_in(model.config))}. "
            "Load it with from_pretrained_with_parallel, which reads and quantizes each rank's slices."
        )


def load_whole(
    cls: type[PreTrainedModel], config: PreTrainedConfig, device: torch.device, hub: dict[str, Any], **options: Any
) -> PreTrainedModel:
    """Loads the checkpoint that the config names, with the quantization that it has or that the config asks for.

    Args:
        hub: the options with which the checkpoint is found.
        **options: `from_pretrained`'s others. None stands for a default.
    """
    source = str(config.name_or_path)
    stored, _ = PreTrainedConfig.get_config_dict(source, **hub)
    stored_tokens = stored.get("text_config", stored).get("vocab_size")
    if stored_tokens not in (None, config.get_text_config().vocab_size):
        raise ValueError(
            f"oslo cannot resize the vocabulary of a model that is quantized with {foreign_method(config)}."
        )
    if not stored.get("quantization_config"):  # in the config, it would say that the checkpoint is quantized
        wanted = vars(config).pop("quantization_config")
        options["quantization_config"] = (
            AutoQuantizationConfig.from_dict(wanted) if isinstance(wanted, dict) else wanted
        )
    given = {name: value for name, value in options.items() if value is not None}
    return cls.from_pretrained(source, config=config, device_map={"": device}, **hub, **given)
