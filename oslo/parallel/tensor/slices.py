"""Notes in a layer's shard records which slice this rank keeps. `split_tensors` cuts the parameters at its end."""

from dataclasses import replace

from torch import nn

from oslo.compat.linear import output_dim
from oslo.distributed.shard import Partition, records


def keep(module: nn.Module, name: str, dim: int, ranges: list[range], is_copy: bool = False) -> None:
    """Records the slice of one parameter. Does nothing if the module has no such parameter, as with an absent bias.

    Args:
        module: the parameter's owner.
        name: its attribute there.
        dim: the dimension that is cut.
        ranges: what this rank keeps along it, in the order in which they are stored.
        is_copy: whether an earlier tensor rank keeps the same slice.
    """
    shards = records(module)
    if name in shards:
        shards[name] = replace(shards[name], tensor=Partition(dim, tuple(ranges), is_copy))


def keep_outputs(layer: nn.Module, ranges: list[range], is_copy: bool = False) -> None:
    """Records a column-parallel layer's slice: these output features of its weight and its bias."""
    keep(layer, "weight", output_dim(layer), ranges, is_copy)
    keep(layer, "bias", 0, ranges, is_copy)


def keep_inputs(layer: nn.Module, features: range) -> None:
    """Records a row-parallel layer's slice: these input features of its weight. Its bias stays whole."""
    input_dim = 1 - output_dim(layer)
    keep(layer, "weight", input_dim, [features])
