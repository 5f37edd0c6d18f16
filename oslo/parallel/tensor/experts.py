"""Deals a block's experts out to ranks. Every rank routes all tokens, and adds what its own experts give."""

from typing import Any

import torch
from torch import Tensor, nn

from oslo.compat.mixins import add_mixin
from oslo.compat.transformers_private import skip_experts_beyond_the_last
from oslo.distributed.axis import Axis
from oslo.distributed.collectives import sum_gradients, sum_parts
from oslo.distributed.shard import records, split_evenly
from oslo.parallel.tensor.slices import keep


class ExpertParallel(nn.Module):
    name_prefix = "ExpertParallel"
    axis: Axis
    kept: range

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        x, chosen, weights = *args, *kwargs.values()  # families name them differently
        x, weights = sum_gradients(x, self.axis), sum_gradients(weights, self.axis)
        elsewhere = (chosen < self.kept.start) | (chosen >= self.kept.stop)
        local = (chosen - self.kept.start).masked_fill(elsewhere, len(self.kept))
        part = super().forward(x, local, weights.masked_fill(elsewhere, 0))
        if torch.is_grad_enabled() and not part.requires_grad:
            # No token came here. The other ranks will still wait for this one's gradients.
            part = part + sum(0 * value.flatten()[0].to(part.dtype) for value in (x, weights, *self.parameters()))
        return sum_parts(part, self.axis)


def split_experts(experts: Any, axis: Axis) -> None:
    kept = split_evenly(experts.num_experts, axis.size)[axis.rank]
    for module in experts.modules():
        for name in records(module):
            keep(module, name, 0, [kept])
    skip_experts_beyond_the_last(experts)
    add_mixin(experts, ExpertParallel, axis=axis, kept=kept, num_experts=len(kept))
