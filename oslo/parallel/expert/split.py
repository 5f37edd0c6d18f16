"""The expert pass: cuts each stack of experts down to this replica's share of the tensor rank's experts."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from oslo.compat.mixins import add_inner_mixin
from oslo.distributed.axis import Axis
from oslo.distributed.shard import Partition, records, replace_parameters, split_evenly
from oslo.families.anatomy import Anatomy
from oslo.families.block import Block
from oslo.families.feed_forward import Experts
from oslo.parallel.expert.dispatch import AllToAllExperts
from oslo.parallel.tensor.divisible import foreign_code


def _stacks(blocks: Sequence[Block]) -> Iterator[tuple[Block, Experts]]:
    """Each stack of experts that ranks can divide, with its block."""
    for block in blocks:
        yield from ((block, one.body) for one in block.walk() if isinstance(one.body, Experts) and one.body.count)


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
        for module in stack.modules():
            shards = records(module)
            for name, shard in shards.items():
                shards[name] = replace(shard, expert=Partition(0, (own,)))
        values = {parameter: parameter.detach()[own.start : own.stop].clone() for parameter in stack.parameters()}
        replace_parameters(stack, values)
        add_inner_mixin(stack, AllToAllExperts, expert_axis=axis, experts_by_rank=experts_by_rank, num_experts=len(own))
