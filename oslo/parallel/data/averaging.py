"""Averages the gradients that no engine does: those of context ranks without one, and those of divided experts.

It happens when a backward pass has ended. Gradients that earlier passes left are averaged again, which changes nothing.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import compress

import torch
import torch.distributed as dist
from torch import Tensor, nn

from oslo.compat.torch_private import at_end_of_backward, backward_pass_id
from oslo.distributed.axis import Axis
from oslo.parallel.data.idle import on_any_rank
from oslo.parallel.tensor import exposure

_BUCKET = 2**20  # elements. Smaller gradients travel together, in messages of about this size


class AfterBackward:
    """Runs a function once after each backward pass that reaches some tensors, however many calls they came from."""

    def __init__(self) -> None:
        self._last_pass: int | None = None

    def watch(
        self, tensors: Iterable[Tensor], function: Callable[[], None], first: Callable[[int], None] | None = None
    ) -> None:
        """`function` runs after the engine's own callbacks, and `first` before them, with the pass's id."""

        def queue(grad: Tensor) -> None:
            if self._last_pass == backward_pass_id():
                return
            self._last_pass = backward_pass_id()
            exposure.hide_tags()
            if first is not None:
                at_end_of_backward(partial(first, self._last_pass))
            # Queued twice, it runs after DDP's own callback, which overwrites the gradients.
            at_end_of_backward(lambda: at_end_of_backward(finish))

        def finish() -> None:
            function()
            exposure.restore_tags()

        for tensor in tensors:
            if tensor.requires_grad:
                tensor.register_hook(queue)


@torch.no_grad()
def average_gradients(parameters: Sequence[nn.Parameter], axis: Axis) -> None:
    """Call it on every rank of the axis. A gradient that only some ranks have counts as zero on the others."""
    if axis.size == 1 or not parameters:
        return
    is_used = on_any_rank([parameter.grad is not None for parameter in parameters], axis)
    buckets: dict[torch.dtype, list[Tensor]] = defaultdict(list)
    for parameter in compress(parameters, is_used):
        grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        parameter.grad = grad
        if grad.numel() >= _BUCKET and grad.is_contiguous():
            dist.all_reduce(grad.div_(axis.size), group=axis.group)
            continue
        buckets[grad.dtype].append(grad)
        if sum(map(torch.numel, buckets[grad.dtype])) >= _BUCKET:
            _average_together(buckets.pop(grad.dtype), axis)
    for grads in buckets.values():
        _average_together(grads, axis)


def _average_together(grads: list[Tensor], axis: Axis) -> None:
    joined = torch.cat([grad.flatten() for grad in grads])
    dist.all_reduce(joined.div_(axis.size), group=axis.group)
    for grad, mean in zip(grads, joined.split([grad.numel() for grad in grads]), strict=True):
        grad.copy_(mean.view(grad.shape))
