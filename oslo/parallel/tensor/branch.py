"""What splitting attention and splitting an MLP share: the branch's `Region`, and its row-parallel layer."""

import inspect

from torch import nn

from oslo.compat import source
from oslo.compat.mixins import add_mixin
from oslo.distributed.axis import Axis
from oslo.families.description import Attention, Mlp
from oslo.fusion.derivation.derive import derive
from oslo.parallel.tensor.divisible import mark_as_divided
from oslo.parallel.tensor.layers import RowParallel
from oslo.parallel.tensor.region import Region
from oslo.parallel.tensor.replicated import sum_replicated_gradients
from oslo.parallel.tensor.slices import keep_inputs


def make_region(block: nn.Module, branch: Attention | Mlp, features: range, axis: Axis) -> Region:
    """Makes the branch's region, and its last layer row-parallel.

    Call it once the branch's other slices are recorded: parameters that have none by then count as replicated.

    Args:
        block: the block that has the branch.
        branch: the branch's description.
        features: the input features that this rank keeps of the last layer.
        axis: the tensor ranks.

    Returns:
        The region, for the caller to give to the column-parallel layers.
    """
    holder, columns = _holder_and_columns(block, branch)
    input_name = None
    if input_only_feeds_columns(block, branch):
        input_name = next(iter(inspect.signature(holder.forward).parameters))
    # An MLP that names its activation has a known formula, with no dropout before its last layer.
    has_dropout = isinstance(branch, Attention) or not branch.activation
    region = Region(axis, f"{branch.path}.{branch.row}", holder, columns, input_name, has_dropout)
    mark_as_divided(holder)
    holder.register_forward_pre_hook(region.begin, with_kwargs=True)

    row = block.get_submodule(branch.path).get_submodule(branch.row)
    keep_inputs(row, features)
    add_mixin(row, RowParallel, region=region)

    if branch.path:
        inside = [module for module in holder.modules() if module is not row]
    else:  # the MLP's layers lie among the block's others, and only its activation is between them
        inside = [module for name, module in holder.named_modules() if "act" in name]
    sum_replicated_gradients(inside, region)
    return region


def input_only_feeds_columns(block: nn.Module, branch: Attention | Mlp) -> bool:
    """Whether the branch is a module of its own, whose input only its column-parallel layers read."""
    holder, columns = _holder_and_columns(block, branch)
    if holder is block or holder is not block.get_submodule(branch.path):
        return False
    if source.input_only_feeds(holder, columns):
        return True
    if isinstance(branch, Mlp):
        return bool(branch.activation)
    whole = derive(block).whole
    if whole is None:
        return False
    attention = whole[0].formula.attention
    readers = [path.rpartition(".")[2] for path in (*attention.qkv, attention.gate) if path]
    return attention.path == branch.path and set(readers) <= set(columns)


def _holder_and_columns(block: nn.Module, branch: Attention | Mlp) -> tuple[nn.Module, tuple[str, ...]]:
    """The module that calls the branch's column-parallel layers, and their names in it."""
    holder_path, _, _ = branch.columns[0].rpartition(".")
    names = tuple(path.rpartition(".")[2] for path in branch.columns)
    return block.get_submodule(branch.path).get_submodule(holder_path), names
