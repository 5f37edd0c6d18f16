"""Goes through a job's layouts, the likeliest to be fastest first, adds each one's stages up, and keeps those that fit.

A trace takes a tenth of a second or more, and a large job has hundreds. So arithmetic first puts the layouts in order
and rules out those that cannot fit, and the search ends when it has done a fixed amount of work.
"""

import heapq
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from transformers import PreTrainedConfig

from oslo.compat.bitsandbytes import without_bitsandbytes
from oslo.distributed.layout import Layout
from oslo.families.vision import takes_images
from oslo.modeling import build, passes
from oslo.modeling.mixin import ParallelMixin
from oslo.planning.choices import MOST_RANKS_IN_A_BLOCK, Choices, divisors
from oslo.planning.fsdp_stage import FsdpStageCost
from oslo.planning.job import Choice, Workload
from oslo.planning.profile import Profiler
from oslo.planning.simulation import as_rank
from oslo.planning.stage import Memory, StageCost, Traffic, bubble_of, heaviest_stage
from oslo.planning.trl_stage import TrlFsdpStageCost, TrlStageCost
from oslo.quantization.config import foreign_method, with_quantization
from oslo.runtime.losses.tasks import CausalLm, task_of
from oslo.training import vision
from oslo.training.building import length_limit
from oslo.training.config import TrainConfig

MOST_GPUS = 4096
_MOST_TOKENS = 16384  # in a micro-batch; more make it no faster
_MOST_OPERATORS = 30_000  # that a search runs on shapes before it is content with the layouts that it has
_NEAREST_TRIED = 3  # layouts, when none fits


@dataclass(frozen=True)
class Estimate:
    choice: Choice
    memory: Memory  # of the fullest rank
    traffic: Traffic  # of the busiest
    bubble: float  # the share of a step in which a stage has nothing to do
    seconds: float  # for the whole job's rows, at the rates in stage.py
    host_bytes: int  # that the fullest rank offloads


def stages_of(profiler: Profiler, job: Workload, choice: Choice, is_guess: bool = False) -> list[StageCost]:
    """A guess goes by the first stage, the last, and the one with the most weights."""
    plain, with_fsdp = (TrlStageCost, TrlFsdpStageCost) if job.runs_trl else (StageCost, FsdpStageCost)
    kind = with_fsdp if choice.fsdp else plain
    indices: Iterable[int] = range(choice.pipeline)
    if is_guess:
        indices = sorted({0, heaviest_stage(profiler, choice), choice.pipeline - 1})
    return [kind(profiler, job, choice, index, is_guess) for index in indices]


def estimate(profiler: Profiler, job: Workload, choice: Choice, is_guess: bool = False) -> Estimate | None:
    """None if it does not fit. A guess goes by other traces, and errs toward less memory."""
    stages = stages_of(profiler, job, choice, is_guess)
    if max(stage.resting().total for stage in stages) > job.room:
        return None
    memory = max((stage.memory() for stage in stages), key=lambda memory: memory.total)
    host_bytes = max(stage.host_bytes() for stage in stages)
    if memory.total > job.room or host_bytes > job.host_room:
        return None
    bubble = bubble_of(choice.schedule, choice.pipeline, choice.micro_batches(job))
    seconds = max(stage.seconds() for stage in stages) / (1 - bubble) / (choice.data if job.mode == "inference" else 1)
    traffic = max((stage.traffic() for stage in stages), key=lambda traffic: traffic.total)
    return Estimate(choice, memory, traffic, bubble, seconds, host_bytes)


def outline(
    model: str,
    precision: str,
    quantization: str | None = None,
    revision: str | None = None,
    *,
    with_tower: bool = False,
    for_lora: bool = False,
) -> ParallelMixin:
    """The model as `oslo train` loads it.

    Args:
        with_tower: for data with images. For text, a type that has a form without its tower is loaded in that.
        for_lora: under which published low-precision weights stay as they are stored.
    """

    def class_for(config: PreTrainedConfig) -> Any:
        settings = TrainConfig(model=model, images=with_tower and takes_images(config))
        return vision.auto_class(settings, config)._class_for(config)

    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    arguments = {"revision": revision} | ({"dequantize": False} if for_lora else {})
    whole = build.outline(class_for, model, with_quantization(arguments, quantization, dtype))
    if method := foreign_method(whole.config):
        raise ValueError(f"oslo cannot plan for a model that is quantized with {method}, which it does not shard.")
    if not isinstance(task_of(whole), CausalLm) or not getattr(whole.config, "is_decoder", True):
        raise ValueError(f"oslo plans for causal language models, and {model} is of type {whole.config.model_type}.")
    passes.check_layout(whole, Layout())
    whole.config.dtype = dtype
    return whole.to(dtype)


def checked_length(whole: ParallelMixin, wanted: int | None) -> int:
    return min(length_limit(TrainConfig(max_seq_len=wanted), whole), wanted or 2048)


