"""How much of a stage's traffic leaves its machine, which follows from the order of the ranks."""

import functools
from typing import NamedTuple

import torch

from oslo.distributed.mesh import rank_grid


class Crossing(NamedTuple):
    """Of a stage's traffic along each axis, the share that goes to another machine."""

    tensor: float
    data: float
    context: float
    expert: float
    to_stage: list[float]


@functools.cache
def crossing_of(gpus: int, per_node: int, tensor: int, stages: int, context: int, expert: int, stage: int) -> Crossing:
    nodes = rank_grid(gpus, tensor, stages, context) // per_node
    own = nodes[stage]  # (data, context, tensor)
    return Crossing(
        _share_of_ring_between(own, 2),
        _share_of_ring_between(own.flatten(0, 1), 0),
        _share_of_pairs_between(own, 1),
        _share_of_pairs_between(own.unflatten(0, (-1, expert)), 1),
        (own != nodes).flatten(1).float().mean(1).tolist(),
    )


def _share_of_ring_between(nodes: torch.Tensor, dim: int) -> float:
    """Of the links of the rings along `dim`, those that join two machines. `nodes` has each rank's machine."""
    return float((nodes != nodes.roll(1, dim)).float().mean())


def _share_of_pairs_between(nodes: torch.Tensor, dim: int) -> float:
    """The same for all-to-alls, in which each rank sends to every other."""
    ranks = nodes.shape[dim]
    return float((nodes.unsqueeze(dim) != nodes.unsqueeze(dim + 1)).float().mean()) * ranks / max(ranks - 1, 1)
