"""Which part of which original tensor a local parameter holds.

Loading, initialising, saving and gradient norms all work from these records, and know nothing else of the layout.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise, product
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor, nn

from oslo.compat.torch_private import own_parameters

Index = tuple[slice, ...] | EllipsisType


@dataclass(frozen=True)
class Partition:
    """What a rank holds of a tensor, among the ranks of one axis of the mesh."""

    dim: int = 0
    ranges: tuple[range, ...] | None = None  # along `dim`, stored end to end; None means that this axis does not cut it
    is_copy: bool = False  # an earlier rank of the axis holds the same values


@dataclass(frozen=True)
class Shard:
    """A parameter's record. The axes cut in turn, each within what the one before has left: tensor, expert, data."""

    name: str  # of the original parameter; for tied weights, the first of their names
    shape: tuple[int, ...]  # of the original parameter
    pipeline: Partition = Partition()  # never cut, but a tied embedding has a copy on the last stage
    tensor: Partition = Partition()
    data: Partition = Partition()  # cut by FSDP2 alone
    expert: Partition = Partition()  # cut for a stack of experts alone

    @property
    def is_primary(self) -> bool:
        """Over the ranks of `mesh.model`, the primary shards hold each element of a replica exactly once."""
        return not (self.pipeline.is_copy or self.tensor.is_copy)

    @property
    def is_expert(self) -> bool:
        """Whether expert ranks divide it, so that it differs between replicas."""
        return self.expert.ranges is not None

    @property
    def gathered(self) -> "Shard":
        """The record of the tensor that this rank computes with, once FSDP2 has joined the replicas' rows."""
        return replace(self, data=Partition())

    @property
    def local_shape(self) -> tuple[int, ...]:
        """The shape of what this rank stores."""
        shape = list(self.shape)
        for dim, ranges in self.ranges_by_dim().items():
            shape[dim] = sum(map(len, ranges))
        return tuple(shape)

    def ranges_by_dim(self) -> dict[int, list[range]]:
        """For each dimension that some axis cuts, the ranges of the original tensor that this rank stores."""
        held: dict[int, list[range]] = {}
        for partition in (self.tensor, self.expert, self.data):
            if partition.ranges is not None:
                before = held.get(partition.dim, [range(self.shape[partition.dim])])
                held[partition.dim] = [span for wanted in partition.ranges for span in _select(before, wanted)]
        return held

    def pieces(self) -> Iterator[tuple[Index, Index]]:
        """For each block that this rank stores, its index in the original tensor and its index in the local one."""
        held = self.ranges_by_dim()
        if not held:
            yield ..., ...
            return
        uncut = [(slice(None), slice(None))]
        by_dim = [_with_offsets(held[dim]) if dim in held else uncut for dim in range(max(held) + 1)]
        for block in product(*by_dim):
            original, local = zip(*block, strict=True)
            yield original, local

    def take(self, whole: Any, out: Tensor) -> Tensor:
        """Fills `out` from `whole`, which is a tensor or anything that reads one when it is sliced."""
        with torch.no_grad():
            for original, local in self.pieces():
                out[local] = whole[original]
        return out

    def put(self, local: Tensor, whole: Tensor) -> None:
        """Writes this rank's values to their places in the original tensor."""
        for original_index, local_index in self.pieces():
            whole[original_index] = local[local_index]


def _select(ranges: list[range], wanted: range) -> Iterator[range]:
    """The parts of `ranges` that lie at the places `wanted`, when the ranges are laid end to end."""
    offset = 0
    for span in ranges:
        if part := span[max(wanted.start - offset, 0) : max(wanted.stop - offset, 0)]:
            yield part
        offset += len(span)


def _with_offsets(ranges: list[range]) -> list[tuple[slice, slice]]:
    """Each range as a slice, with the slice that it takes up when the ranges are laid end to end."""
    edges = pairwise(accumulate(map(len, ranges), initial=0))
    return [(slice(span.start, span.stop), slice(*edge)) for span, edge in zip(ranges, edges, strict=True)]


def split_evenly(total: int, parts: int) -> list[range]:
    """Consecutive ranges whose lengths differ by at most one, the longer first."""
    size, longer = divmod(total, parts)
    edges = [index * size + min(index, longer) for index in range(parts + 1)]
    return [range(start, stop) for start, stop in pairwise(edges)]


def records(module: nn.Module) -> dict[str, Shard]:
    """The records of a module's own parameters, by attribute.

    The module keeps them because attributes of a parameter do not survive `deepcopy` or `load_state_dict(assign=True)`.
    """
    return vars(module).setdefault("_shards", {})


def record_whole(model: nn.Module) -> None:
    """Gives every parameter of an unsharded model its record."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    for module in model.modules():
        for attribute, parameter in module.named_parameters(recurse=False):
            records(module)[attribute] = Shard(names[parameter], tuple(parameter.shape))


def local_shards(model: nn.Module) -> dict[nn.Parameter, Shard]:
    """Each parameter on this rank, with its record."""
    found = {}
    for prefix, module in model.named_modules():
        for attribute, parameter in own_parameters(module):
            if attribute not in records(module):
                raise ValueError(
                    f"The parameter {prefix}.{attribute} was added after the model was sharded, so how it is spread "
                    "over the ranks is unknown. Add it first, then call oslo.parallelize."
                )
            found[parameter] = records(module)[attribute]
    return found


def known_shards(model: nn.Module) -> dict[nn.Parameter, Shard]:
    """`local_shards`, which passes over any parameter that was added after the model was sharded."""
    return {
        parameter: records(module)[attribute]
        for module in model.modules()
        for attribute, parameter in own_parameters(module)
        if attribute in records(module)
    }


def expert_parameters(model: nn.Module) -> set[nn.Parameter]:
    """Those that expert ranks divide."""
    found = set()
    for child in model.children():  # the model's own `named_modules` may be the caller
        for module in child.modules():
            found |= {module.get_parameter(name) for name, shard in records(module).items() if shard.is_expert}
    return found


def stored_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Those that a checkpoint holds, such as a router's bias. No pass cuts them."""
    stored = model.state_dict(keep_vars=True)
    return {name: buffer for name, buffer in model.named_buffers() if name in stored}


def replace_parameters(model: nn.Module, values: dict[nn.Parameter, Tensor]) -> None:
    """Puts new parameters with these values in the place of the old ones."""
    swap_parameters(model, {old: nn.Parameter(value, old.requires_grad) for old, value in values.items()})


def swap_parameters(model: nn.Module, replacements: dict[nn.Parameter, nn.Parameter]) -> None:
    """Swaps parameters wherever they appear, so that tied weights stay tied."""
    for module in model.modules():
        for attribute, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if parameter in replacements:
                setattr(module, attribute, replacements[parameter])
