"""A checkpoint's config and generation config, and the class and config that the caller's arguments make of them."""

import copy
import json
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME
from transformers.utils.quantization_config import QuantizationConfigMixin

from oslo.checkpoint import vendors
from oslo.checkpoint.hub import HUB_OPTIONS, HubOptions, locate, pinned, without
from oslo.checkpoint.source import options_for_config
from oslo.compat.transformers_private import Model, build_on_meta, takes_config
from oslo.quantization import config as quantization

# An internal argument of `from_pretrained_with_parallel`. It marks the source as the base of an adapter, whose own
# adapter is then passed over, and has the fields of the config with which that adapter was trained.
AS_BASE = "as_base"

_TAKEN_AS_THEY_ARE = (
    *("config", "generation_config", "quantization_config", "dequantize", "quantize_experts"),
    *("variant", "use_safetensors", "key_mapping", "ignore_mismatched_sizes"),
)
_MODELOPT_FILE = "hf_quant_config.json"
_NO_EFFECT = ("disable_mmap", "low_cpu_mem_usage", "trust_remote_code", "weights_only")
_IMPLEMENTATIONS = ("attn_implementation", "experts_implementation")
_REFUSED = {
    "device_map": "the layout decides where each weight goes",
    "distributed_config": "pass tensor_parallel_size instead",
    "tp_plan": "pass tensor_parallel_size instead",
    "gguf_file": "oslo reads safetensors and .bin files",
    "state_dict": "load it with from_pretrained, then call oslo.parallelize",
    "adapter_kwargs": "load the base, then call oslo.load_peft_model",
}
ClassFor = Callable[[PreTrainedConfig], type[Model]]  # gives the class to build for a config
# These describe a file or a process, and not the model.
_INCIDENTAL = ("architectures", "dtype", "transformers_version", "use_cache", "return_dict")


def _take(kwargs: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: kwargs.pop(name) for name in names if name in kwargs}


@dataclass
class LoadOptions:
    """The arguments of transformers' `from_pretrained`, other than those that override a field of the config."""

    hub: HubOptions = field(default_factory=dict)
    config: PreTrainedConfig | str | None = None  # or where to read it, if not in the source
    config_changes: dict[str, Any] = field(default_factory=dict)
    quantization_config: QuantizationConfigMixin | dict[str, Any] | None = None
    dequantize: quantization.Dequantize = None
    quantize_experts: bool | None = None
    variant: str | None = None
    use_safetensors: bool | None = None
    key_mapping: dict[str, str] | None = None
    ignore_mismatched_sizes: bool = False
    generation_config: GenerationConfig | None = None
    dtype: torch.dtype | str | None = None  # None is the checkpoint's own
    implementations: dict[str, Any] = field(default_factory=dict)  # of attention and experts, if they were given
    stays_on_host: bool = False  # device_map="cpu": the weights wait there for ZeRO 3 to partition them

    def __post_init__(self) -> None:
        if isinstance(self.dequantize, str) or not isinstance(self.dequantize, bool | list | tuple | None):
            raise TypeError(f"dequantize must be True, False or a list of modules' names, not {self.dequantize!r}.")
        if quantization.asks_to_dequantize(self.quantization_config):
            self.dequantize = True

    @classmethod
    def take_from(cls, kwargs: dict[str, Any]) -> Self:
        """Removes these arguments from `kwargs`."""
        stays_on_host = kwargs.get("device_map") == "cpu"
        if stays_on_host:
            del kwargs["device_map"]
        for name, reason in _REFUSED.items():
            if kwargs.pop(name, None) is not None:
                raise ValueError(f"from_pretrained_with_parallel does not take {name}: {reason}.")
        _take(kwargs, (*_NO_EFFECT, "adapter_name"))
        dtypes = (kwargs.pop("dtype", None), kwargs.pop("torch_dtype", None))
        if any(isinstance(dtype, dict) for dtype in dtypes):
            raise ValueError("from_pretrained_with_parallel takes one dtype for the whole model, and not a dict.")
        return cls(
            **_take(kwargs, _TAKEN_AS_THEY_ARE),
            hub=_take(kwargs, HUB_OPTIONS),
            config_changes=kwargs.pop(AS_BASE, {}),
            dtype=next((dtype for dtype in dtypes if dtype not in (None, "auto")), None),
            implementations=_take(kwargs, _IMPLEMENTATIONS),
            stays_on_host=stays_on_host,
        )


def has_config(source: str, hub: HubOptions, variant: str | None) -> bool:
    return locate(source, CONFIG_NAME, options_for_config(source, hub, variant, CONFIG_NAME)) is not None


def read_config(
    source: str, hub: HubOptions, variant: str | None, overrides: dict[str, Any]
) -> tuple[PreTrainedConfig, dict[str, Any], dict[str, Any]]:
    """The config, the file's own contents, and the overrides that name no field. No checkpoint's code is run."""
    hub = pinned(source, hub)
    if not os.path.isfile(source) and not has_config(source, hub, variant):
        place = "has" if os.path.isdir(source) else "is not a folder here, and the hub's cache or repository has"
        raise OSError(f"{source} {place} no {CONFIG_NAME}.")
    where = options_for_config(source, without(hub, "force_download"), variant, CONFIG_NAME)
    stored, _ = PreTrainedConfig.get_config_dict(source, **where)
    if (native := vendors.native_config(stored)) is not None:
        config, unused = type(native).from_dict(native.to_dict(), return_unused_kwargs=True, **overrides)
    else:
        options = {**where, **overrides, "trust_remote_code": False}
        config, unused = AutoConfig.from_pretrained(source, return_unused_kwargs=True, **options)
    unused = {name: value for name, value in unused.items() if name in overrides}
    text = config.get_text_config()  # a multimodal checkpoint keeps its language model's fields apart
    text.update(_take(unused, tuple(name for name in unused if name in vars(text))))
    return config, stored, unused


