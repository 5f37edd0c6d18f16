"""What a model's `quantization_config` asks for, which layers it covers, and who can load it."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from transformers import BitsAndBytesConfig, PreTrainedConfig, PreTrainedModel
from transformers.quantizers import AutoQuantizationConfig

BITSANDBYTES = "bitsandbytes"
FP8 = "fp8"
_UNNAMED = "an unnamed method"


def fields_in(config: PreTrainedConfig) -> dict[str, Any]:
    """The model's `quantization_config` as it would be in config.json. Empty if it has none."""
    return _as_fields(getattr(config, "quantization_config", None))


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


def is_block_fp8(fields: Mapping[str, Any]) -> bool:
    return method_of(fields) == FP8 and bool(fields.get("weight_block_size"))


def foreign_method(config: PreTrainedConfig) -> str | None:
    """The name of the model's quantization method, if only transformers can load it."""
    fields = fields_in(config)
    if method_of(fields) == BITSANDBYTES or is_block_fp8(fields):
        return None
    return method_of(fields)


def is_quantized(config: PreTrainedConfig) -> bool:
    """Whether a model with this config holds quantized layers. Block-scaled FP8 is widened as it is read."""
    fields = fields_in(config)
    return bool(fields) and not is_block_fp8(fields)


def request(config: PreTrainedConfig, quantization: object) -> None:
    """Puts the argument `quantization_config` into the model's config, and checks what that then says.

    Args:
        config: the checkpoint's, which is changed in place.
        quantization: one of transformers' quantization configs, its fields as a dict, or None.
    """
    stored = fields_in(config)
    wanted = _as_fields(quantization)
    if wanted and is_quantized(config) and _format_name(stored) != _format_name(wanted):
        raise ValueError(
            f"The model is quantized with {_format_name(stored)} already, so it cannot be loaded as "
            f"{_format_name(wanted)}. Leave the quantization out, or load the unquantized checkpoint."
        )
    if is_block_fp8(wanted) and not is_block_fp8(stored):
        raise ValueError("oslo reads FP8 checkpoints, but does not quantize to FP8. Use a BitsAndBytesConfig.")
    unknown = wanted.keys() - BitsAndBytesConfig().to_dict().keys()
    if unknown and method_of(wanted) in (BITSANDBYTES, _UNNAMED):
        raise ValueError(f"quantization_config has {min(unknown)!r}, which is no setting of BitsAndBytesConfig.")
    if method_of(wanted) == _UNNAMED:
        raise ValueError("quantization_config needs load_in_4bit=True or load_in_8bit=True.")
    if wanted:
        config.quantization_config = copy.deepcopy(quantization)
    if not is_quantized(config):
        vars(config).pop("quantization_config", None)
    if (settings := bitsandbytes_config(config)) is not None:
        config.quantization_config = settings
        if settings.load_in_8bit and settings.llm_int8_threshold != BitsAndBytesConfig().llm_int8_threshold:
            warnings.warn(
                "llm_int8_threshold has no effect: oslo quantizes weights, and not activations.", stacklevel=4
            )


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
    settings = BitsAndBytesConfig.from_dict(fields)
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
            "and FSDP2, or load an unquantized, bitsandbytes or block-scaled FP8 checkpoint."
        )
    if getattr(model, "hf_quantizer", None) is not None:
        raise ValueError(
            f"oslo cannot shard a model that transformers has quantized with {method_of(fields_in(model.config))}. "
            "Load it with from_pretrained_with_parallel, which quantizes each rank's slices."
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
