"""Adds the stages of a layout up to a step."""

from dataclasses import dataclass

from oslo.planning import schedule
from oslo.planning.fsdp_stage import FsdpStageCost
from oslo.planning.job import Choice, Workload
from oslo.planning.profile import Profiler
from oslo.planning.stage import Memory, StageCost, Traffic


@dataclass(frozen=True)
class Estimate:
    choice: Choice
    memory: Memory  # of the fullest rank
    traffic: Traffic  # of the busiest
    bubble: float  # the share of a step in which a stage has nothing to do
    seconds: float  # for the whole job's rows, at the rates in stage.py
    host_bytes: int  # that the fullest rank offloads


def stages_of(profiler: Profiler, job: Workload, choice: Choice) -> list[StageCost]:
    kind = FsdpStageCost if choice.fsdp else StageCost
    return [kind(profiler, job, choice, index) for index in range(choice.pipeline)]


def estimate(profiler: Profiler, job: Workload, choice: Choice) -> Estimate | None:
    """None if it does not fit."""
    stages = stages_of(profiler, job, choice)
    if max(stage.resting().total for stage in stages) > job.room:
        return None
    memory = max((stage.memory() for stage in stages), key=lambda memory: memory.total)
    if memory.total > job.room:
        return None
    bubble = schedule.bubble(choice.schedule, choice.pipeline, choice.micro_batches(job))
    seconds = max(stage.seconds() for stage in stages) / (1 - bubble) / (choice.data if job.mode == "inference" else 1)
    traffic = max((stage.traffic() for stage in stages), key=lambda traffic: traffic.total)
    return Estimate(choice, memory, traffic, bubble, seconds, max(stage.host_bytes() for stage in stages))