def asked_config(
    source: str, options: LoadOptions, overrides: dict[str, Any]
) -> tuple[PreTrainedConfig, dict[str, Any], dict[str, Any]]:
    """As `read_config`, where the caller may have given a config, or another place to read it."""
    stored: dict[str, Any] = {}
    if isinstance(options.config, PreTrainedConfig):
        config, unused = copy.deepcopy(options.config), overrides
    else:
        config, stored, unused = read_config(
            os.fspath(options.config or source), options.hub, options.variant, overrides
        )
    config.name_or_path = source
    return config, stored, unused


def stored_quantization(source: str, options: LoadOptions, config: PreTrainedConfig) -> dict[str, Any]:
    """The fields that say how a source is quantized, without a look at its weights. `config` is the source's."""
    if fields := quantization.fields_in(config):
        return fields
    with suppress(OSError, ValueError, KeyError):  # the weights themselves show their form, once they are read
        if path := locate(source, _MODELOPT_FILE, options.hub):
            return {**json.loads(Path(path).read_bytes())["quantization"], "quant_method": quantization.MODELOPT}
    return {}


def read_generation_config(source: str, options: LoadOptions, overrides: dict[str, Any]) -> GenerationConfig | None:
    """The one that the caller gave, or the source's. An older source has its settings in its config."""
    if options.generation_config is not None:
        return copy.deepcopy(options.generation_config)
    hub, variant = options.hub, options.variant
    if path := locate(source, GENERATION_CONFIG_NAME, options_for_config(source, hub, variant, GENERATION_CONFIG_NAME)):
        settings = GenerationConfig.from_pretrained(Path(path).parent)
        settings.update(**overrides)
        return settings
    where = options_for_config(source, without(hub, "force_download"), variant, CONFIG_NAME)
    if path := locate(source, CONFIG_NAME, where):
        return GenerationConfig.from_model_config(PreTrainedConfig.get_config_dict(path)[0])
    return None


def class_and_config(
    class_for: ClassFor[Model], config: PreTrainedConfig, tokens: int | None, options: LoadOptions
) -> tuple[type[Model], PreTrainedConfig]:
    """The class to build, and its config with the caller's changes.

    Args:
        tokens: the size to which the vocabulary is resized, if it is.
    """
    config = copy.deepcopy(config)
    cls = class_for(config)
    text = config.get_text_config()
    if not takes_config(cls, config) and takes_config(cls, text):
        # The language model of a multimodal checkpoint.
        text.name_or_path = config.name_or_path
        text.dtype = text.dtype or config.dtype
        if getattr(config, "tie_word_embeddings", False):  # the whole model follows this one, and so stores no head
            text.tie_word_embeddings = True
        if stored_quantization := getattr(config, "quantization_config", None):
            text.quantization_config = stored_quantization
        config = text
    changes = options.config_changes
    if options.quantization_config is not None:  # it replaces the one with which an adapter was trained
        changes = without(changes, "quantization_config")
    apply_changes(config, changes)
    if tokens:
        model = build_on_meta(cls, copy.deepcopy(config))
        before = fields_of(model.config)
        _resize(model, tokens)
        apply_changes(config, changes_from(before, model.config))
    quantization.request(config, options.quantization_config, options.quantize_experts)
    return cls, config


def token_tables(model: PreTrainedModel) -> set[str]:
    """The names of the tensors that `resize_token_embeddings` grows. Takes a model on the meta device."""
    grown = copy.deepcopy(model)
    _resize(grown, len(model.get_input_embeddings().get_parameter("weight")) + 1)
    before, after = model.state_dict(), grown.state_dict()
    return {name for name in before.keys() & after.keys() if before[name].shape != after[name].shape}


def _resize(model: PreTrainedModel, tokens: int) -> None:
    try:
        with torch.device("meta"):
            model.resize_token_embeddings(tokens, mean_resizing=False)
    except (NotImplementedError, TypeError) as error:
        raise ValueError(f"oslo cannot resize the vocabulary of {type(model).__name__}: {error}") from error


def fields_of(config: PreTrainedConfig) -> dict[str, Any]:
    """The config's fields as JSON would give them back, by names such as `text_config.rope_parameters`."""
    fields: dict[str, Any] = {}
    for name, value in config.to_dict().items():
        if name == "quantization_config" and quantization.is_published(value or {}):
            continue  # the weights have the same values when they are widened
        part = getattr(config, name, None) if name in config.sub_configs else None
        if isinstance(part, PreTrainedConfig):
            fields |= {f"{name}.{inner}": inner_value for inner, inner_value in fields_of(part).items()}
        elif name not in _INCIDENTAL and not name.startswith("_"):
            fields[name] = json.loads(json.dumps(value, default=str))
    return fields


def changes_from(original: dict[str, Any], config: PreTrainedConfig) -> dict[str, Any]:
    """The config's fields that differ from `original`, which `fields_of` gave."""
    return {name: value for name, value in fields_of(config).items() if original.get(name) != value}


def apply_changes(config: PreTrainedConfig, changes: dict[str, Any]) -> None:
    """Sets the fields that `changes_from` gave on the config, in place."""
    for name, value in changes.items():
        *path, last = name.split(".")
        part: PreTrainedConfig | None = config
        for step in path:
            part = getattr(part, step, None)
            if part is None:
                raise ValueError(f"Cannot set {name}: the config of this {config.model_type} model has no {step}.")
        if last == "id2label":  # JSON has made text of its keys
            value = {int(index): label for index, label in value.items()}
        setattr(part, last, value)
