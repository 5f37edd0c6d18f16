"""Checks, before any worker starts, that an adapter can run beside others on one base."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers.utils import ADAPTER_CONFIG_NAME

from oslo.checkpoint.adapter_record import FILE, LOCATION, BaseRecord
from oslo.checkpoint.hub import locate
from oslo.checkpoint.reader import Reader
from oslo.checkpoint.source import ADAPTER_WEIGHTS, first_file
from oslo.modeling.adapted_source import arguments_for_base
from oslo.serving.model_files import Place

# With any value of these, a layer computes its own output plus `scaling * B(A(x))`.
PLAIN_OPTIONS = frozenset(
    [
        *("auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision", "task_type"),
        *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
        *("r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora", "lora_bias", "lora_dropout"),
        # These act only through another option, which is checked.
        *("eva_config", "loftq_config", "megatron_core", "qalora_group_size", "ensure_weight_tying"),
    ]
)
_PLAIN_VALUES: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none", "all", "lora_only"),  # a trained bias shows among the weights
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),  # the others change the base's weights too
}
_UNSET: tuple[Any, ...] = (None, False, [])  # which any other option must be, even one that peft has yet to add


def check_adapter(name: str, place: Place) -> None:
    config = place.read_json(ADAPTER_CONFIG_NAME)
    weights_file = first_file(place.source, ADAPTER_WEIGHTS, place.hub)
    if config is None or weights_file is None:
        raise ValueError(f"adapters.{name} is {place.source}, which has no {ADAPTER_CONFIG_NAME} with its weights.")

    obstacles = [
        f"{option}={value!r}" if option in _PLAIN_VALUES else option
        for option, value in ({"peft_type": None} | config).items()
        if option not in PLAIN_OPTIONS and value not in _PLAIN_VALUES.get(option, _UNSET)
    ]
    for key, shape in Reader([weights_file]).shapes.items():
        is_lora_of_linear = (".lora_A." in key or ".lora_B." in key) and len(shape) <= 2
        if not is_lora_of_linear:
            obstacles.append(f"the weight {key}")
    if obstacles:
        raise ValueError(
            f"Only plain LoRA on linear layers can share a base, and adapters.{name} has {obstacles[0]}. "
            f"Serve it alone: oslo serve {place.source}"
        )


def check_base(name: str, place: Place, base: str, model_args: Mapping[str, Any]) -> None:
    """Refuses an adapter whose record shows that it was trained on other weights than those of `base`."""
    record_file = locate(place.source, FILE, place.hub)
    changed_base = BaseRecord.read(Path(record_file)).changed_base if record_file else None
    if changed_base and os.path.realpath(changed_base) == os.path.realpath(base):
        raise ValueError(
            f"adapters.{name} was trained after another adapter had been merged into {changed_base}. "
            "Save that merged model, and serve it as the base."
        )
    trained_with = arguments_for_base(place.source, model_args, base)
    for argument in LOCATION:
        value = trained_with.get(argument)
        if value and argument not in model_args and (argument, value) != ("revision", "main"):
            raise ValueError(
                f"adapters.{name} was trained on the {argument} {value!r} of {base}. Name the {argument} in model_args."
            )
