"""Decides how many blocks each stage gets."""

from collections.abc import Sequence
from itertools import accumulate


def check_stages(blocks: int, stages: int, chunks: int, split: Sequence[int] | None) -> None:
    """`chunks` is the number of runs of blocks that the schedule deals out to the stages."""
    if chunks > blocks:
        need = "each stage needs one" if chunks == stages else "this pipeline_schedule needs two for each stage"
        raise ValueError(
            f"pipeline_parallel_size={stages} needs more than the model's {blocks} blocks, since {need}. "
            f"Use at most {blocks * stages // chunks}, and give the other devices to tensor_parallel_size or replicas."
        )
    if split is not None and (
        len(split) != chunks or not all(isinstance(n, int) and n > 0 for n in split) or sum(split) != blocks
    ):
        raise ValueError(
            f"pipeline_split={list(split)} must give each of the {chunks} {'stages' if chunks == stages else 'chunks'} "
            f"at least one block, and add up to the model's {blocks}."
        )


def balance(costs: Sequence[float], stages: int, head_cost: float) -> list[int]:
    """How many of the blocks each stage gets, so that the slowest is fastest. The last also computes the head."""
    edges = list(accumulate([*costs[:-1], costs[-1] + head_cost], initial=0))
    # For the first so many blocks: the stages' costs, slowest first, and their counts.
    best = {stop: ([edges[stop]], [stop]) for stop in range(1, len(edges))}
    for stage in range(1, stages):
        # Ties go to the later stage, which holds fewer micro-batches' activations.
        best = {
            stop: min(
                (sorted([*best[start][0], edges[stop] - edges[start]], reverse=True), [*best[start][1], stop - start])
                for start in range(stage, stop)
            )
            for stop in range(stage + 1, len(edges))
        }
    return best[len(costs)][1]
