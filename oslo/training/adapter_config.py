"""peft's config for the adapter that a run describes."""

import dataclasses
from typing import TYPE_CHECKING, Annotated, Any, get_type_hints

import transformers
from pydantic import Field, TypeAdapter, ValidationError

from oslo.adapters.targets import ImageParts, default_targets
from oslo.training.presets import PeftType

if TYPE_CHECKING:
    from oslo.training.config import TrainConfig

_Number = Annotated[int | float, Field(allow_inf_nan=False)]
# Where peft takes more than its annotations say, or they do not say what a mapping holds.
_TYPES: dict[str, Any] = {
    "lora_alpha": _Number,
    "lora_dropout": Annotated[float, Field(ge=0, le=1)],
    "init_lora_weights": Annotated[bool | str, Field(union_mode="left_to_right")],
    "rank_pattern": dict[str, int],
    "alpha_pattern": dict[str, _Number],
}


def adapter_config(config: "TrainConfig", whole: transformers.PreTrainedModel) -> Any:
    if config.peft_type == PeftType.ALL:
        return None
    import peft

    kinds: dict[PeftType, tuple[Any, dict[str, Any]]] = {
        PeftType.LoRA: (peft.LoraConfig, {"r": 16, "lora_alpha": 32}),
        PeftType.PTuning: (peft.PromptEncoderConfig, {"num_virtual_tokens": 20, "encoder_hidden_size": 128}),
        PeftType.PromptTuning: (peft.PromptTuningConfig, {"num_virtual_tokens": 20}),
    }
    cls, defaults = kinds[config.peft_type]
    given = {key: value for key, value in (config.peft_config or {}).items() if value is not None}
    if unknown := given.keys() - {field.name for field in dataclasses.fields(cls)}:
        raise ValueError(f"peft_config has {min(unknown)!r}, which is no argument of peft's {cls.__name__}.")
    types = get_type_hints(cls) | _TYPES
    given = {name: _as_meant(name, value, types[name]) for name, value in given.items()}
    if config.peft_type == PeftType.LoRA and "target_modules" not in given:
        defaults |= default_targets(whole, image_parts(config))
    return cls(**{"task_type": "CAUSAL_LM"} | defaults | given)


def _as_meant(name: str, value: Any, kind: Any) -> Any:
    """Converts a value to its argument's type. peft checks none, and would take the text "false" for true."""
    if dataclasses.is_dataclass(value) or (isinstance(value, dict) and name.endswith(("_config", "_kwargs"))):
        return value  # a nested config, which peft builds itself
    try:
        converted = TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        raise ValueError(f"peft_config has {name}={value!r}. {error.errors()[0]['msg']}.") from None
    if isinstance(value, bool) and not isinstance(converted, bool):
        raise ValueError(f"peft_config has {name}={value!r}, but {name} is not a switch.")
    return converted


def image_parts(config: "TrainConfig") -> ImageParts:
    """Those that the run trains."""
    if not config.images:
        return "none"
    return "projectors" if config.freeze_tower else "all"
