"""Takes the input of a layer in place of running it, on one thread and for one call of the model."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from oslo.compat.mixins import add_mixin


class _Diversion(threading.local):
    layer: nn.Module | None = None
    take: Callable[[Tensor], Tensor] | None = None


_current = _Diversion()


class Divertible(nn.Module):
    """A subclass that computes the layer in another way overrides `compute`."""

    name_prefix = ""

    def compute(self, x: Tensor) -> Tensor:
        return super().forward(x)

    def forward(self, x: Tensor) -> Tensor:
        if _current.layer is self and _current.take is not None:
            return _current.take(x)
        return self.compute(x)


@contextmanager
def diverted(layer: nn.Module, take: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """In the body, and on this thread alone, calling the layer calls `take`."""
    if not isinstance(layer, Divertible):
        add_mixin(layer, Divertible)
    _current.layer, _current.take = layer, take
    try:
        yield
    finally:
        _current.layer = _current.take = None
