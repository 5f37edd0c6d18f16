"""Saving a model in another dtype than it has in memory."""

import copy
from collections.abc import Mapping

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from oslo.checkpoint.load import keep_precise_weights
from oslo.compat.transformers_private import build_on_meta

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def dtype_name(dtype: torch.dtype) -> str:
    """As a config has it, such as "bfloat16"."""
    return str(dtype).removeprefix("torch.")


def as_dtype(value: torch.dtype | str) -> torch.dtype:
    """From a floating-point dtype, or a name such as "bf16" or "bfloat16"."""
    dtype = DTYPES.get(value, getattr(torch, value, None)) if isinstance(value, str) else value
    if dtype not in (*DTYPES.values(), torch.float64):
        raise ValueError(f"The dtype to save in must be fp32, bf16 or fp16, not {value!r}.")
    return dtype


def with_dtype(config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedConfig:
    """A copy, in which the configs of the model's parts have that dtype too."""
    config = copy.deepcopy(config)
    for part in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        if part is not None:
            part.dtype = dtype
    return config


def dtypes_when_loaded(
    cls: type[PreTrainedModel] | None, config: PreTrainedConfig, dtype: torch.dtype, tensors: Mapping[str, Tensor]
) -> dict[str, torch.dtype]:
    """The dtype of each floating-point tensor after `from_pretrained(dtype=dtype)`, which keeps some in fp32.

    Args:
        cls: the model's class. With None, every such tensor gets `dtype`.
    """
    loaded: Mapping[str, Tensor] = {}
    if cls is not None:
        model = build_on_meta(cls, copy.deepcopy(config), dtype=dtype)
        keep_precise_weights(model)
        loaded = model.state_dict()
    names = [name for name, like in tensors.items() if like.is_floating_point()]
    return {name: loaded[name].dtype if name in loaded else dtype for name in names}


def cast(name: str, value: Tensor, dtype: torch.dtype) -> Tensor:
    """Refuses to turn a finite value into an infinite one, as fp16 would beyond 65,504."""
    result = value.to(dtype)
    if result is not value and result.isinf().any() and not torch.equal(result.isinf(), value.isinf()):
        raise FloatingPointError(f"{name} has values that are too large for {dtype_name(dtype)}. Save it in fp32.")
    return result