class Planner:
    """
    Attributes:
        unexamined: how many layouts the last plan left out for want of time. All looked slower than those that it has.
    """

    def __init__(
        self, whole: ParallelMixin, mode: str, has_images: bool = False, teacher: ParallelMixin | None = None
    ) -> None:
        """`mode` is a job's `tuning`."""
        self.profiler = Profiler(whole, mode, has_images, teacher)
        self.unexamined = 0
        self._choices = Choices(self.profiler)

    @classmethod
    @contextmanager
    def of(
        cls, whole: ParallelMixin, mode: str, has_images: bool = False, teacher: ParallelMixin | None = None
    ) -> Iterator["Planner"]:
        with as_rank(0, MOST_RANKS_IN_A_BLOCK), warnings.catch_warnings(action="ignore"), without_bitsandbytes():
            yield cls(whole, mode, has_images, teacher)

    def plan(self, job: Workload, is_exhaustive: bool = False) -> list[Estimate]:
        """Fastest first. Of those within a few percent, the one with the least memory comes first.

        Tensor ranks on several machines are slow, and so is an optimizer on the host. Each is offered only if nothing
        before it fits, though an exhaustive search always has the former.
        """
        within, across, on_host = self._tiers(job)
        tiers = [chain(within, across), on_host] if is_exhaustive else [within, across, on_host]
        found = next(filter(None, (self._fitting(job, tier, is_exhaustive) for tier in tiers)), [])
        least = min((one.seconds for one in found), default=1)
        return sorted(found, key=lambda one: (int((one.seconds / least - 1) / 0.02), one.memory.total))

    def _tiers(self, job: Workload) -> tuple[Iterator[Choice], ...]:
        edge = job.gpus_per_node + 1
        within, across = (self._choices.layouts(job, one) for one in (range(edge), range(edge, job.gpus + 1)))
        return within, across, self._choices.offloading_state(job)

    def _fitting(self, job: Workload, layouts: Iterable[Choice], is_exhaustive: bool) -> list[Estimate]:
        """Each way of saving memory costs time, so a layout takes one only if nothing before it fits."""
        queue: list[tuple[float, int, Choice, Iterator[Choice]]] = []

        def offer(number: int, savings: Iterator[Choice]) -> None:
            for saving in savings:
                if guess := self._fastest(job, saving, is_guess=True):
                    heapq.heappush(queue, (guess.seconds, number, saving, savings))
                    return

        for number, layout in enumerate(layouts):
            offer(number, self._choices.savings(job, layout))
        found: list[Estimate] = []
        last_operator = self.profiler.operators + _MOST_OPERATORS
        while queue and (is_exhaustive or not found or self.profiler.operators < last_operator):
            _, number, saving, further = heapq.heappop(queue)
            if best := self._fastest(job, saving):
                found.append(best)
            else:
                offer(number, further)
        self.unexamined = len(queue)
        return found

    def _fastest(self, job: Workload, choice: Choice, is_guess: bool = False) -> Estimate | None:
        """Among the schedules and the sizes of a micro-batch."""
        variants = (self._best_micro_batch(job, one, is_guess) for one in self._choices.schedules(job, choice))
        return min(filter(None, variants), key=lambda one: one.seconds, default=None)

    def _best_micro_batch(self, job: Workload, choice: Choice, is_guess: bool) -> Estimate | None:
        best = None
        for size in _micro_batches(job, choice):
            sized = replace(choice, micro_batch=size)
            found = estimate(self.profiler, job, sized, is_guess=True)
            if found and not is_guess:
                found = estimate(self.profiler, job, sized)
            if found is None or (best and found.seconds > best.seconds):
                break
            best = found
        return best

    def _leanest(self, job: Workload) -> list[Choice]:
        """Each layout that may fit, with its smallest micro-batch and all its savings. The likeliest come first."""
        guesses = []
        for layout in chain(*self._tiers(job)):
            savings = reversed(list(self._choices.savings(job, layout)))  # the host may lack room for the last
            smallest = (replace(one, micro_batch=_micro_batches(job, one)[0]) for one in savings)
            guesses.append(next(filter(None, (estimate(self.profiler, job, one, True) for one in smallest)), None))
        return [one.choice for one in sorted(filter(None, guesses), key=lambda one: one.memory.total)]

    def fits(self, job: Workload) -> bool:
        """Whether any layout does."""
        return any(estimate(self.profiler, job, choice) for choice in self._leanest(job))

    def nearest(self, job: Workload) -> Estimate | None:
        """A layout that takes little memory, whether or not that fits on a GPU."""
        unbounded = replace(job, gpu_memory=2**60)
        tried = self._leanest(unbounded)[:_NEAREST_TRIED]
        found = filter(None, (estimate(self.profiler, unbounded, choice) for choice in tried))
        return min(found, key=lambda one: one.memory.total, default=None)

    def gpus_needed(self, job: Workload) -> int | None:
        """The least number above the job's that would do, among those that machines come in."""
        node = job.gpus_per_node
        counts = sorted(
            {*(2**n for n in range(node.bit_length())), *(node * m * 2**n for m in (1, 3) for n in range(13))}
        )
        larger = (count for count in counts if job.gpus < count <= MOST_GPUS)
        return next((count for count in larger if self.fits(replace(job, gpus=count))), None)


def _micro_batches(job: Workload, choice: Choice) -> list[int]:
    """The sizes that are worth a try, smallest first."""
    if job.mode == "inference":
        return [job.rows]
    rows = job.rows // choice.data
    if job.mode == "lomo":
        return [rows]
    least = job.rows_per_record if choice.pipeline == 1 else 1  # only stages part a pair's rows
    most = max(least, _MOST_TOKENS * choice.context // job.seq_len)
    return [size for size in divisors(rows, most) if size.bit_count() == 1 and size >= least]
