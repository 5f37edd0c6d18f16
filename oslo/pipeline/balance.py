"""Decides how many blocks each stage gets."""

from collections.abc import Sequence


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


def balance(blocks: int, stages: int, head_cost: float) -> list[int]:
    """The split whose slowest stage is fastest, where the last also computes a head worth `head_cost` blocks."""
    counts = [1] * stages
    extra = [0.0] * (stages - 1) + [head_cost]
    for _ in range(blocks - stages):
        # Ties go to the later stage, which holds fewer micro-batches' activations.
        counts[min(reversed(range(stages)), key=lambda stage: counts[stage] + extra[stage])] += 1
    return counts
