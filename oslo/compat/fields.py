"""The fields of another library's object: which of its options have been set, and setting some for a while."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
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


@contextmanager
def overriding(owner: object, **values: object) -> Iterator[None]:
    """Sets attributes for the length of the body."""
    before = {name: getattr(owner, name) for name in values}
    try:
        for name, value in values.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)
