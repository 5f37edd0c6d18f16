"""Deals attention heads out to ranks."""

from dataclasses import dataclass

from oslo.distributed.shard import split_evenly


@dataclass(frozen=True)
class Heads:
    """Some of an attention module's heads, by their numbers in the whole model."""

    queries: range
    key_values: range


def deal_heads(heads: int, kv_heads: int, ranks: int) -> list[Heads]:
    """Each rank's heads. On a rank every KV head serves equally many queries, as attention code assumes."""
    group_size = heads // kv_heads  # query heads for each KV head
    if ranks <= kv_heads:
        return [Heads(scaled(own_kv, group_size), own_kv) for own_kv in split_evenly(kv_heads, ranks)]

    # Several ranks hold a copy of one KV head, and divide its queries.
    dealt = []
    for kv_head, holders in enumerate(split_evenly(ranks, kv_heads)):
        first_query = kv_head * group_size
        for part in split_evenly(group_size, len(holders)):
            queries = range(first_query + part.start, first_query + part.stop)
            dealt.append(Heads(queries, range(kv_head, kv_head + 1)))
    return dealt


def scaled(heads: range, size: int) -> range:
    """The features of these heads, if each head has `size` of them."""
    return range(heads.start * size, heads.stop * size)
