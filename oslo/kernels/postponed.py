"""Computes a linear layer's weight gradient later than its input gradient, which is all that other ranks wait for.

There are two later moments:

- while tensor ranks all-reduce the input gradient, as Megatron overlaps them (`OverlappedGradients`);
- in a gap of the pipeline schedule, as the W pass of zero-bubble (`postponing`).
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from oslo.compat.torch_private import viewed

ComputeGradients = Callable[[], Sequence[Tensor | None]]  # gives a gradient for each of some weights
Defer = Callable[[ComputeGradients], None]  # takes over that computation, to run it later

_queue: list[Callable[[], None]] | None = None  # not thread-local: a GPU's backward pass has a thread of its own


@contextmanager
def postponing() -> Iterator[list[Callable[[], None]]]:
    """Backward passes in the body leave jobs in the list. Each adds weight gradients to `.grad` when it is called."""
    global _queue
    outer_queue = _queue
    _queue = []
    try:
        yield _queue
    finally:
        _queue = outer_queue


def weight_gradients(
    weights: Sequence[Tensor], compute: ComputeGradients, defer: Defer | None = None
) -> Sequence[Tensor | None]:
    """What a linear layer's backward pass returns for its weights.

    Args:
        weights: the weights, as the layer's autograd function got them.
        compute: gives their gradients.
        defer: what `overlap_with_all_reduce` returned in the forward pass.

    Returns:
        The gradients, or None for each weight if they come later.
    """
    if defer is not None:
        defer(compute)
    elif _queue is not None:
        # Under gradient checkpointing a saved weight is an alias, which leads to its parameter only while the graph
        # lasts. An edge keeps that way open.
        edges = [get_gradient_edge(weight) if weight.requires_grad else None for weight in weights]
        _queue.append(lambda: _accumulate(edges, compute))
    else:
        return compute()
    return [None] * len(weights)


def _accumulate(edges: Sequence[GradientEdge | None], compute: ComputeGradients) -> None:
    """Through autograd, since a weight may be a cast or a transpose of its parameter, and since hooks must see it."""
    with torch.no_grad():
        grads = compute()
    trained, trained_grads = [], []
    for edge, grad in zip(edges, grads, strict=True):
        if edge is not None and grad is not None:
            trained.append(edge)
            trained_grads.append(grad)
    if trained:
        torch.autograd.backward(trained, trained_grads)


def overlap_with_all_reduce(x: Tensor, weights: Sequence[Tensor]) -> Defer | None:
    """How a linear layer leaves its weight gradients to the autograd node that made its input `x`.

    Returns None unless that node all-reduces the gradient of `x`, and has all the trained `weights` among its inputs.
    """
    if torch.compiler.is_compiling():
        return None
    overlapped: OverlappedGradients | None = getattr(x.grad_fn, "overlapped_gradients", None)
    return None if overlapped is None else overlapped.defer_for(weights)


class _Match(NamedTuple):
    """Which of an `OverlappedGradients`' parameters a layer's weight is."""

    position: int
    is_transposed: bool


class OverlappedGradients:
    """Collects the weight gradients of the linear layers that read an autograd node's output, for the node to compute.

    The node takes the layers' parameters as extra inputs, and holds this object as `ctx.overlapped_gradients`. In its
    backward pass, which follows the layers', it starts its all-reduce and calls `compute` before it waits.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = parameters
        self._jobs: list[tuple[Sequence[_Match | None], ComputeGradients]] = []

    def defer_for(self, weights: Sequence[Tensor]) -> Defer | None:
        """The function that takes over these weights' gradients, or None if a trained one is not among ours."""
        matches = [self._match(weight) for weight in weights]
        if any(match is None and weight.requires_grad for match, weight in zip(matches, weights, strict=True)):
            return None
        return lambda compute: self._jobs.append((matches, compute))

    def compute(self) -> Sequence[Tensor | None]:
        """What the node returns for its parameters. Under `postponing`, the work moves on to the pipeline's queue."""
        jobs = self._jobs
        self._jobs = []

        def run_jobs() -> list[Tensor | None]:
            totals: list[Tensor | None] = [None] * len(self._parameters)
            for matches, job in jobs:
                for match, grad in zip(matches, job(), strict=True):
                    if match is None or grad is None:
                        continue
                    if match.is_transposed:
                        grad = grad.t()
                    total = totals[match.position]
                    totals[match.position] = grad if total is None else total + grad
            return totals

        return weight_gradients(self._parameters, run_jobs)

    def _match(self, weight: Tensor) -> _Match | None:
        for position, parameter in enumerate(self._parameters):
            if weight is parameter:
                return _Match(position, is_transposed=False)
            if viewed(weight) is parameter and weight.stride() == parameter.stride()[::-1]:
                return _Match(position, is_transposed=True)
        return None
