"""Computes a linear layer's weight gradient later than its input gradient, which is all that other ranks wait for.

There are two later moments: while the input gradient is being summed over tensor ranks (`Offer`), and in a gap of the
pipeline schedule (`postponing`).
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from oslo.compat.torch_private import viewed

Compute = Callable[[], Sequence[Tensor | None]]  # gives a gradient for each of some weights
HandOver = Callable[[Compute], None]

_queue: list[Callable[[], None]] | None = None  # not thread-local: a GPU's backward pass has a thread of its own


@contextmanager
def postponing() -> Iterator[list[Callable[[], None]]]:
    """Backward passes in the body leave jobs in the list. Each adds weight gradients to `.grad` when it is called."""
    global _queue
    outer, _queue = _queue, []
    try:
        yield _queue
    finally:
        _queue = outer


def weight_gradients(
    weights: Sequence[Tensor], compute: Compute, hand_over: HandOver | None = None
) -> Sequence[Tensor | None]:
    """What a backward pass returns for these weights: their gradients, or nothing if those come later."""

    def accumulate() -> None:
        with torch.no_grad():
            grads = compute()
        pairs = [pair for pair in zip(weights, grads, strict=True) if pair[0].requires_grad and pair[1] is not None]
        if pairs:
            torch.autograd.backward([weight for weight, _ in pairs], [grad for _, grad in pairs])

    if hand_over is not None:
        hand_over(compute)
    elif _queue is not None:
        _queue.append(accumulate)
    else:
        return compute()
    return [None] * len(weights)


class Offer:
    """Held as `offer` by an autograd node that returns the gradients of the layers which read its output."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = parameters
        self._jobs: list[tuple[Sequence[tuple[int, bool] | None], Compute]] = []

    @staticmethod
    def for_layers(x: Tensor, weights: Sequence[Tensor]) -> HandOver | None:
        """How to leave the gradients of `weights` to the node that made `x`, if it takes them all."""
        offer: Offer | None = None if torch.compiler.is_compiling() else getattr(x.grad_fn, "offer", None)
        if offer is None:
            return None
        places = [offer._place_of(weight) for weight in weights]
        if any(place is None and weight.requires_grad for place, weight in zip(places, weights, strict=True)):
            return None
        return lambda compute: offer._jobs.append((places, compute))

    def _place_of(self, weight: Tensor) -> tuple[int, bool] | None:
        """Which parameter it is, and whether it is that one transposed."""
        for index, parameter in enumerate(self._parameters):
            if weight is parameter:
                return index, False
            if viewed(weight) is parameter and weight.stride() == parameter.stride()[::-1]:
                return index, True
        return None

    def gradients(self) -> Sequence[Tensor | None]:
        jobs, self._jobs = self._jobs, []

        def compute() -> list[Tensor | None]:
            totals: list[Any] = [None] * len(self._parameters)
            for places, job in jobs:
                for place, grad in zip(places, job(), strict=True):
                    if place is not None and grad is not None:
                        index, grad = place[0], grad.t() if place[1] else grad
                        totals[index] = grad if totals[index] is None else totals[index] + grad
            return totals

        return weight_gradients(self._parameters, compute)
