"""A formula that stands for a module's `forward` only where the rows are not plain, and the mixin that runs it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol, Self

from torch import Tensor, nn

from oslo.families.assumptions import Assumptions, Derived
from oslo.families.formula import Attribute, member
from oslo.fusion.base import Arguments, ByFormula
from oslo.kernels.closeness import is_close
from oslo.mixers.pooled.groups import TokenGroups
from oslo.mixers.rows import PLAIN_ROWS, Rows, current_rows, refuse_change


@dataclass(frozen=True, kw_only=True)
class Pooling:
    """An indexer's formula or a compressor's. Its paths start at that module.

    Attributes:
        group_size: of the tokens that are pooled. None for 1.
        budget: how much a query may choose.
    """

    group_size: Attribute | None
    budget: Attribute | None

    @classmethod
    def candidates(cls, layers: set[str], module: Any) -> Iterator[Self]:
        """What a module with these children and parameters may compute."""
        raise NotImplementedError

    def size_in(self, module: nn.Module) -> int:
        return 1 if self.group_size is None else member(module, self.group_size.path)

    def over_rows(self, module: Any, arguments: Arguments, rows: Rows) -> Any:
        """The module's result for this rank's tokens."""
        raise NotImplementedError

    def matches(self, found: Any, expected: Any, groups: TokenGroups) -> bool:
        """Whether that says what the result of the module's own `forward` says. For indices, their order is free."""
        ours, theirs = (indices.sort(dim=-1).values for indices in (found, expected))
        return is_close(ours, theirs, 0)


class _OverRows(Protocol):
    def over_rows(self, module: Any, arguments: Arguments, rows: Rows) -> Any: ...


class RunsOverRows(nn.Module):
    """Mixin for a module whose own `forward` would mix packed documents, or see only a part of a row."""

    leaves_fused_calls_alone = True
    derived: Derived[Any]
    formula: _OverRows
    assumptions: Assumptions
    argument_names: tuple[str, ...]  # of the module's own `forward`

    def forward(self, *args: Any, **kwargs: Any) -> Tensor | tuple[Any, ...]:
        rows = current_rows()
        if rows is PLAIN_ROWS:
            return super().forward(*args, **kwargs)
        arguments = dict(zip(self.argument_names, args, strict=False), **kwargs)
        if isinstance(self, ByFormula) and self.obstacle(arguments) is None:  # which computes the same formula
            return super().forward(*args, **kwargs)
        if (change := self.assumptions.broken_in(self)) is not None:
            refuse_change(self.assumptions.cls, change)
        arguments.pop("for_block", None)
        return self.formula.over_rows(self, arguments, rows)
