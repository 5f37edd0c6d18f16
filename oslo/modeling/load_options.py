"""The arguments of transformers' `from_pretrained`, other than those that override a field of the config."""

from dataclasses import dataclass, field
from typing import Any, Self

import torch
from transformers import GenerationConfig, PreTrainedConfig
from transformers.utils.quantization_config import QuantizationConfigMixin

from oslo.checkpoint.hub import HUB_OPTIONS, HubOptions

# An internal argument of `from_pretrained_with_parallel`. It marks the source as the base of an adapter, whose own
# adapter is then passed over, and has the fields of the config with which that adapter was trained.
AS_BASE = "as_base"

_TAKEN_AS_THEY_ARE = (
    *("config", "generation_config", "quantization_config"),
    *("variant", "use_safetensors", "key_mapping", "ignore_mismatched_sizes"),
)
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


def _take(kwargs: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: kwargs.pop(name) for name in names if name in kwargs}


@dataclass
class LoadOptions:
    hub: HubOptions = field(default_factory=dict)
    config: PreTrainedConfig | str | None = None  # or where to read it, if not in the source
    config_changes: dict[str, Any] = field(default_factory=dict)
    quantization_config: QuantizationConfigMixin | dict[str, Any] | None = None
    variant: str | None = None
    use_safetensors: bool | None = None
    key_mapping: dict[str, str] | None = None
    ignore_mismatched_sizes: bool = False
    generation_config: GenerationConfig | None = None
    dtype: torch.dtype | str | None = None  # None is the checkpoint's own
    implementations: dict[str, Any] = field(default_factory=dict)  # of attention and experts, if they were given
    stays_on_host: bool = False  # device_map="cpu": the weights wait there for ZeRO 3 to partition them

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
