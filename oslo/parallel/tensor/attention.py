"""Splits attention by head. The module's own `forward` then runs on this rank's heads, as if it had no others."""

import inspect

from torch import nn

from oslo.compat import source
from oslo.compat.config_view import ConfigView
from oslo.compat.linear import matrix
from oslo.compat.mixins import add_mixin
from oslo.distributed.axis import Axis
from oslo.families.description import Attention, Packed, Size
from oslo.kernels.attention_interface import route_to_entry
from oslo.parallel.tensor import layers, packed_qkv
from oslo.parallel.tensor.attention_hooks import NormOverAllHeads, PerHeadArguments
from oslo.parallel.tensor.branch import make_region
from oslo.parallel.tensor.heads import Heads, deal_heads, scaled
from oslo.parallel.tensor.slices import keep, keep_outputs

# The attributes in which transformers' attention modules keep sizes that shrink with the number of heads.
_SIZE_ATTRIBUTES = {
    "num_heads": Size.HEADS,
    "n_heads": Size.HEADS,
    "num_attention_heads": Size.HEADS,
    "num_key_value_heads": Size.KEY_HEADS,
    "num_kv_heads": Size.KEY_HEADS,
    "kv_heads": Size.KEY_HEADS,
    "embed_dim": Size.QUERY_WIDTH,
    "hidden_size": Size.QUERY_WIDTH,
    "all_head_size": Size.QUERY_WIDTH,
    "inner_dim": Size.QUERY_WIDTH,
    "split_size": Size.QUERY_WIDTH,
    "kv_dim": Size.KEY_WIDTH,
    "num_key_value_groups": Size.QUERIES_PER_KV_HEAD,
}

_Mixin = tuple[type[nn.Module], dict[str, object]]  # a column-parallel class, and its attributes but for `region`


