"""Splits attention by head."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from oslo.compat import source
from oslo.compat.config_view import ConfigView
from oslo.compat.linear import matrix
from oslo.compat.mixins import add_mixin
from oslo.distributed.axis import Axis
from oslo.distributed.collectives import sum_gradients, sum_parts
from oslo.distributed.shard import split_evenly
from oslo.families.description import Attention, Packed, Size
from oslo.parallel.tensor import layers
from oslo.parallel.tensor.heads import Heads, deal_heads, packed_places
from oslo.parallel.tensor.sequence import Tokens
from oslo.parallel.tensor.slices import keep, keep_outputs, make_region

_USUAL_NAMES = {
    Size.HEADS: ("num_heads", "n_heads", "num_attention_heads"),
    Size.KEY_HEADS: ("num_key_value_heads", "num_kv_heads", "kv_heads"),
    Size.QUERY_WIDTH: ("embed_dim", "hidden_size", "all_head_size", "inner_dim", "split_size"),
    Size.KEY_WIDTH: ("kv_dim",),
    Size.QUERIES_PER_KV_HEAD: ("num_key_value_groups",),
}


def _scaled(heads: range, width: int) -> range:
    return range(heads.start * width, heads.stop * width)


def split_attention(block: nn.Module, attention: Attention, counts: tuple[int, int], tokens: Tokens) -> None:
    branch, axis = block.get_submodule(attention.path), tokens.axis
    dealt, whole = deal_heads(*counts, axis.size), Heads(*map(range, counts))
    mine, holder = dealt[axis.rank], attention.holder(branch)
    is_copy = any(other.key_values == mine.key_values for other in dealt[: axis.rank])
    width = matrix(branch.get_submodule(attention.out)).shape[1] // counts[0]

    def share(size: int, side: str) -> range:
        return _scaled(mine.queries, size // counts[0]) if side == "q" else _scaled(mine.key_values, size // counts[1])

    mixins: dict[nn.Module, tuple[type, dict[str, Any]]] = {}
    sides = "q" if isinstance(attention.qkv, Packed) else "qkk"
    for path, side in zip(attention.columns, sides + "q" * len(attention.gates), strict=True):
        layer = branch.get_submodule(path)
        if isinstance(attention.qkv, Packed) and path == attention.qkv.path:
            mixins[layer] = _split_packed(layer, attention.qkv, counts, dealt, axis)
        else:
            keep_outputs(layer, [share(len(matrix(layer)), side)], side == "k" and is_copy)
            is_shared = side == "k" and axis.size > counts[1]
            mixins[layer] = layers.SharedColumnParallel if is_shared else layers.ColumnParallel, {}
    for name, dim in attention.per_head.items():
        path, _, attribute = name.rpartition(".")
        keep(branch.get_submodule(path), attribute, dim, [mine.queries])
    for path, side in attention.wide_norms.items():
        norm = branch.get_submodule(path)
        size = next(norm.parameters()).numel()
        widened = _Widened(axis, size, share(size, side), side == "k" and is_copy)
        norm.register_forward_pre_hook(widened.widen)
        norm.register_forward_hook(widened.narrow)

    region = make_region(block, attention, _scaled(mine.queries, width), tokens)
    for layer, (mixin, attributes) in mixins.items():
        add_mixin(layer, mixin, region=region, **attributes)
    names = tuple(inspect.signature(holder.forward).parameters)
    arguments = _HeadArguments(axis, counts[0], mine.queries, names, attention.folded_arguments)
    holder.register_forward_pre_hook(arguments.narrow, with_kwargs=True)
    _set_sizes(holder, attention, _sizes(whole, width), _sizes(mine, width))


def _split_packed(
    layer: nn.Module, packed: Packed, counts: tuple[int, int], dealt: list[Heads], axis: Axis
) -> tuple[type, dict[str, Any]]:
    mine, width = dealt[axis.rank], len(matrix(layer)) // (counts[0] + 2 * counts[1])
    places = packed_places(packed.order, counts[1] if packed.has_part_per_key_head else packed.parts, *counts)
    if axis.size <= counts[1]:
        parts = len(mine.key_values) if packed.has_part_per_key_head else 1
        local = packed_places(packed.order, parts, len(mine.queries), len(mine.key_values))
        starts = {"q": mine.queries.start, "k": mine.key_values.start, "v": mine.key_values.start}
        order = [places[kind, starts[kind] + head] for kind, head in local]
        keep_outputs(layer, _joined([_scaled(range(place, place + 1), width) for place in order]))
        return layers.ColumnParallel, {}

    # A part of a parameter cannot be a copy, so the ranks that need one KV head each compute some of its features.
    if packed.order[0] != "q":
        raise ValueError(
            f"Its {counts[1]} key heads are packed before the queries. Use at most that many tensor ranks."
        )
    shares = [split_evenly(2 * width, sum(h.key_values.start == kv for h in dealt)) for kv in range(counts[1])]
    own, head = [part for parts in shares for part in parts], mine.key_values.start
    ranges = [_scaled(range(place := places["q", query], place + 1), width) for query in mine.queries]
    for index, kind in enumerate(packed.order[1:]):
        offset, part = (places[kind, head] - index) * width, own[axis.rank]
        ranges.append(range(offset + max(part.start, index * width), offset + min(part.stop, (index + 1) * width)))
    keep_outputs(layer, _joined([part for part in ranges if part]))
    return layers.PackedColumnParallel, {"widths": list(map(len, own)), "kept": _scaled(mine.key_values, 2 * width)}


def _joined(ranges: list[range]) -> list[range]:
    joined = ranges[:1]
    for part in ranges[1:]:
        joined[-1:] = [range(joined[-1].start, part.stop)] if joined[-1].stop == part.start else [joined[-1], part]
    return joined


def _sizes(heads: Heads, width: int) -> dict[Size, int]:
    queries, keys = len(heads.queries), len(heads.key_values)
    widths = {Size.QUERY_WIDTH: queries * width, Size.KEY_WIDTH: keys * width, Size.PARTS: 1}
    return {Size.HEADS: queries, Size.KEY_HEADS: keys, Size.QUERIES_PER_KV_HEAD: queries // keys, **widths}


def _set_sizes(holder: Any, attention: Attention, whole: dict[Size, int], local: dict[Size, int]) -> None:
    usual = {name: size for size, names in _USUAL_NAMES.items() for name in names}
    held = {name: size for name, size in usual.items() if vars(holder).get(name) == whole[size]}
    vars(holder).update({name: local[size] for name, size in {**held, **attention.local_sizes}.items()})
    names = source.names(holder)
    read = {name: usual[name] for name in ("num_attention_heads", "num_key_value_heads") if name in names}
    if read and "config" in names and hasattr(holder, "config"):
        holder.config = ConfigView(holder.config, **{name: local[size] for name, size in read.items()})


@dataclass
class _HeadArguments:
    """Cuts a mask or a bias that has a plane for each of the model's heads down to this rank's.

    If such an argument is learned, each rank has only its own heads' part of the gradient, so they add them up.
    """

    axis: Axis
    heads: int
    kept: range
    names: tuple[str, ...]  # of `forward`'s arguments
    folded: tuple[str, ...]

    def narrow(self, holder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        named = tuple(map(self._narrowed, self.names, args))
        return named + args[len(named) :], {name: self._narrowed(name, value) for name, value in kwargs.items()}

    def _narrowed(self, name: str, value: Any) -> Any:
        if name == "position_embeddings" and isinstance(value, tuple):
            return tuple(self._narrowed(name, table) for table in value)
        if not isinstance(value, Tensor):
            return value
        has_planes = name.endswith(("mask", "bias")) and value.ndim == 4 and value.shape[1] == self.heads
        # A bias without every plane was made by an earlier block, for this rank's heads alone.
        if has_planes or name in self.folded or name.endswith(("mask", "position_embeddings")):
            value = sum_gradients(value, self.axis)
        if name in self.folded:
            return value.unflatten(0, (-1, self.heads)).narrow(1, self.kept.start, len(self.kept)).flatten(0, 1)
        return value.narrow(1, self.kept.start, len(self.kept)) if has_planes else value


@dataclass
class _Widened:
    """Hooks that show a norm every rank's heads, and keep this rank's of its result."""

    axis: Axis
    size: int
    kept: range
    is_copy: bool

    def widen(self, norm: nn.Module, args: tuple[Tensor]) -> Tensor:
        among_zeros = F.pad(args[0] * (not self.is_copy), (self.kept.start, self.size - self.kept.stop))
        return sum_gradients(sum_parts(among_zeros, self.axis), self.axis)

    def narrow(self, norm: nn.Module, args: tuple[Tensor], whole: Tensor) -> Tensor:
        return whole[..., self.kept.start : self.kept.stop].contiguous()
