"""Compares settings that a checkpoint has stored with those of the run that resumes it."""

import json
from collections.abc import Collection, Mapping
from enum import Enum
from typing import Any


def comparable(value: Any, without: Collection[str] = ()) -> Any:
    """The value as JSON returns it, less the keys in `without` at any depth. Of an unknown object, only its type."""
    if isinstance(value, Enum):
        value = value.value
    if isinstance(value, Mapping):
        return {str(key): comparable(item, without) for key, item in value.items() if key not in without}
    if isinstance(value, set | frozenset):
        return sorted((comparable(item, without) for item in value), key=json.dumps)
    if isinstance(value, list | tuple):
        return [comparable(item, without) for item in value]
    if isinstance(value, bool | int | float | str | None):
        return value
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__


def flattened(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested mappings as one, with dotted names."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat |= flattened(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def changes(saved: Mapping[str, Any], present: Mapping[str, Any], prefix: str = "") -> list[str]:
    """A phrase for each key whose value has changed.

    A key that only one side has is passed over, since releases of other libraries add and drop some.
    """
    changed = [key for key in saved if key in present and saved[key] != present[key]]
    return [f"{prefix}{key}={saved[key]}, not {present[key]}" for key in changed]