class _HeadSplit:
    """How one attention module's heads are dealt out, as this rank sees it."""

    def __init__(self, heads: int, kv_heads: int, axis: Axis) -> None:
        self.axis = axis
        self.whole = Heads(range(heads), range(kv_heads))
        self.dealt = deal_heads(heads, kv_heads, axis.size)
        self.local = self.dealt[axis.rank]
        self.shares_kv_heads = axis.size > kv_heads
        self.kv_is_copy = any(earlier.key_values == self.local.key_values for earlier in self.dealt[: axis.rank])

    def query_features(self, total: int) -> range:
        """This rank's part of `total` features that run over all query heads."""
        return scaled(self.local.queries, total // len(self.whole.queries))

    def kv_features(self, total: int) -> range:
        """This rank's part of `total` features that run over all KV heads."""
        return scaled(self.local.key_values, total // len(self.whole.key_values))


def split_attention(block: nn.Module, attention: Attention, heads: int, kv_heads: int, axis: Axis) -> None:
    """Records this rank's slices of an attention branch, and gives its layers their parallel classes.

    Args:
        block: the block that has the branch.
        attention: the branch's description.
        heads: the number of query heads in the whole model's branch.
        kv_heads: the number of its KV heads.
        axis: the tensor ranks.
    """
    branch = block.get_submodule(attention.path)
    split = _HeadSplit(heads, kv_heads, axis)
    head_dim = matrix(branch.get_submodule(attention.out)).shape[1] // heads

    mixins = _keep_columns(branch, attention, split)
    for name, dim in attention.per_head.items():
        path, _, attribute = name.rpartition(".")
        keep(branch.get_submodule(path), attribute, dim, [split.local.queries])
    for path, kind in attention.wide_norms.items():
        _hook_norm_over_all_heads(branch.get_submodule(path), split, is_of_queries=kind == "q")

    region = make_region(block, attention, scaled(split.local.queries, head_dim), axis)
    for layer, (mixin, attributes) in mixins.items():
        add_mixin(layer, mixin, region=region, **attributes)

    holder = attention.holder(branch)
    argument_names = tuple(inspect.signature(holder.forward).parameters)
    arguments = PerHeadArguments(axis, heads, split.local.queries, argument_names, attention.folded_arguments)
    holder.register_forward_pre_hook(arguments.narrow, with_kwargs=True)
    _set_sizes(holder, attention, whole=_sizes(split.whole, head_dim), local=_sizes(split.local, head_dim))
    route_to_entry(branch)


def _keep_columns(branch: nn.Module, attention: Attention, split: _HeadSplit) -> dict[nn.Module, _Mixin]:
    """Records the slices of the layers for queries, keys, values and gates. Returns the mixin that each needs."""
    mixins: dict[nn.Module, _Mixin] = {}
    query_paths = list(attention.gates)
    if isinstance(attention.qkv, Packed):
        layer = branch.get_submodule(attention.qkv.path)
        mixins[layer] = _keep_packed(layer, attention.qkv, split)
    else:
        query_path, *kv_paths = attention.qkv
        query_paths.append(query_path)
        for layer in map(branch.get_submodule, kv_paths):
            keep_outputs(layer, [split.kv_features(len(matrix(layer)))], split.kv_is_copy)
            mixins[layer] = (layers.SharedColumnParallel if split.shares_kv_heads else layers.ColumnParallel, {})

    for layer in map(branch.get_submodule, query_paths):
        keep_outputs(layer, [split.query_features(len(matrix(layer)))])
        mixins[layer] = (layers.ColumnParallel, {})
    return mixins


def _keep_packed(layer: nn.Module, packed: Packed, split: _HeadSplit) -> _Mixin:
    if not split.shares_kv_heads:
        packed_qkv.keep_whole_heads(layer, packed, split.whole, split.local)
        return layers.ColumnParallel, {}
    by_rank, local = packed_qkv.keep_part_of_kv_head(layer, packed, split.whole, split.dealt, split.axis.rank)
    return layers.PackedColumnParallel, {"kv_features_by_rank": by_rank, "local_kv_features": local}


def _hook_norm_over_all_heads(norm: nn.Module, split: _HeadSplit, is_of_queries: bool) -> None:
    features = next(norm.parameters()).numel()
    if is_of_queries:
        hooks = NormOverAllHeads(split.axis, features, split.query_features(features), is_copy=False)
    else:
        hooks = NormOverAllHeads(split.axis, features, split.kv_features(features), split.kv_is_copy)
    norm.register_forward_pre_hook(hooks.gather_input)
    norm.register_forward_hook(hooks.narrow_output)


def _sizes(heads: Heads, head_dim: int) -> dict[Size, int]:
    """The sizes of an attention module that has just these heads."""
    queries, key_values = len(heads.queries), len(heads.key_values)
    return {
        Size.HEADS: queries,
        Size.KEY_HEADS: key_values,
        Size.QUERIES_PER_KV_HEAD: queries // key_values,
        Size.QUERY_WIDTH: queries * head_dim,
        Size.KEY_WIDTH: key_values * head_dim,
        Size.PARTS: 1,
    }


def _set_sizes(holder: nn.Module, attention: Attention, whole: dict[Size, int], local: dict[Size, int]) -> None:
    """Makes the sizes that the module's `forward` reads, from itself or from its config, those of this rank."""
    attributes = vars(holder)
    # A usual name counts only if it holds the value that it would have for the whole model.
    held = {name: size for name, size in _SIZE_ATTRIBUTES.items() if attributes.get(name) == whole[size]}
    for name, size in {**held, **attention.local_sizes}.items():
        attributes[name] = local[size]

    mentioned = source.names(holder)
    counts = [name for name in ("num_attention_heads", "num_key_value_heads") if name in mentioned]
    if counts and "config" in mentioned and hasattr(holder, "config"):
        attributes["config"] = ConfigView(holder.config, **{name: local[_SIZE_ATTRIBUTES[name]] for name in counts})
