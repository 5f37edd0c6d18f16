"""Notes in a layer's shard records which part of it this rank keeps. `split_tensors` cuts them all at its end."""

import inspect
from dataclasses import replace

from torch import nn

from oslo.compat import source
from oslo.compat.linear import output_dim
from oslo.compat.mixins import add_mixin
from oslo.distributed.shard import Partition, records
from oslo.families.description import Attention, Mlp
from oslo.parallel.tensor.divisible import mark_as_divided
from oslo.parallel.tensor.layers import RowParallel
from oslo.parallel.tensor.region import Region
from oslo.parallel.tensor.sequence import Tokens
from oslo.parallel.tensor.whole import sum_whole_parameters


def keep(module: nn.Module, name: str, dim: int, ranges: list[range], is_copy: bool = False) -> None:
    held = records(module)
    if name in held:
        held[name] = replace(held[name], tensor=Partition(dim, tuple(ranges), is_copy))


def keep_outputs(layer: nn.Module, ranges: list[range], is_copy: bool = False) -> None:
    keep(layer, "weight", output_dim(layer), ranges, is_copy)
    keep(layer, "bias", 0, ranges, is_copy)


def holder_of(block: nn.Module, branch: Attention | Mlp) -> tuple[nn.Module, tuple[str, ...]]:
    """The module that calls the branch's column layers, and their names in it."""
    paths = [path.rpartition(".") for path in branch.columns]
    return block.get_submodule(branch.path).get_submodule(paths[0][0]), tuple(name for *_, name in paths)


def takes_input(block: nn.Module, branch: Attention | Mlp) -> bool:
    """Whether the branch is a module whose input only its column layers read."""
    holder, columns = holder_of(block, branch)
    is_whole = holder is not block and holder is block.get_submodule(branch.path)
    has_formula = branch.core if isinstance(branch, Attention) else branch.activation
    return is_whole and (bool(has_formula) or source.input_only_feeds(holder, columns))


def make_region(block: nn.Module, branch: Attention | Mlp, features: range, tokens: Tokens) -> Region:
    """Makes the row layer, which keeps these input features. Call it once the other parameters have their records."""
    (holder, columns), row = holder_of(block, branch), block.get_submodule(branch.path).get_submodule(branch.row)
    input_name = next(iter(inspect.signature(holder.forward).parameters)) if takes_input(block, branch) else None
    has_dropout = isinstance(branch, Attention) or not branch.activation
    region = Region(tokens, columns, input_name, has_dropout)
    mark_as_divided(holder)
    holder.register_forward_pre_hook(region.begin, with_kwargs=True)
    keep(row, "weight", 1 - output_dim(row), [features])
    add_mixin(row, RowParallel, region=region)
    if branch.path:
        inside = [module for module in holder.modules() if module is not row]
    else:  # the MLP's layers lie among the block's others, and only its activation is between them
        inside = [module for name, module in holder.named_modules() if "act" in name]
    sum_whole_parameters(inside, region)
    return region
