"""What the fused modules share. Each is a mixin for the module that the model already has, whose parameters it uses.

A layer that someone has wrapped or hooked is called as usual, and the kernels take over after it.
"""

from collections.abc import Mapping
from typing import Any

from torch import nn

from oslo.compat.mixins import original_classes
from oslo.compat.torch_private import child, is_intercepted
from oslo.families.assumptions import CACHE_ARGUMENTS, INDEX_NAMES, Assumptions, Derived, argument_names
from oslo.families.formula import Dropout, attributes_in, member
from oslo.kernels import native

Arguments = dict[str, Any]  # of a call of transformers' `forward`, by name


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


class ByFormula(Fused):
    """Mixin whose formula stands for the module's own `forward`. It lies beneath the other passes' mixins."""

    derived: Derived[Any]
    argument_names: tuple[str, ...]  # of the module's own `forward`

    def keep(self, derived: Derived[Any]) -> None:
        """Takes the formula that was derived from the module as it is now."""
        vars(self).update(formula_attributes(self, derived, self._parts(derived.formula)))

    def _parts(self, formula: Any) -> object:
        """What in the formula has paths that start at this module."""
        return formula

    def obstacle(self, arguments: Mapping[str, Any]) -> str | None:
        """Why the module's own `forward` has to run for this call, or None if the formula holds."""
        for name in self.derived.unknown_arguments:
            if arguments.get(name) is not None:
                return f"is given {name}"
        if change := self.change_since_fusing():
            return change
        for path, cls in self.derived.passed_by:
            inner = child(self, path)
            if is_intercepted(inner) or original_classes(type(inner))[0] not in (cls,):
                return "has a module inside it that is hooked or replaced"
        return None


def formula_attributes(module: nn.Module, derived: Derived[Any], parts: object) -> dict[str, Any]:
    """What a mixin needs to compute a formula in place of `forward`. `parts` has the numbers that it reads afresh."""
    numbers = [attribute.path for attribute in attributes_in(parts)]
    numbers += [f"{path}.p" for path in numbers]  # where the path leads to an `nn.Dropout`
    numbers += [path for path in derived.read if path.rpartition(".")[2] in INDEX_NAMES]
    return {
        "derived": derived,
        "formula": derived.formula,
        "argument_names": argument_names(module),
        "assumptions": Assumptions.of(module, derived.read, numbers),
    }


class FusedBranch(ByFormula):
    """For a mixer or an MLP. Its `forward` takes `for_block`, and may then leave its bias and dropout to the block."""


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
