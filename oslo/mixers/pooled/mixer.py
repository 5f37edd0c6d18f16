"""The part of an attention mixer that has an indexer or a compressor. Tensor ranks all compute the whole of those."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import nn

from oslo.compat.mixins import add_mixin
from oslo.families.assumptions import Derived
from oslo.families.block import State
from oslo.families.derivation.recall import foreign_part, recall
from oslo.fusion.base import formula_attributes
from oslo.mixers.attention.selected import route_by_indices
from oslo.mixers.attention.shared import SharedAttention
from oslo.mixers.attention.written import INDEXER
from oslo.mixers.pooled.derivation import derive_pooling
from oslo.mixers.pooled.formula import RunsOverRows


@dataclass(frozen=True, kw_only=True)
class PoolingMixer(SharedAttention):
    """`parts` has, by path, the formula of each of its modules that cannot follow rows by its own `forward`."""

    state = State.BY_TOKEN | State.POOLED

    parts: Mapping[str, Derived[Any]] = field(default_factory=dict, repr=False, compare=False)

    def follow_rows(self, module: nn.Module) -> None:
        for path, derived in self.parts.items():
            part = module.get_submodule(path)
            add_mixin(part, RunsOverRows, **formula_attributes(part, derived, derived.formula))
        if INDEXER in self.parts:
            route_by_indices(module)


def formula_over_rows(module: nn.Module, derive: partial[Derived[Any]]) -> Derived[Any] | None:
    """What `derive` finds for the module, or has found before: by now the module may have adapters."""
    if isinstance(module, RunsOverRows) and module.assumptions.broken_in(module) is None:
        return module.derived
    return None if foreign_part(module) else recall(derive.func, module, derive).finding


def pooling_parts(module: nn.Module, name: str, hidden_size: int) -> dict[str, Derived[Any]] | None:
    """For the child of that name, and any indexer in it. None if there is no such child, or one has no formula."""
    parts = {}
    for path, part in module.named_modules():
        if path in (name, f"{name}.{INDEXER}"):
            if (derived := formula_over_rows(part, partial(derive_pooling, part, hidden_size))) is None:
                return None
            parts[path] = derived
    return parts or None
