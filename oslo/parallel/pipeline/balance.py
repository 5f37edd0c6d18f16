"""Decides how many blocks each stage gets."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple


class _Split(NamedTuple):
    """One way to cut some blocks into stages. The lesser of two is the better."""

    costs: list[float]  # of the stages, slowest first
    counts: list[int]  # blocks in each stage. So a tie loads the later stage, which holds fewer activations.

    def with_stage(self, cost: float, count: int) -> "_Split":
        return _Split(sorted([*self.costs, cost], reverse=True), [*self.counts, count])


def check_stages(blocks: int, stages: int, chunks: int, split: Sequence[int] | None) -> None:
    """Raises unless the blocks can be cut into `chunks` runs, one or two for each stage, of the sizes in `split`."""
    if chunks > blocks:
        need = "each stage needs one" if chunks == stages else "this pipeline_schedule needs two for each stage"
        raise ValueError(
            f"pipeline_parallel_size={stages} needs more than the model's {blocks} blocks, since {need}. "
            f"Use at most {blocks * stages // chunks}, and give the other devices to tensor_parallel_size or replicas."
        )
    if split is None:
        return
    are_counts = all(isinstance(count, int) and count > 0 for count in split)
    if len(split) != chunks or not are_counts or sum(split) != blocks:
        raise ValueError(
            f"pipeline_split={list(split)} must give each of the {chunks} {'stages' if chunks == stages else 'chunks'} "
            f"at least one block, and add up to the model's {blocks}."
        )


def balance(costs: Sequence[float], stages: int, head_cost: float) -> list[int]:
    """How many of the blocks each stage gets, so that the slowest is fastest. The last also computes the head."""
    cumulative = list(accumulate([*costs[:-1], costs[-1] + head_cost], initial=0))
    # Dynamic programming: `best[stop]` is the best split of the first `stop` blocks over the stages so far.
    best = {stop: _Split([cumulative[stop]], [stop]) for stop in range(1, len(cumulative))}
    for stage in range(1, stages):
        earlier = best
        best = {}
        for stop in range(stage + 1, len(cumulative)):
            best[stop] = min(
                earlier[start].with_stage(cumulative[stop] - cumulative[start], stop - start)
                for start in range(stage, stop)
            )
    return best[len(costs)].counts
