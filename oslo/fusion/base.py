"""What the fused modules share. Each is a mixin for the module that the model already has, whose parameters it uses.

A layer that someone has wrapped or hooked is called as usual, and the kernels take over after it.
"""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

from torch import nn

from oslo.compat.mixins import original_classes
from oslo.compat.torch_private import child, is_intercepted
from oslo.fusion.assumptions import Assumptions
from oslo.fusion.formula import Dropout, member
from oslo.kernels import native

Arguments = dict[str, Any]  # of a call of transformers' `forward`, by name
Formula = TypeVar("Formula")

CACHE_ARGUMENTS = ("cache", "past_key_values", "layer_past")  # its names in different families
_KNOWN_ARGUMENTS = {
    *("attention_mask", "position_embeddings", "position_ids", "use_cache", "output_attentions", "is_causal"),
    *CACHE_ARGUMENTS,
}


class Fused(nn.Module):
    """The base of every mixin that `unfuse` removes."""

    name_prefix = "Fused"
    assumptions: Assumptions  # only if the mixin has a formula

    def change_since_fusing(self) -> str | None:
        """What has happened to the module that its formula does not follow, or None if that holds."""
        path = self.assumptions.broken_in(self)
        return None if path is None else f"has had its {path} changed since fuse()"

    def follows_formula(self) -> bool:
        """Whether the module's formula holds now. If not, the user is told why."""
        change = self.change_since_fusing()
        if change is not None:
            native.warn_of_fallback(f"a {self.assumptions.cls.__name__} {change}")
        return change is None


@dataclass(frozen=True)
class Derived(Generic[Formula]):
    """A module's formula, and the conditions under which it may stand for the module's `forward`.

    Attributes:
        formula: with paths that start at the module.
        passed_by: the path and the class of each module that `forward` calls and the formula does not.
        read: the path of each attribute of a module or a config that `forward` reads.
        unknown_arguments: those that `forward` reads, and that were absent when it was traced.
    """

    formula: Formula
    passed_by: tuple[tuple[str, type], ...]
    read: tuple[str, ...]
    unknown_arguments: tuple[str, ...]

    @classmethod
    def of(
        cls,
        module: nn.Module,
        formula: Formula,
        called: Iterable[str],
        read: Iterable[str],
        unknown: tuple[str, ...] = (),
    ) -> Self:
        classes = [(path, original_classes(type(child(module, path)))[0]) for path in dict.fromkeys(called)]
        return cls(formula, tuple(classes), tuple(sorted(read)), unknown)

    def obstacle(self, module: Fused, arguments: Mapping[str, Any]) -> str | None:
        """Why the module's own `forward` has to run for this call, or None if the formula holds."""
        for name in self.unknown_arguments:
            if arguments.get(name) is not None:
                return f"is given {name}"
        if change := module.change_since_fusing():
            return change
        for path, cls in self.passed_by:
            inner = child(module, path)
            if is_intercepted(inner) or original_classes(type(inner))[0] not in (cls,):
                return "has a module inside it that is hooked or replaced"
        return None


@dataclass(frozen=True)
class BlockCall:
    """How a block's own `forward` calls its attention and what it returns, which hooks may rely on.

    Attributes:
        positional: the names of the arguments that attention is given by position.
        keywords: those that it is given by name.
        input_name: which of them all is the hidden states.
        hands_on_others: whether the block's other keyword arguments go to attention too.
        returns_weights: None if the block returns a bare tensor. Otherwise, for each further entry of its tuple,
            whether that is attention's weights, and not None.
    """

    positional: tuple[str, ...]
    keywords: tuple[str, ...]
    input_name: str
    hands_on_others: bool
    returns_weights: tuple[bool, ...] | None


def argument_names(module: nn.Module) -> tuple[str, ...]:
    """The names of the arguments that the module's own `forward` takes by position, without `self`."""
    _, *parameters = inspect.signature(original_classes(type(module))[0].forward).parameters.values()
    return tuple(parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD)


def unknown_arguments(module: nn.Module) -> tuple[str, ...]:
    """The names that `forward` takes or may look up among its keywords, and that no formula accounts for."""
    code = inspect.unwrap(original_classes(type(module))[0].forward).__code__
    _, _, *parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]  # after the hidden states
    keys = [constant for constant in code.co_consts if isinstance(constant, str) and constant.isidentifier()]
    names = dict.fromkeys([*parameters, *keys, "position_bias"])  # transformers' SDPA function reads the last
    return tuple(name for name in names if name not in _KNOWN_ARGUMENTS)


def cache_in(arguments: Mapping[str, Any]) -> Any:
    """The KV cache among a call's arguments, or None."""
    for name in CACHE_ARGUMENTS:
        cache = arguments.get(name)
        if cache is not None:
            return cache
    return None


def dropout_rate(module: nn.Module, dropout: Dropout | None) -> float:
    """The probability with which a formula's dropout would drop now. Its path starts at `module`."""
    if dropout is None:
        return 0.0
    rate = member(module, dropout.path)
    if isinstance(rate, nn.Dropout):
        return float(rate.p) if rate.training else 0.0
    return float(rate) if module.training else 0.0
