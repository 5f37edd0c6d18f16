"""Deals a mixer's heads out to ranks. Heads come in equal groups that share something, as queries share a KV head."""

from typing import NamedTuple

from oslo.distributed.shard import split_evenly


class Heads(NamedTuple):
    """Some of a module's heads and the groups that they are in, by their numbers in the module."""

    heads: range
    groups: range


def deal_heads(heads: int, groups: int, ranks: int) -> list[Heads]:
    """Each rank's heads. On a rank every group has equally many, as attention's own code assumes."""
    group_size = heads // groups
    if ranks <= groups:
        return [Heads(scaled(own, group_size), own) for own in split_evenly(groups, ranks)]

    # Several ranks have one group, and divide its heads.
    dealt = []
    for group, holders in enumerate(split_evenly(ranks, groups)):
        first = group * group_size
        for part in split_evenly(group_size, len(holders)):
            dealt.append(Heads(range(first + part.start, first + part.stop), range(group, group + 1)))
    return dealt


def deal_evenly(heads: int, groups: int, ranks: int) -> list[Heads]:
    """Heads in even shares, each with the groups that it touches. A share may be empty."""
    group_size = heads // groups
    return [
        Heads(own, range(own[0] // group_size, own[-1] // group_size + 1) if own else range(0))
        for own in split_evenly(heads, ranks)
    ]


def parts_of_groups(dealt: list[Heads], width: int) -> list[range]:
    """For each rank, its part of the `width` features of its one group, if the ranks with that group divide them.

    A part of a parameter cannot be marked as a copy, so ranks that share a group compute a part each and exchange them.
    """
    holders = [own.groups.start for own in dealt]
    return [part for group in dict.fromkeys(holders) for part in split_evenly(width, holders.count(group))]


def scaled(heads: range, size: int) -> range:
    """The features of these heads, if each head has `size` of them."""
    return range(heads.start * size, heads.stop * size)


def merged(ranges: list[range]) -> list[range]:
    """The same features in as few ranges as their order allows."""
    joined: list[range] = []
    for span in filter(None, ranges):
        if joined and joined[-1].stop == span.start:
            joined[-1] = range(joined[-1].start, span.stop)
        else:
            joined.append(span)
    return joined
