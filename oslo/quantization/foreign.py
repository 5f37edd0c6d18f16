"""Quantization methods other than bitsandbytes', which transformers loads for a model that is not sharded."""

from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.quantizers import AutoQuantizationConfig

from oslo.quantization.config import foreign_method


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
