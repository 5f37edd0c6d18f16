"""Reads another library's dataclass of options, for the lists that say which of them oslo knows."""

import dataclasses
from typing import Any


def changed_fields(options: Any) -> list[str]:
    """The names of the fields that do not have their default."""
    changed = []
    for field in dataclasses.fields(options):
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        if getattr(options, field.name, default) != default:
            changed.append(field.name)
    return changed


def declaring_class(cls: type, name: str) -> type:
    """The first class to have had the field, and not a subclass that gives it another default."""
    return next(base for base in reversed(cls.__mro__) if name in getattr(base, "__dataclass_fields__", ()))
