"""peft's config for the adapter that a run describes."""

import dataclasses
import re
from typing import Any

import transformers

from oslo.families import anatomy_of
from oslo.modules.linear import is_linear
from oslo.training.options import TrainOptions
from oslo.training.presets import PeftType


def adapter_config(config: TrainOptions, whole: transformers.PreTrainedModel) -> Any:
    if config.peft_type == PeftType.ALL:
        return None
    import peft

    kinds: dict[PeftType, tuple[Any, dict[str, Any]]] = {
        PeftType.LoRA: (peft.LoraConfig, {"r": 16, "lora_alpha": 32, "target_modules": _block_layers(whole)}),
        PeftType.PTuning: (peft.PromptEncoderConfig, {"num_virtual_tokens": 20, "encoder_hidden_size": 128}),
        PeftType.PromptTuning: (peft.PromptTuningConfig, {"num_virtual_tokens": 20}),
    }
    cls, defaults = kinds[config.peft_type]
    given = {key: value for key, value in (config.peft_config or {}).items() if value is not None}
    if unknown := given.keys() - {field.name for field in dataclasses.fields(cls)}:
        raise ValueError(f"peft_config has {min(unknown)!r}, which is no argument of peft's {cls.__name__}.")
    return cls(**{"task_type": "CAUSAL_LM"} | defaults | given)


def _block_layers(whole: transformers.PreTrainedModel) -> str:
    """A pattern, since peft takes a list's `up_proj` to mean the stacked experts as well."""
    patterns = []
    for path, stack in anatomy_of(whole).stacks.items():
        names = {name for block in stack for name, layer in block.named_modules() if is_linear(layer)}
        patterns.append(
            rf"(.*\.)?{re.escape(path.rpartition('.')[2])}\.\d+\.({'|'.join(sorted(map(re.escape, names)))})"
        )
    return "|".join(patterns)
