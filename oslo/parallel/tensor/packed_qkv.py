"""Splits a layer that gives queries, keys and values at once, such as GPT-2's `c_attn`."""

from torch import nn

from oslo.compat.linear import matrix
from oslo.distributed.shard import split_evenly
from oslo.families.description import Packed
from oslo.parallel.tensor.heads import Heads, scaled
from oslo.parallel.tensor.slices import keep_outputs

Head = tuple[str, int]  # "q", "k" or "v", and the head's number among those of that kind


def keep_whole_heads(layer: nn.Module, packed: Packed, whole: Heads, local: Heads) -> None:
    """Records the slice of a rank that has its KV heads to itself. The slice is a smaller layer with the same order."""
    features = _features_of_heads(layer, packed, whole)
    local_parts = len(local.key_values) if packed.has_part_per_key_head else 1
    first = {"q": local.queries.start, "k": local.key_values.start, "v": local.key_values.start}
    ranges = [features[kind, first[kind] + index] for kind, index in _head_order(packed.order, local_parts, local)]
    keep_outputs(layer, _merge_adjacent(ranges))


def keep_part_of_kv_head(
    layer: nn.Module, packed: Packed, whole: Heads, dealt: list[Heads], rank: int
) -> tuple[list[int], range]:
    """Records the slice of a rank that shares its one KV head with others.

    A part of a parameter cannot be marked as a copy. So those ranks divide the head's `2 * head_dim` features, its
    key's and its value's, and `PackedColumnParallel` exchanges them.

    Returns:
        That mixin's `kv_features_by_rank` and `local_kv_features`.
    """
    if packed.order[0] != "q":
        raise ValueError(
            f"Its {len(whole.key_values)} key heads are packed before the queries. Use at most that many tensor ranks."
        )
    features = _features_of_heads(layer, packed, whole)
    head_dim = len(features["q", 0])
    shares: list[range] = []  # for each rank, its part of its KV head's features
    for kv_head in whole.key_values:
        holders = sum(heads.key_values.start == kv_head for heads in dealt)
        shares += split_evenly(2 * head_dim, holders)

    local, share = dealt[rank], shares[rank]
    first_kind = packed.order[1]
    second_kind = packed.order[2]
    ranges = [features["q", head] for head in local.queries]
    ranges.append(features[first_kind, local.key_values.start][share.start : share.stop])
    second_share = slice(max(share.start - head_dim, 0), max(share.stop - head_dim, 0))
    ranges.append(features[second_kind, local.key_values.start][second_share])
    keep_outputs(layer, _merge_adjacent([span for span in ranges if span]))
    return [len(span) for span in shares], scaled(local.key_values, 2 * head_dim)


def _features_of_heads(layer: nn.Module, packed: Packed, whole: Heads) -> dict[Head, range]:
    """Each head's output features in the unsplit layer."""
    parts = len(whole.key_values) if packed.has_part_per_key_head else packed.parts
    order = _head_order(packed.order, parts, whole)
    head_dim = len(matrix(layer)) // len(order)
    return {head: range(place * head_dim, (place + 1) * head_dim) for place, head in enumerate(order)}


def _head_order(kinds: str, parts: int, heads: Heads) -> list[Head]:
    """The heads in the order of a layer's outputs. Each of its `parts` has its share of each kind in turn."""
    kv_per_part = len(heads.key_values) // parts
    per_part = {"q": len(heads.queries) // parts, "k": kv_per_part, "v": kv_per_part}
    order: list[Head] = []
    for part in range(parts):
        for kind in kinds:
            order += [(kind, part * per_part[kind] + index) for index in range(per_part[kind])]
    return order


def _merge_adjacent(ranges: list[range]) -> list[range]:
    merged: list[range] = []
    for span in ranges:
        if merged and merged[-1].stop == span.start:
            merged[-1] = range(merged[-1].start, span.stop)
        else:
            merged.append(span)
    return merged
