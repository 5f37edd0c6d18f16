"""Deals attention heads out to ranks."""

from dataclasses import dataclass

from oslo.distributed.shard import split_evenly


@dataclass(frozen=True)
class Heads:
    queries: range
    key_values: range


def deal_heads(queries: int, key_values: int, ranks: int) -> list[Heads]:
    """Each rank's heads. On a rank every KV head serves equally many queries, as attention code assumes."""
    group = queries // key_values
    if ranks <= key_values:
        return [Heads(range(kv.start * group, kv.stop * group), kv) for kv in split_evenly(key_values, ranks)]
    # Several ranks hold a copy of one KV head, and divide its queries.
    return [
        Heads(range(kv * group + part.start, kv * group + part.stop), range(kv, kv + 1))
        for kv, holders in enumerate(split_evenly(ranks, key_values))
        for part in split_evenly(group, len(holders))
    ]


def packed_places(order: str, parts: int, queries: int, key_values: int) -> dict[tuple[str, int], int]:
    """Where each head of "q", "k" and "v" stands among a packed layer's outputs, in that order."""
    sizes = {"q": queries // parts, "k": key_values // parts, "v": key_values // parts}
    heads = [(kind, part * sizes[kind] + i) for part in range(parts) for kind in order for i in range(sizes[kind])]
    return {head: place for place, head in enumerate(heads)}
