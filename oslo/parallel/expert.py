"""Expert parallelism: replicas divide the experts, and send each token to the replicas that hold its experts.

The pass cuts each stack of experts down to this replica's share of the tensor rank's. Tokens travel by all-to-all, and
none is dropped. A pair is one token with one of its `top_k` experts. Sorted by expert, pairs are sorted by rank too.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from oslo.compat.mixins import add_inner_mixin
from oslo.distributed.axis import Axis
from oslo.distributed.collectives import all_gather, all_to_all, scale_gradient
from oslo.distributed.shard import Partition, records, replace_parameters, split_evenly
from oslo.families.anatomy import Anatomy
from oslo.families.block import Block
from oslo.families.feed_forward import Experts
from oslo.families.own_experts import OwnExperts
from oslo.mixers.heads import scaled
from oslo.parallel.tensor.divisible import foreign_code
from oslo.parallel.tensor.exposure import HoldsSlices
from oslo.parallel.tensor.own_experts import translate_calls


class _Routes(NamedTuple):
    pairs: Tensor  # (sum(sent)): the pairs to send, as indices into the flattened (tokens, top_k)
    sent: list[int]  # how many pairs go to each rank
    received: list[int]  # how many come from each
    local_ids: Tensor  # (sum(received)): the expert of each that comes, counted from this rank's first


def _routes(expert_ids: Tensor, experts_by_rank: list[range], axis: Axis) -> _Routes:
    """Waits for the device once, since the host has to know the sizes of the messages."""
    ids = expert_ids.flatten().long()
    # The last count is of pairs that are marked as another tensor rank's. They sort last, and are not sent.
    counts = ids.new_zeros(experts_by_rank[-1].stop + 1).scatter_add_(0, ids, torch.ones_like(ids))
    counts = all_gather(counts, axis)  # (ranks, experts + 1)
    on_host = counts.cpu()

    own = experts_by_rank[axis.rank]
    sent = [int(on_host[axis.rank, experts.start : experts.stop].sum()) for experts in experts_by_rank]
    received = on_host[:, own.start : own.stop].sum(1).tolist()
    each_local_id = torch.arange(len(own), device=ids.device).repeat(axis.size)
    local_ids = each_local_id.repeat_interleave(counts[:, own.start : own.stop].flatten(), output_size=sum(received))
    return _Routes(ids.argsort(stable=True)[: sum(sent)], sent, received, local_ids)


class AllToAllExperts(HoldsSlices):
    """Mixin for transformers' stack of experts, which holds this rank's share of them."""

    name_prefix = "AllToAll"
    expert_axis: Axis
    experts_by_rank: list[range]  # counted within the tensor rank's share

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        """x: (tokens, hidden_size); expert_ids and routing_weights: (tokens, top_k) -> (tokens, hidden_size)."""
        x, expert_ids, routing_weights = (*args, *kwargs.values())  # families name them differently
        axis = self.expert_axis
        tokens, top_k = expert_ids.shape
        routes = _routes(expert_ids, self.experts_by_rank, axis)

        # An expert's gradient adds up all these replicas' tokens, where the engine wants their mean.
        x = scale_gradient(x, axis.size)
        routing_weights = scale_gradient(routing_weights, axis.size)

        arrived = all_to_all(x.index_select(0, routes.pairs // top_k), routes.sent, routes.received, axis)
        results = self._local_results(arrived, routes.local_ids)
        results = all_to_all(results, routes.received, routes.sent, axis)

        by_pair = results.new_zeros(tokens * top_k, results.shape[-1]).index_copy_(0, routes.pairs, results)
        output = (by_pair.unflatten(0, (tokens, top_k)) * routing_weights[..., None]).sum(1)
        return scale_gradient(output.to(x.dtype), 1 / axis.size)

    def _local_results(self, x: Tensor, local_ids: Tensor) -> Tensor:
        """(pairs, hidden_size) -> (pairs, features), each row from its one expert and not yet weighted."""
        pairs = len(x)
        if not pairs:
            # The other ranks will wait for this one's gradients all the same. A row of zeros makes a graph.
            x, local_ids = F.pad(x, (0, 0, 0, 1)), local_ids.new_zeros(1)
        results = super().forward(x, local_ids[:, None], x.new_ones(len(x), 1)).to(x.dtype)
        return results if pairs else results[:0]


def _stacks(blocks: Sequence[Block]) -> Iterator[tuple[Block, Experts | OwnExperts]]:
    """Each stack of experts that ranks can divide, with its block."""
    for block in blocks:
        for body in (branch.body for branch in block.walk()):
            if isinstance(body, Experts | OwnExperts) and body.count:
                yield block, body


def check_experts(anatomy: Anatomy, blocks: Sequence[Block], size: int, tensor_size: int) -> None:
    """Raises if `size` expert ranks cannot divide the experts of the whole model."""
    if not any(_stacks(blocks)):
        raise ValueError(
            f"{type(anatomy.model).__name__} has no stacked experts for expert ranks to divide. "
            "Leave expert_parallel_size out."
        )
    if anatomy.has_layerdrop:
        raise ValueError("With layerdrop, expert ranks would run different blocks. Leave one of them out.")
    for block, body in _stacks(blocks):
        if reason := foreign_code(block, body):
            raise ValueError(f"Expert ranks cannot divide {body.path}, because {reason}.")
        stack: Any = block.module_of(body)
        if size * tensor_size > stack.num_experts:
            raise ValueError(
                f"expert_parallel_size={size} x tensor_parallel_size={tensor_size} is more than the model's "
                f"{stack.num_experts} experts, and each rank needs one."
            )


def split_experts(blocks: Sequence[Block], axis: Axis) -> None:
    """Runs after the tensor pass. Works alike on real and on meta parameters."""
    for block, body in _stacks(blocks):
        stack: Any = block.module_of(body)
        if isinstance(stack, AllToAllExperts):  # blocks may share one
            continue
        experts_by_rank = split_evenly(stack.num_experts, axis.size)
        own = experts_by_rank[axis.rank]
        values = {}
        for module in stack.modules():
            shards = records(module)
            for name, parameter in module.named_parameters(recurse=False):
                rows = scaled(own, len(parameter) // stack.num_experts)
                shards[name] = replace(shards[name], expert=Partition(0, (rows,)))
                values[parameter] = parameter.detach()[rows.start : rows.stop].clone()
        replace_parameters(stack, values)
        add_inner_mixin(stack, AllToAllExperts, expert_axis=axis, experts_by_rank=experts_by_rank, num_experts=len(own))
        if isinstance(body, OwnExperts):
            translate_calls(stack, body, gets_others_tokens=True)
