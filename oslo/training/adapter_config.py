"""peft's config for the adapter that a run describes."""

import dataclasses
import re
from typing import TYPE_CHECKING, Annotated, Any, get_type_hints

import transformers
from pydantic import Field, TypeAdapter, ValidationError

from oslo.compat.linear import is_linear
from oslo.compat.peft import takes_lora
from oslo.families import anatomy_of
from oslo.families.vision import image_modules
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
        PeftType.LoRA: (
            peft.LoraConfig,
            {"r": 16, "lora_alpha": 32, "target_modules": _default_targets(config, whole)},
        ),
        PeftType.PTuning: (peft.PromptEncoderConfig, {"num_virtual_tokens": 20, "encoder_hidden_size": 128}),
        PeftType.PromptTuning: (peft.PromptTuningConfig, {"num_virtual_tokens": 20}),
    }
    cls, defaults = kinds[config.peft_type]
    given = {key: value for key, value in (config.peft_config or {}).items() if value is not None}
    if unknown := given.keys() - {field.name for field in dataclasses.fields(cls)}:
        raise ValueError(f"peft_config has {min(unknown)!r}, which is no argument of peft's {cls.__name__}.")
    types = get_type_hints(cls) | _TYPES
    given = {name: _as_meant(name, value, types[name]) for name, value in given.items()}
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


def _default_targets(config: "TrainConfig", whole: transformers.PreTrainedModel) -> str:
    """The linear layers of the blocks and, in a run with images, those on the images' way that are not frozen."""
    tower, projectors = image_modules(whole)
    is_of_text_form = type(whole.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if not tower or (is_of_text_form and not config.images and not config.freeze_tower):
        return _block_layers(whole)
    modules = {
        f"{path}.{name}": layer
        for path, stack in anatomy_of(whole).stacks.items()
        for name, layer in stack.named_modules()
    }
    if config.images:
        modules |= projectors if config.freeze_tower else projectors | tower
    paths = (re.escape(path) for path, layer in modules.items() if is_linear(layer))
    return "|".join(sorted({re.sub(r"(?<=\.)\d+(?=\\\.)", r"\\d+", path) for path in paths}))


def _block_layers(whole: transformers.PreTrainedModel) -> str:
    """A pattern, since peft takes a list's `up_proj` to mean the stacked experts as well."""
    patterns = []
    for path, stack in anatomy_of(whole).stacks.items():
        names = {name for block in stack for name, layer in block.named_modules() if is_linear(layer)}
        names = {name for name in names if takes_lora(whole, name.rpartition(".")[2])}
        patterns.append(
            rf"(.*\.)?{re.escape(path.rpartition('.')[2])}\.\d+\.({'|'.join(sorted(map(re.escape, names)))})"
        )
    return "|".join(patterns)
