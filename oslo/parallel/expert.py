"""Expert parallelism: replicas divide the experts, and send each token to the replicas that hold its experts.

The pass cuts each stack of experts down to this replica's share of the tensor rank's. Tokens travel by all-to-all, and
none is dropped. As in DeepEP, a token goes once to a rank, however many of its experts are there. That rank sorts it
among its experts' rows, which is the one permutation, and sends back one weighted sum.

A large batch goes in two halves, each of which travels while the experts compute the other.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from oslo import call_context
from oslo.compat.mixins import add_inner_mixin
from oslo.distributed.axis import Axis
from oslo.distributed.collectives import all_gather, scale_gradient, start_all_to_all
from oslo.distributed.shard import Partition, records, replace_parameters, split_evenly
from oslo.families.anatomy import Anatomy
from oslo.families.block import Block
from oslo.families.feed_forward import Experts
from oslo.families.own_experts import OwnExperts
from oslo.fusion.base import Fused
from oslo.kernels.permutation import Routes, combine, dispatch, route
from oslo.mixers.heads import scaled
from oslo.parallel.tensor.divisible import foreign_code
from oslo.parallel.tensor.exposure import HoldsSlices
from oslo.parallel.tensor.own_experts import translate_calls
from oslo.transfer import upload

_FEWEST_ROWS_IN_A_HALF = 1024  # for each expert, on average. With fewer, two products are slower than one


class _Part(NamedTuple):
    """Some of this rank's tokens, which travel together."""

    tokens: int
    sent: list[int]  # how many go to each rank
    received: list[int]  # how many come from each
    pairs: int  # of a token that comes and one of this rank's experts


def _pairs_by_rank(expert_ids: Tensor, experts_by_rank: list[range]) -> Tensor:
    """(tokens, top_k) -> (tokens, ranks): how many of each token's experts each rank holds."""
    stops = upload(torch.tensor([experts.stop for experts in experts_by_rank], device="cpu"), expert_ids.device)
    ranks = torch.bucketize(expert_ids.contiguous(), stops, right=True)  # past the last, for another tensor rank's
    return ranks.new_zeros(len(ranks), len(stops) + 1).scatter_add_(1, ranks, torch.ones_like(ranks))[:, :-1]


def _parts(pairs_by_rank: Tensor, experts: int, axis: Axis) -> list[_Part]:
    """As many on each rank. It waits for the device once, since the host has to know the sizes of the messages."""
    halves = pairs_by_rank.tensor_split(2)
    own = torch.stack([torch.stack([(half > 0).sum(0), half.sum(0)]) for half in halves])
    tokens, pairs = all_gather(own, axis).cpu().permute(2, 1, 0, 3)  # each is (halves, senders, receivers)
    lengths = [len(half) for half in halves]
    if pairs.sum() < 2 * experts * _FEWEST_ROWS_IN_A_HALF:
        lengths, tokens, pairs = [sum(lengths)], tokens.sum(0, keepdim=True), pairs.sum(0, keepdim=True)
    return [
        _Part(length, sent[axis.rank].tolist(), sent[:, axis.rank].tolist(), int(chosen[:, axis.rank].sum()))
        for length, sent, chosen in zip(lengths, tokens, pairs, strict=True)
    ]


class AllToAllExperts(HoldsSlices):
    """Mixin for transformers' stack of experts, which holds this rank's share of them."""

    name_prefix = "AllToAll"
    expert_axis: Axis
    experts_by_rank: list[range]  # counted within the tensor rank's share

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        """x: (tokens, hidden_size); expert_ids and routing_weights: (tokens, top_k) -> (tokens, hidden_size)."""
        x, expert_ids, routing_weights = (*args, *kwargs.values())  # families name them differently
        axis = self.expert_axis
        expert_ids = expert_ids.long()
        pairs_by_rank = _pairs_by_rank(expert_ids, self.experts_by_rank)
        parts = _parts(pairs_by_rank, self.experts_by_rank[-1].stop, axis)
        # An expert's gradient adds up all these replicas' tokens, where the engine wants their mean.
        whole = (pairs_by_rank, scale_gradient(x, axis.size), expert_ids, scale_gradient(routing_weights, axis.size))
        by_part = zip(
            *(one.split([part.tokens for part in parts]) if parts[1:] else [one] for one in whole), strict=True
        )

        outward = deque(self._send(part, *tensors) for part, tensors in zip(parts, by_part, strict=True))
        homeward = []
        for part in parts:
            routes, arrivals = outward.popleft()
            sums = self._weighted_sums(part.pairs, *(wait() for wait in arrivals))
            homeward.append((routes, start_all_to_all(sums, part.received, part.sent, axis)))
        outputs = [combine(wait(), None, routes, self._uses_kernels) for routes, wait in homeward]
        return scale_gradient(torch.cat(outputs) if parts[1:] else outputs[0], 1 / axis.size)

    @property
    def _uses_kernels(self) -> bool:
        return isinstance(self, Fused)

    def _send(
        self, part: _Part, pairs_by_rank: Tensor, x: Tensor, expert_ids: Tensor, routing_weights: Tensor
    ) -> tuple[Routes, list[Callable[[], Tensor]]]:
        """Starts the last three on their way. Returns the order of the tokens, and what waits for each that comes."""
        axis = self.expert_axis
        receivers = torch.arange(axis.size, device=x.device).where(pairs_by_rank > 0, axis.size)
        routes = route(receivers, axis.size, sum(part.sent))
        messages = (
            dispatch(x, routes, self._uses_kernels),
            expert_ids.index_select(0, routes.tokens),
            dispatch(routing_weights, routes, self._uses_kernels),
        )
        return routes, [start_all_to_all(rows, part.sent, part.received, axis) for rows in messages]

    def _weighted_sums(self, pairs: int, x: Tensor, expert_ids: Tensor, routing_weights: Tensor) -> Tensor:
        """What this rank's experts give for the tokens that have come: (tokens, hidden_size) -> (tokens, features)."""
        own = self.experts_by_rank[self.expert_axis.rank]
        tokens, top_k = expert_ids.shape
        if not tokens:
            # The other ranks will wait for this one's gradients all the same. A token of zeros makes a graph.
            x, routing_weights = F.pad(x, (0, 0, 0, 1)), F.pad(routing_weights, (0, 0, 0, 1))
            expert_ids, pairs = F.pad(expert_ids.new_full((1, 1), own.start), (0, top_k - 1), value=own.stop), 1
        is_own = (expert_ids >= own.start) & (expert_ids < own.stop)
        routes = route((expert_ids - own.start).where(is_own, len(own)), len(own), pairs)
        x = dispatch(x, routes, self._uses_kernels)
        with call_context.using(sorted_rows=(x, routes)):
            y = super().forward(x, routes.experts[:, None], x.new_ones(pairs, 1)).to(x.dtype)
        sums = combine(y, routing_weights, routes, self._uses_kernels)
        return sums if tokens else sums[:0]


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
