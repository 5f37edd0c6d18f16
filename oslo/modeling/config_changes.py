"""How one config differs from another, as plain data that can be stored and applied again.

A field of a part's config has a dotted name, such as `text_config.rope_parameters`.
"""

import json
from typing import Any

from transformers import PreTrainedConfig

# These describe a file or a process, and not the model.
_INCIDENTAL = ("architectures", "dtype", "transformers_version", "use_cache", "return_dict")


def fields_of(config: PreTrainedConfig) -> dict[str, Any]:
    """The config's fields by dotted name, with the values that they would have after a round trip through JSON."""
    fields: dict[str, Any] = {}
    for name, value in config.to_dict().items():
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
        *path, field = name.split(".")
        part = config
        for step in path:
            part = getattr(part, step, None)
            if part is None:
                raise ValueError(f"Cannot set {name}: the config of this {config.model_type} model has no {step}.")
        if field == "id2label":  # JSON has made text of its keys
            value = {int(index): label for index, label in value.items()}
        setattr(part, field, value)
