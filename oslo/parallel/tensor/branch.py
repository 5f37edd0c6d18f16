"""Divides one body as its `Share` says: records the slices, and gives the layers their parallel classes.

`split_tensors` cuts the parameters at its end, by those records.
"""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import nn

from oslo.compat.linear import is_linear, output_dim
from oslo.compat.mixins import add_mixin
from oslo.distributed.axis import Axis
from oslo.distributed.shard import Partition, records
from oslo.families.block import Block, Branch, Outputs, WiredBranch
from oslo.families.feed_forward import FeedForward
from oslo.families.formula import joined
from oslo.parallel.tensor import layers
from oslo.parallel.tensor.divisible import mark_as_divided
from oslo.parallel.tensor.exposure import HoldsSlices
from oslo.parallel.tensor.region import InnerRegion, Region
from oslo.parallel.tensor.replicated import sum_replicated_gradients


def divide_branch(block: Block, branch: Branch, axis: Axis) -> None:
    """Makes the branch's first layers column-parallel and its last row-parallel, with a region between them."""
    body = branch.body
    module = block.module_of(body)
    holder = block.module.get_submodule(body.holder)
    share = body.divide(module, axis)
    for name, partition in share.tensors.items():
        path, _, attribute = name.rpartition(".")
        owner = module.get_submodule(path)
        keep(owner, attribute, partition)
        if is_linear(owner) and attribute == "weight" and partition.dim != output_dim(owner):
            inner = InnerRegion(axis, f"{body.path}.{path}", holder)
            holder.register_forward_pre_hook(inner.begin, with_kwargs=True)
            add_mixin(owner, layers.RowParallel, region=inner)
    mark_as_divided(holder)
    if not body.row:  # it has parameters in place of layers, and its own collectives
        add_mixin(module, HoldsSlices)
        return

    def start(region: Region, columns: Mapping[str, Outputs]) -> Region:
        holder.register_forward_pre_hook(region.begin, with_kwargs=True)
        for path, outputs in columns.items():
            region.columns.append(joined(body.path, path).removeprefix(f"{body.holder}."))
            _make_column(module.get_submodule(path), outputs, region)
        return region

    input_name = next(iter(inspect.signature(holder.forward).parameters)) if enters_at_input(branch) else None
    has_dropout = not (isinstance(body, FeedForward) and body.is_plain)
    region = start(Region(axis, f"{body.path}.{body.row}", holder, input_name, has_dropout), share.columns)
    if share.side_columns:
        region.side = start(Region(axis, f"{region.name} side", holder, is_side=True), share.side_columns)

    row = module.get_submodule(body.row)
    keep(row, "weight", Partition(1 - output_dim(row), (share.row,)))  # its bias stays whole
    add_mixin(row, layers.RowParallel, region=region)
    sum_replicated_gradients([part for part in share.inside if part is not row], region)


def enters_at_input(branch: Branch) -> bool:
    """Whether Megatron's f can stand at the first argument of the branch's module."""
    body = branch.body
    is_own_module = bool(body.path) and body.holder == body.path
    # A body that computes a latent whole on every rank has its f after that, whatever its formula.
    return is_own_module and (body.has_one_input or (isinstance(branch, WiredBranch) and not body.may_stay_whole))


def _make_column(layer: nn.Module, outputs: Outputs, region: Region) -> None:
    keep_outputs(layer, outputs.ranges, outputs.is_copy)
    if outputs.exchange is not None:
        by_rank, local = outputs.exchange
        add_mixin(
            layer, layers.PackedColumnParallel, region=region, kv_features_by_rank=by_rank, local_kv_features=local
        )
    else:
        add_mixin(layer, layers.SharedColumnParallel if outputs.is_shared else layers.ColumnParallel, region=region)


def keep(module: nn.Module, name: str, partition: Partition) -> None:
    """Records the slice of one parameter. Does nothing if the module has no such parameter, as with an absent bias."""
    shards = records(module)
    if name in shards:
        shards[name] = replace(shards[name], tensor=partition)


def keep_outputs(layer: nn.Module, ranges: Sequence[range], is_copy: bool = False) -> None:
    """Records a column-parallel layer's slice: these output features of its weight and its bias."""
    keep(layer, "weight", Partition(output_dim(layer), tuple(ranges), is_copy))
    keep(layer, "bias", Partition(0, tuple(ranges), is_copy))
