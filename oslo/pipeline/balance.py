"""Decides how many blocks each stage gets."""

from collections.abc import Sequence


def check_stages(blocks: int, stages: int, split: Sequence[int] | None) -> None:
    if stages > blocks:
        raise ValueError(
            f"pipeline_parallel_size={stages} is more than the model's {blocks} blocks, and each stage needs one. "
            f"Use at most {blocks}, and give the other devices to tensor_parallel_size or to replicas."
        )
    if split is not None and (
        len(split) != stages or not all(isinstance(n, int) and n > 0 for n in split) or sum(split) != blocks
    ):
        raise ValueError(
            f"pipeline_split={list(split)} must give each of the {stages} stages at least one block, "
            f"and add up to the model's {blocks}."
        )


def balance(blocks: int, stages: int, head_cost: float) -> list[int]:
    """The split whose slowest stage is fastest, where the last also computes a head worth `head_cost` blocks."""
    counts = [1] * stages
    extra = [0.0] * (stages - 1) + [head_cost]
    for _ in range(blocks - stages):
        # Ties go to the later stage, which holds fewer micro-batches' activations.
        counts[min(reversed(range(stages)), key=lambda stage: counts[stage] + extra[stage])] += 1
    return counts
