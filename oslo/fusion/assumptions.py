"""What a formula takes for granted about its module. A fused module looks at that in each call.

A formula was found by running the module's own code, so it holds for as long as all that the code read stays as it was.
"""

import inspect
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Any, Self

import torch
from torch import Tensor, nn

from oslo.compat import source
from oslo.compat.mixins import original_classes
from oslo.compat.torch_private import count_of_writes, member_tables
from oslo.fusion.formula import joined, member
from oslo.kernels.causal_mask import causal_band

TORCH_NAMES = frozenset({*dir(nn.Module), *vars(nn.Module())})  # what every module has
_PLAIN_TYPES = (int, float, str, tuple, list, dict)

Place = tuple[str, str]  # the path of a module or a config, and the name of one of its attributes


class _Missing(Enum):
    ATTRIBUTE = 0


@dataclass(frozen=True)
class Assumptions:
    """Each place is one that the module's own code reads.

    Attributes:
        cls: the module's class, without oslo's mixins.
        values: those that went into the formula, or decided what it is.
        numbers: the formula reads these in each call, so any number will do.
        children: by their parent's path, the names of the modules that the formula calls or reads.
        methods: none is overridden on the instance.
    """

    cls: type
    values: tuple[tuple[Place, Any], ...]
    numbers: tuple[Place, ...]
    children: dict[str, list[str]]
    methods: tuple[Place, ...]

    @classmethod
    def of(cls, module: nn.Module, read: Iterable[str], numbers: Collection[str] = ()) -> Self:
        """Takes the dotted paths of what the code reads, and of the numbers among them that the formula reads too."""
        values, live, methods = [], [], []
        children: dict[str, list[str]] = {}
        for path in read:
            owner_path, _, name = path.rpartition(".")
            place = owner_path, name
            owner = _owner(module, owner_path)
            value = getattr(owner, name, _Missing.ATTRIBUTE)
            if path in numbers and isinstance(value, int | float):
                live.append(place)
            elif isinstance(value, nn.Module):
                children.setdefault(owner_path, []).append(name)
            elif _is_method(owner, name):
                methods.append(place)
            elif not (isinstance(value, Tensor) and name not in vars(owner)):  # a formula reads parameters afresh
                values.append((place, snapshot(value)))
        return cls(original_classes(type(module))[0], tuple(values), tuple(live), children, tuple(methods))

    def broken_in(self, module: nn.Module) -> str | None:
        """The path of the first that no longer holds, or None if all do."""
        for path, names in self.children.items():
            present, _, _ = member_tables(_owner(module, path))
            for name in names:
                if present.get(name) is None:
                    return joined(path, name)
        for (path, name), expected in self.values:
            value = getattr(_owner(module, path), name, _Missing.ATTRIBUTE)
            are_plain = isinstance(expected, _PLAIN_TYPES) and isinstance(value, _PLAIN_TYPES)
            if not (value == expected if are_plain else value is expected):
                return joined(path, name)
        for path, name in self.numbers:
            if not isinstance(getattr(_owner(module, path), name, None), (int, float)):
                return joined(path, name)
        for path, name in self.methods:
            if name in vars(_owner(module, path)):
                return joined(path, name)
        return None


def snapshot(value: object) -> object:
    """New lists and dicts, with the same objects in them."""
    if isinstance(value, dict):
        return {key: snapshot(item) for key, item in value.items()}
    return list(map(snapshot, value)) if isinstance(value, list) else value


def overrides_method(module: nn.Module) -> bool:
    """Whether this one instance has a function of its own in place of a method that its `forward` may call."""
    return any(_is_method(module, name) for name in vars(module).keys() - TORCH_NAMES)


def _is_method(owner: object, name: str) -> bool:
    return inspect.isfunction(getattr(type(owner), name, None))


def _owner(module: nn.Module, path: str) -> Any:
    return member(module, path) if path else module


def settings_read_by(layer: nn.Module) -> list[str]:
    """The attributes of a module without children that its `forward` mentions."""
    return sorted(vars(layer).keys() & source.names(layer) - TORCH_NAMES)


class CausalRule:
    """The buffer in which an attention module keeps its own causal mask. A formula has only that mask's window."""

    def __init__(self, module: nn.Module, window: int) -> None:
        self._name = next(name for name, one in module.named_buffers(recurse=False) if not one.is_floating_point())
        self._window = window
        self._buffer = getattr(module, self._name)
        self._writes = _writes_to(self._buffer)
        self._holds = True

    def holds_in(self, module: nn.Module) -> bool:
        """Whether the buffer still has that window. Its values are read only after it was replaced or written to."""
        if torch.compiler.is_compiling():
            return self._holds
        buffer = getattr(module, self._name)
        if buffer is not self._buffer or _writes_to(buffer) != self._writes:
            self._holds = window_of(buffer) == self._window
            self._buffer = buffer
            self._writes = _writes_to(buffer)
        return self._holds


def _writes_to(buffer: Tensor) -> int:
    return count_of_writes(buffer) if buffer.is_cpu else 0  # DDP rewrites buffers in each step, and a GPU would wait


def window_of(buffer: Tensor) -> int | None:
    """The most keys that a square causal mask shows to a query, or 0 for all earlier. None for any other tensor."""
    rule = buffer.squeeze()
    if rule.dtype != torch.bool or rule.ndim != 2:
        return None
    window = int(rule[-1].sum()) % len(rule)
    return window if torch.equal(rule, causal_band(len(rule), len(rule), window, rule.device)) else None
