"""Takes the input of a layer in place of running it, on one thread and for one call of the model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from oslo.call_context import current, using
from oslo.compat.mixins import add_mixin


class Divertible(nn.Module):
    """A subclass that computes the layer in another way overrides `compute`."""

    def compute(self, x: Tensor) -> Tensor:
        return super().forward(x)

    def forward(self, x: Tensor) -> Tensor:
        if current.diverted_layer is self and current.diversion is not None:
            return current.diversion(x)
        return self.compute(x)


@contextmanager
def diverted(layer: nn.Module, take: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """In the body, and on this thread alone, calling the layer calls `take`."""
    if not isinstance(layer, Divertible):
        add_mixin(layer, Divertible)
    with using(diverted_layer=layer, diversion=take):
        yield
