"""Attention as a mixer. Divided by head, its own `forward` runs on this rank's heads as if it had no others."""

import inspect
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from torch import nn

from oslo.compat import source
from oslo.compat.config_view import ConfigView
from oslo.compat.linear import is_linear
from oslo.distributed.axis import Axis
from oslo.distributed.shard import Partition
from oslo.families.anatomy import Anatomy
from oslo.families.answer import ask
from oslo.families.assumptions import Derived, argument_names
from oslo.families.block import Mixer, Outputs, Share, State
from oslo.families.description import Attention, Packed, Size, packed_heads, qkv_layers
from oslo.families.layers import in_features, out_features
from oslo.kernels.attention_interface import route_to_entry
from oslo.mixers.attention import names
from oslo.mixers.attention.derivation import derive_attention
from oslo.mixers.attention.fused import FusedAttention
from oslo.mixers.attention.hooks import NormOverAllHeads, PerHeadArguments
from oslo.mixers.heads import Heads, deal_heads, merged, parts_of_groups, scaled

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


@dataclass(frozen=True, kw_only=True)
class AttentionMixer(Mixer):
    """`count` is its query heads. Without `layers`, it is some other module that takes a mask, and stays whole."""

    unit = "attention heads"
    state = State.BY_TOKEN
    fused: ClassVar[type[nn.Module]] = FusedAttention

    layers: Attention | None = None

    @classmethod
    def find(cls, module: nn.Module, path: str, anatomy: Anatomy) -> Self | None:
        described = anatomy.family.attention
        layers = described if described is not None and described.path == path else names.by_names(module, path)
        if layers is None:
            if not path or "attention_mask" not in argument_names(module) or not any(map(is_linear, module.children())):
                return None
            out = names.output_layer(module) if source.names(module) & {"softmax", "ALL_ATTENTION_FUNCTIONS"} else None
            return cls(path=path, flops_per_key=0 if out is None else 4 * in_features(module, out))
        heads, kv_heads = ask(names.count_heads, layers, module).finding or (None, 0)
        found = cls.of(module, layers, heads, kv_heads)
        return replace(found, count=0) if anatomy.shares_kv else found

    @classmethod
    def of(cls, module: nn.Module, layers: Attention, heads: int | None, kv_heads: int) -> Self:
        """For a module with these layers."""
        columns = (*qkv_layers(layers.qkv), *layers.gates)
        return cls(
            path=layers.path,
            count=heads,
            columns=columns,
            row=layers.out,
            has_one_input=source.input_only_feeds(module, columns),
            flops_per_key=0 if heads is None else 4 * in_features(module, layers.out),  # the scores, and the values
            layers=layers,
            groups=kv_heads,
        )

    def derive(self, holder: nn.Module) -> Derived[Any]:
        return derive_attention(holder)

    def divide(self, module: nn.Module, axis: Axis) -> Share:
        layers, heads, kv_heads = self.layers, self.count, self.groups
        assert layers is not None and heads
        whole = Heads(range(heads), range(kv_heads))
        dealt = deal_heads(heads, kv_heads, axis.size)
        own = dealt[axis.rank]
        kv_is_copy = any(earlier.groups == own.groups for earlier in dealt[: axis.rank])

        def of_queries(features: int) -> range:
            return scaled(own.heads, features // heads)

        def of_keys(features: int) -> range:
            return scaled(own.groups, features // kv_heads)

        columns = {path: Outputs([of_queries(out_features(module, path))]) for path in self.columns}
        if isinstance(layers.qkv, Packed):
            columns[layers.qkv.path] = _of_packed(layers.qkv, out_features(module, layers.qkv.path), dealt, axis.rank)
        else:
            for path in layers.qkv[1:]:
                columns[path] = Outputs([of_keys(out_features(module, path))], axis.size > kv_heads, kv_is_copy)
        for path, kind in layers.wide_norms.items():
            norm = module.get_submodule(path)
            width = next(norm.parameters()).numel()
            features = of_queries(width) if kind == "q" else of_keys(width)
            hooks = NormOverAllHeads(axis, width, features, is_copy=kind != "q" and kv_is_copy)
            norm.register_forward_pre_hook(hooks.gather_input)
            norm.register_forward_hook(hooks.narrow_output)

        holder = module.get_submodule(self.columns[0].rpartition(".")[0])
        taken = tuple(inspect.signature(holder.forward).parameters)
        widths = {in_features(module, path) for path in self.columns}
        arguments = PerHeadArguments(axis, heads, own.heads, taken, layers.folded_arguments, widths)
        holder.register_forward_pre_hook(arguments.narrow, with_kwargs=True)
        head_dim = in_features(module, layers.out) // heads
        _set_sizes(holder, layers, whole=_sizes(whole, head_dim), local=_sizes(own, head_dim))
        route_to_entry(module)
        tensors = {name: Partition(dim, (own.heads,)) for name, dim in layers.per_head.items()}
        return Share(columns, scaled(own.heads, head_dim), list(holder.modules()), tensors)


def _of_packed(packed: Packed, width: int, dealt: list[Heads], rank: int) -> Outputs:
    """A rank's slice of one layer for queries, keys and values, such as GPT-2's `c_attn`."""
    own = dealt[rank]
    kv_heads = dealt[-1].groups.stop
    order = packed_heads(packed, dealt[-1].heads.stop, kv_heads)
    head_dim = width // len(order)
    features = {head: scaled(range(place, place + 1), head_dim) for place, head in enumerate(order)}
    if len(dealt) <= kv_heads:  # the slice is a smaller layer with the same order
        first = {"q": own.heads.start, "k": own.groups.start, "v": own.groups.start}
        local_order = packed_heads(replace(packed, parts=1), len(own.heads), len(own.groups))
        return Outputs(merged([features[kind, first[kind] + index] for kind, index in local_order]))

    if packed.order[0] != "q":
        raise ValueError(f"Its {kv_heads} key heads are packed before the queries. Use at most that many tensor ranks.")
    parts = parts_of_groups(dealt, 2 * head_dim)  # of a KV head's two kinds, one after the other
    start, stop = parts[rank].start, parts[rank].stop
    one, other = (features[kind, own.groups.start] for kind in packed.order[1:])
    ranges = [features["q", head] for head in own.heads]
    ranges += [one[start:stop], other[max(start - head_dim, 0) : max(stop - head_dim, 0)]]
    return Outputs(merged(ranges), exchange=(list(map(len, parts)), scaled(own.groups, 2 * head_dim)))


def _sizes(heads: Heads, head_dim: int) -> dict[Size, int]:
    """The sizes of an attention module that has just these heads."""
    queries, key_values = len(heads.heads), len(heads.groups)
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
    if counts and "config" in mentioned and "config" in attributes:
        attributes["config"] = ConfigView(
            attributes["config"], **{name: local[_SIZE_ATTRIBUTES[name]] for name in counts}
        )
