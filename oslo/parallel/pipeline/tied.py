"""Keeps the two copies of a tied weight equal: the first stage's embedding and the last stage's head."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from oslo.compat.derivatives import first_order_only
from oslo.compat.torch_private import substituted
from oslo.parallel.pipeline.stage import Stage


class _SumBothEnds(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, summed: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        ctx.summed = summed
        return weight.detach(), weight.new_zeros(())

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, None]:
        return ctx.summed(grad), None


class TiedGradient:
    """Gives the weight one gradient for the batch, summed over micro-batches and over both stages.

    The sum happens inside the last backward pass, since ZeRO and DDP take each gradient as soon as it is written.
    Until then the micro-batches compute with a stand-in, which collects their gradients.
    """

    def __init__(self, stage: Stage, is_needed: bool) -> None:
        """`is_needed` is False under an engine that adds up the micro-batches' gradients itself."""
        self._stage = stage
        self._layer: nn.Module | None = None  # None if there is nothing to sum
        if is_needed and (weight := stage.tied_weight) is not None and weight.requires_grad:
            self._layer = stage.tied_layer
            self._stand_in = weight.detach().requires_grad_()
        self._is_summed = False

    def _summed(self, grad: Tensor) -> Tensor:
        """The last micro-batch's gradient, with those of the earlier ones and of the other end."""
        assert self._stage.mesh.ends is not None
        earlier = self._stand_in.grad
        self._stand_in.grad = None
        total = grad.clone(memory_format=torch.contiguous_format) if earlier is None else earlier.add_(grad)
        dist.all_reduce(total, group=self._stage.mesh.ends.group)
        self._is_summed = True
        return total

    def give_up(self) -> None:
        """Joins the sum, for which the other end may be waiting, if this stage's last backward pass did not."""
        if self._layer is not None and not self._is_summed:
            self._summed(torch.zeros_like(self._stand_in))

    @contextmanager
    def micro_batch(self, is_final: bool) -> Iterator[Tensor]:
        """Yields an anchor, a scalar that requires a gradient. Whatever takes it as an input runs backward before
        the sum does: the other end cannot join the sum until it has had this stage's gradient.
        """
        anchor = torch.zeros((), device=self._stage.mesh.device, requires_grad=True)
        if self._layer is None or self._stage.mesh.ends is None:
            yield anchor
            return
        weight = self._stand_in
        if is_final:
            weight, anchor = _SumBothEnds.apply(self._layer.weight, self._summed)
        with substituted(self._layer, "weight", weight):
            yield anchor
