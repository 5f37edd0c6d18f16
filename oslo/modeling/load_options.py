"""The arguments of transformers' `from_pretrained`, other than those that override a field of the config."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from transformers import GenerationConfig, PreTrainedConfig

from oslo.checkpoint.hub import HUB_OPTIONS, HubOptions

# An internal argument of `from_pretrained_with_parallel`. It marks the source as the base of an adapter, whose own
# adapter is then passed over, and has the fields of the config with which that adapter was trained.
AS_BASE = "as_base"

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


@dataclass
class LoadOptions:
    hub: HubOptions
    config: PreTrainedConfig | str | None  # or where to read it, if not in the source
    config_changes: dict[str, Any]
    quantization_config: Any
    variant: str | None
    use_safetensors: bool | None
    key_mapping: dict[str, str] | None
    ignore_mismatched_sizes: bool
    generation_config: GenerationConfig | None
    dtype: torch.dtype | str | None  # None is the checkpoint's own
    implementations: dict[str, Any]  # `attn_implementation` and `experts_implementation`, if they were given
    stays_on_host: bool  # device_map="cpu": the weights wait there for ZeRO 3 to partition them

    @classmethod
    def take_from(cls, kwargs: dict[str, Any]) -> Self:
        """Removes these arguments from `kwargs`."""
        stays_on_host = kwargs.get("device_map") == "cpu"
        if stays_on_host:
            del kwargs["device_map"]
        for name, reason in _REFUSED.items():
            if kwargs.pop(name, None) is not None:
                raise ValueError(f"from_pretrained_with_parallel does not take {name}: {reason}.")
        for name in (*_NO_EFFECT, "adapter_name"):
            kwargs.pop(name, None)
        dtypes = (kwargs.pop("dtype", None), kwargs.pop("torch_dtype", None))
        if any(isinstance(dtype, dict) for dtype in dtypes):
            raise ValueError("from_pretrained_with_parallel takes one dtype for the whole model, and not a dict.")
        return cls(
            hub={name: kwargs.pop(name) for name in HUB_OPTIONS if name in kwargs},
            config=kwargs.pop("config", None),
            config_changes=kwargs.pop(AS_BASE, {}),
            quantization_config=kwargs.pop("quantization_config", None),
            variant=kwargs.pop("variant", None),
            use_safetensors=kwargs.pop("use_safetensors", None),
            key_mapping=kwargs.pop("key_mapping", None),
            ignore_mismatched_sizes=kwargs.pop("ignore_mismatched_sizes", False),
            generation_config=kwargs.pop("generation_config", None),
            dtype=next((dtype for dtype in dtypes if dtype not in (None, "auto")), None),
            implementations={name: kwargs.pop(name) for name in _IMPLEMENTATIONS if name in kwargs},
            stays_on_host=stays_on_host,
        )
