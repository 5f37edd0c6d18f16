"""The expert pass: cuts each stack of experts down to this replica's share of the tensor rank's experts."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import nn

from oslo.compat.mixins import add_inner_mixin
from oslo.distributed.axis import Axis
from oslo.distributed.shard import Partition, records, replace_parameters, split_evenly
from oslo.families.anatomy import Anatomy
from oslo.families.description import Experts
from oslo.parallel.expert.dispatch import AllToAllExperts
from oslo.parallel.tensor.divisible import foreign_code


def _stacks(anatomy: Anatomy) -> Iterator[tuple[nn.Module, Experts]]:
    """Each stack of experts on this rank, as its block and its description."""
    for block in anatomy.local_blocks:
        for branch in anatomy.branches(block):
            if isinstance(branch, Experts):
                yield block, branch


def has_experts(anatomy: Anatomy) -> bool:
    """Whether a block has one of transformers' stacks of experts."""
    return any(_stacks(anatomy))


def check_experts(anatomy: Anatomy, size: int, tensor_size: int) -> None:
    """Raises if `size` expert ranks cannot divide the experts of the whole model."""
    if not has_experts(anatomy):
        raise ValueError(
            f"{type(anatomy.model).__name__} has no stacked experts for expert ranks to divide. "
            "Leave expert_parallel_size out."
        )
    if anatomy.has_layerdrop:
        raise ValueError("With layerdrop, expert ranks would run different blocks. Leave one of them out.")
    for block, branch in _stacks(anatomy):
        if reason := foreign_code(block, branch):
            raise ValueError(f"Expert ranks cannot divide {branch.path}, because {reason}.")
        stack: Any = block.get_submodule(branch.path)
        if size * tensor_size > stack.num_experts:
            raise ValueError(
                f"expert_parallel_size={size} x tensor_parallel_size={tensor_size} is more than the model's "
                f"{stack.num_experts} experts, and each rank needs one."
            )


def split_experts(anatomy: Anatomy, axis: Axis) -> None:
    """Runs after the tensor pass. Works alike on real and on meta parameters."""
    for block, branch in _stacks(anatomy):
        stack: Any = block.get_submodule(branch.path)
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
