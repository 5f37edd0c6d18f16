"""Parameters that every rank holds whole, but applies to its own heads or tokens only. Their gradients are summed."""

from collections.abc import Iterable
from typing import Any, Protocol

import torch
from torch import nn

from oslo.compat.mixins import add_mixin
from oslo.distributed.axis import Axis
from oslo.distributed.collectives import sum_gradients
from oslo.distributed.shard import records


class Scope(Protocol):
    axis: Axis

    @property
    def is_partial(self) -> bool: ...


class SumsGradients(nn.Module):
    name_prefix = ""
    scope: Scope
    whole_parameters: frozenset[str]

    def __getattr__(self, name: str) -> Any:
        # Here and not in `forward`: fused kernels read them without a call, and ZeRO 3 has them only during one.
        value: Any = super().__getattr__(name)
        if name in vars(self).get("whole_parameters", ()) and self.scope.is_partial and torch.is_grad_enabled():
            return sum_gradients(value, self.scope.axis)
        return value


def sum_whole_parameters(modules: Iterable[nn.Module], scope: Scope) -> None:
    """A module keeps the first scope that it is given."""
    for module in modules:
        whole = frozenset(name for name, shard in records(module).items() if shard.tensor.ranges is None)
        if whole and not isinstance(module, SumsGradients):
            add_mixin(module, SumsGradients, scope=scope, whole_parameters=whole)
