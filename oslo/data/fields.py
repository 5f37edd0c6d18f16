"""Reads the values of a record's fields, and keeps account of the fields that are not used."""

import ast
import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

_FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


class FieldAccount:
    """What becomes of the fields of one record, at any depth, that training does not use.

    Attributes:
        unused: the names to show in the summary.
        takes_images: whether the reader will use a message's images, which are otherwise refused.
    """

    def __init__(self, ignored: Collection[str] = (), takes_images: bool = False) -> None:
        self.takes_images = takes_images
        self._ignored = {name.strip().casefold() for name in ignored}
        self.unused: set[str] = set()

    def ignores(self, name: str) -> bool:
        return name.strip().casefold() in self._ignored

    def present(self, fields: Mapping[Any, Any]) -> dict[str, Any]:
        """The fields that have a value and are not ignored. Tables fill the cells of the others with null or NaN."""
        found = {}
        for key, value in fields.items():
            if value is None or (isinstance(value, float) and value != value):
                continue
            if self._ignored and self.ignores(str(key)):
                self.unused.add(str(key))
            else:
                found[str(key)] = value
        return found


def refusal(name: str, reason: str) -> ValueError:
    """For a field that changes what its record means, and that cannot be honoured."""
    return ValueError(f"it has {name!r}, {reason}. To train without that field, list it in ignore_fields.")


def is_blank(value: Any) -> bool:
    """Whether a value says nothing: null, an empty cell, or an empty list or object, also as a cell's JSON."""
    if isinstance(value, str):
        return value.strip() in ("", "[]", "{}", "null")
    if hasattr(value, "tolist"):
        value = value.tolist()
    return value is None or (isinstance(value, list | tuple | Mapping) and not value)


def as_flag(value: Any) -> bool | None:
    """True or False, however a file spells it, and None for any other value."""
    return _FLAGS.get(str(value).strip().lower())


def as_text(value: Any, name: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError(f"its {name} must be text, not a {type(value).__name__}.")
    return str(value)


def parsed(value: Any) -> Any:
    """Undoes the ways in which a list or an object is stored: as an array, or in a cell, as JSON or by pandas."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value, strict=False)
        if value.lstrip().startswith(("[", "{")):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return ast.literal_eval(value.strip())
        return value
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, tuple) else value


def as_list(value: Any, name: str) -> list[Any]:
    value = parsed(value)
    if not isinstance(value, list):
        raise ValueError(f"its {name} must be a list, or a list written as JSON.")
    return value


def as_object(value: Any, name: str) -> dict[str, Any]:
    value = parsed(value)
    if not isinstance(value, Mapping):
        raise ValueError(f"its {name} must be an object, or an object written as JSON.")
    return dict(value)
