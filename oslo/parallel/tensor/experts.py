"""Deals a block's experts out to the tensor ranks. Each routes all tokens, and adds what its own experts give."""

import torch
from torch import Tensor, nn

from oslo.compat.mixins import add_mixin
from oslo.compat.transformers_private import skip_experts_beyond_the_last
from oslo.distributed.axis import Axis
from oslo.distributed.collectives import sum_gradients, sum_parts
from oslo.distributed.shard import Partition, records, split_evenly
from oslo.families.feed_forward import Experts
from oslo.families.own_experts import OwnExperts, SharedExperts
from oslo.mixers.heads import scaled
from oslo.parallel.tensor.branch import keep
from oslo.parallel.tensor.exposure import HoldsSlices
from oslo.parallel.tensor.own_experts import translate_calls


class ExpertParallel(HoldsSlices):
    """Mixin for transformers' stack of experts. Megatron's f and g stand around it, as around an MLP."""

    name_prefix = "ExpertParallel"
    axis: Axis
    local_experts: range

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        """x: (tokens, hidden_size); expert_ids and routing_weights: (tokens, top_k) -> (tokens, hidden_size)."""
        x, expert_ids, routing_weights = (*args, *kwargs.values())  # families name them differently
        x = sum_gradients(x, self.axis)
        routing_weights = sum_gradients(routing_weights, self.axis)

        # Another rank's expert gets the number after this rank's last, which the stack skips.
        local = self.local_experts
        is_remote = (expert_ids < local.start) | (expert_ids >= local.stop)
        local_ids = (expert_ids - local.start).masked_fill(is_remote, len(local))
        partial_sum = super().forward(x, local_ids, routing_weights.masked_fill(is_remote, 0))

        if torch.is_grad_enabled() and not partial_sum.requires_grad:
            # No token came here, but the other ranks will wait for this one's gradients. Adding zeros makes a graph.
            for tensor in (x, routing_weights, *self.parameters()):
                partial_sum = partial_sum + 0 * tensor.flatten()[0].to(partial_sum.dtype)
        return sum_parts(partial_sum, self.axis)


def split_experts(stack: nn.Module, body: Experts | OwnExperts, axis: Axis) -> None:
    """Records this rank's experts in a stack whose parameters have each expert's rows in turn. Makes it parallel."""
    experts = body.count or 0
    local_experts = split_evenly(experts, axis.size)[axis.rank]
    for module in stack.modules():
        for name, shard in records(module).items():
            keep(module, name, Partition(0, (scaled(local_experts, shard.shape[0] // experts),)))
    add_mixin(stack, ExpertParallel, axis=axis, local_experts=local_experts, num_experts=len(local_experts))
    if isinstance(body, OwnExperts):
        translate_calls(stack, body, gets_others_tokens=False)
    else:
        skip_experts_beyond_the_last(stack)


class FeatureParallel(HoldsSlices):
    """Mixin for a stack of shared experts that computes this rank's features of each. f and g stand around it."""

    name_prefix = "FeatureParallel"
    axis: Axis

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        """Takes the tokens, and perhaps their weights for each expert."""
        entered = [sum_gradients(x, self.axis) for x in args]
        keywords = {name: sum_gradients(x, self.axis) for name, x in kwargs.items()}
        return sum_parts(super().forward(*entered, **keywords), self.axis)


def split_shared_experts(stack: nn.Module, body: SharedExperts, axis: Axis) -> None:
    """Records this rank's features of each expert, and makes the stack parallel."""
    features = split_evenly(body.count or 0, axis.size)[axis.rank]
    for name, dim in body.feature_dims:
        keep(stack, name, Partition(dim, (features,)))
    add_mixin(stack, FeatureParallel, axis=axis)
