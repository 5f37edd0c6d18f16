"""Parameters that every rank holds whole, but applies to its own heads or tokens only. Their gradients are summed.

Examples are a norm over each head's features, the uncut half of a LoRA adapter and, under sequence parallelism, every
norm of a block.
"""

from collections.abc import Iterable
from typing import Any, Protocol

import torch
from torch import nn

from oslo.compat.mixins import add_mixin
from oslo.distributed.axis import Axis
from oslo.distributed.collectives import sum_gradients
from oslo.distributed.shard import records


class Scope(Protocol):
    """A stretch of the forward pass in which each rank works on its own part of the activations."""

    @property
    def axis(self) -> Axis: ...

    @property
    def is_active(self) -> bool:
        """Whether this thread is inside that stretch now."""


class SumsGradients(nn.Module):
    """Mixin that puts Megatron's f on each replicated parameter that is read while the scope is active."""

    scope: Scope
    replicated_parameters: frozenset[str]

    def __getattr__(self, name: str) -> Any:
        # Here and not in `forward`: fused kernels read them without a call, and ZeRO 3 has them only during one.
        value: Any = super().__getattr__(name)
        if name in vars(self).get("replicated_parameters", ()) and torch.is_grad_enabled() and self.scope.is_active:
            return sum_gradients(value, self.scope.axis)
        return value


def sum_replicated_gradients(modules: Iterable[nn.Module], scope: Scope) -> None:
    """Gives `SumsGradients` to the modules that have uncut parameters. A module keeps the first scope that it gets."""
    for module in modules:
        replicated = frozenset(name for name, shard in records(module).items() if shard.tensor.ranges is None)
        if replicated and not isinstance(module, SumsGradients):
            add_mixin(module, SumsGradients, scope=scope, replicated_parameters=replicated)
