"""What a pipeline schedule costs a stage: the micro-batches that wait for their backward pass, and its idle time."""

import functools
from collections import Counter

from oslo.parallel.pipeline.orders import BACKWARD, FORWARD, WEIGHT_GRADIENT, Pass, chunk_owners, plan


def own_chunks(schedule: str, stages: int, stage: int) -> list[int]:
    owners = chunk_owners(schedule, stages) if stages > 1 else [0]
    return [chunk for chunk, owner in enumerate(owners) if owner == stage]


@functools.cache
def in_flight(schedule: str, stages: int, stage: int, micro_batches: int) -> set[tuple[int, ...]]:
    """The fullest moments of a step. Each has, for each of the stage's chunks, the forward passes that it keeps."""
    if schedule == "1f1b":
        return {(min(stages - stage, micro_batches),)}
    chunks = own_chunks(schedule, stages, stage)
    kept: Counter[int] = Counter()
    moments = set()
    # The order repeats itself once the pipeline is full.
    for step in plan(schedule, stages, min(micro_batches, 4 * stages))[stage]:
        if isinstance(step, Pass) and step.kind == FORWARD:
            kept[step.chunk] += 1
            moments.add(tuple(kept[chunk] for chunk in chunks))
        elif isinstance(step, Pass) and step.kind in (BACKWARD, WEIGHT_GRADIENT):
            kept[step.chunk] -= 1
    return moments


def bubble(schedule: str, stages: int, micro_batches: int) -> float:
    """The share of a step in which a stage has nothing to do, if a backward pass takes twice a forward pass."""
    idle: float = stages - 1  # in micro-batches of work
    if schedule != "1f1b" and micro_batches >= stages:
        # With half-size chunks the pipeline fills in half the time. Zero-bubble then waits only for the first forward.
        idle /= 2 if schedule == "interleaved" else 6
    return idle / (micro_batches + idle)
