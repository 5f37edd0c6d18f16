"""What a formula takes for granted about its module. A fused module looks at that in each call.

A formula was found by running the module's own code, so it holds for as long as all that the code read stays as it was.
"""

import inspect
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Any, Generic, Self, TypeVar

from torch import Tensor, nn

from oslo.compat import source
from oslo.compat.mixins import original_classes
from oslo.compat.torch_private import child, member_tables
from oslo.families.formula import joined, member

TORCH_NAMES = frozenset({*dir(nn.Module), *vars(nn.Module())})  # what every module has
# Where a module keeps its block's place. A stand-in has `HIDDEN_INDEX` there, so all blocks can share one trace.
INDEX_NAMES = ("layer_idx", "layer_id")
_PLAIN_TYPES = (int, float, str, tuple, list, dict)

CACHE_ARGUMENTS = ("cache", "past_key_values", "layer_past")  # its names in different families
# What some models give each block besides, for it to hand to a branch or to a later block.
FURTHER_ARGUMENTS = ("conv_mask", "input_ids", "ple_input_ids", "prev_topk_indices", "shared_kv_states")
FACTOR_ARGUMENT = "per_layer_input"
_KNOWN_ARGUMENTS = {
    *("attention_mask", "position_embeddings", "position_ids", "use_cache", "output_attentions", "is_causal"),
    *CACHE_ARGUMENTS,
}

Finding = TypeVar("Finding")
AttributePlace = tuple[str, str]  # the path of a module or a config, and the name of one of its attributes


class _Missing(Enum):
    ATTRIBUTE = 0


@dataclass(frozen=True)
class Derived(Generic[Finding]):
    """A module's formula, and the conditions under which it may stand for the module's `forward`.

    Attributes:
        formula: with paths that start at the module.
        passed_by: the path and the class of each module that `forward` calls and the formula does not.
        read: the path of each attribute of a module or a config that `forward` reads.
        unknown_arguments: those that `forward` reads, and that were absent when it was traced.
    """

    formula: Finding
    passed_by: tuple[tuple[str, type], ...] = ()
    read: tuple[str, ...] = ()
    unknown_arguments: tuple[str, ...] = ()

    @classmethod
    def of(cls, module: nn.Module, formula: Finding, called: Iterable[str], read: Iterable[str], *unknown: str) -> Self:
        classes = [(path, original_classes(type(child(module, path)))[0]) for path in dict.fromkeys(called)]
        return cls(formula, tuple(classes), tuple(sorted(read)), unknown)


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
    values: tuple[tuple[AttributePlace, Any], ...]
    numbers: tuple[AttributePlace, ...]
    children: dict[str, list[str]]
    methods: tuple[AttributePlace, ...]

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


def argument_names(module: nn.Module) -> tuple[str, ...]:
    """The names of the arguments that the module's own `forward` takes by position, without `self`."""
    _, *parameters = inspect.signature(original_classes(type(module))[0].forward).parameters.values()
    return tuple(parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD)


def unknown_arguments(module: nn.Module, known: Collection[str] = ()) -> tuple[str, ...]:
    """The names that `forward` takes or may look up among its keywords, and that its formula does not know."""
    code = inspect.unwrap(original_classes(type(module))[0].forward).__code__
    _, _, *parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]  # after the hidden states
    keys = [constant for constant in code.co_consts if isinstance(constant, str) and constant.isidentifier()]
    names = dict.fromkeys([*parameters, *keys, "position_bias"])  # transformers' SDPA function reads the last
    return tuple(name for name in names if name not in _KNOWN_ARGUMENTS and name not in known)
