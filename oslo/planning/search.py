"""Goes through the layouts that oslo supports for a job, and keeps those that fit."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

import oslo
from oslo.distributed.layout import Layout
from oslo.modeling import build, passes
from oslo.modeling.mixin import ParallelMixin
from oslo.planning.choices import MOST_RANKS_IN_A_BLOCK, Choices, divisors
from oslo.planning.estimate import Estimate, estimate
from oslo.planning.job import Choice, Workload
from oslo.planning.profile import Profiler
from oslo.planning.simulation import as_rank
from oslo.quantization.config import foreign_method, with_quantization
from oslo.runtime.losses.tasks import CausalLm, task_of
from oslo.training.building import length_limit
from oslo.training.config import TrainConfig

MOST_GPUS = 4096
_MOST_TOKENS = 16384  # in a micro-batch; more make it no faster


def outline(model: str, precision: str, quantization: str | None = None, revision: str | None = None) -> ParallelMixin:
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    arguments = with_quantization({"revision": revision}, quantization, dtype)
    whole = build.outline(oslo.AutoModelForCausalLM._class_for, model, arguments)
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
    def __init__(self, whole: ParallelMixin, mode: str) -> None:
        self.profiler = Profiler(whole, mode)
        self._choices = Choices(self.profiler)

    @classmethod
    @contextmanager
    def of(cls, whole: ParallelMixin, mode: str) -> Iterator["Planner"]:
        with as_rank(0, MOST_RANKS_IN_A_BLOCK), warnings.catch_warnings(action="ignore"):
            yield cls(whole, mode)

    def _best(self, job: Workload, choice: Choice) -> Estimate | None:
        """The fastest that fits. Each way of saving memory costs time, so it is for when nothing before it fits."""
        if job.mode == "inference":
            return estimate(self.profiler, job, replace(choice, micro_batch=job.rows))
        for saving in self._choices.savings(job, choice):
            variants = (self._best_micro_batch(job, one) for one in self._choices.schedules(job, saving))
            if best := min(filter(None, variants), key=lambda one: one.seconds, default=None):
                return best
        return None

    def _best_micro_batch(self, job: Workload, choice: Choice) -> Estimate | None:
        rows = job.rows // choice.data
        most = max(1, _MOST_TOKENS * choice.context // job.seq_len)
        sizes = [rows] if job.mode == "lomo" else [size for size in divisors(rows, most) if size.bit_count() == 1]
        best = None
        for size in sizes:
            found = estimate(self.profiler, job, replace(choice, micro_batch=size))
            if found is None or (best and found.seconds > best.seconds):
                break
            best = found
        return best

    def fitting(self, job: Workload) -> Iterator[Estimate]:
        """Training on the host's optimizer is slow, and is offered only if nothing else fits."""
        any_fits = False
        for found in filter(None, (self._best(job, choice) for choice in self._choices.layouts(job))):
            any_fits = True
            yield found
        if not any_fits:
            yield from filter(None, (self._best(job, choice) for choice in self._choices.offloading_state(job)))

    def plan(self, job: Workload) -> list[Estimate]:
        """Fastest first. Of those within a few percent, the one with the least memory comes first."""
        found = list(self.fitting(job))
        least = min((one.seconds for one in found), default=1)
        return sorted(found, key=lambda one: (int((one.seconds / least - 1) / 0.02), one.memory.total))

    def nearest(self, job: Workload) -> Estimate | None:
        """The layout that takes the least memory, whether or not it fits."""
        unbounded = replace(job, gpu_memory=2**60)
        choices = []
        for choice in (*self._choices.layouts(job), *self._choices.offloading_state(job)):
            rows = {"inference": job.rows, "lomo": job.rows // choice.data}.get(job.mode, 1)
            leanest = list(self._choices.savings(job, choice))[-1:]
            choices += [replace(one, micro_batch=rows) for one in leanest]
        found = filter(None, (estimate(self.profiler, unbounded, choice) for choice in choices))
        return min(found, key=lambda one: one.memory.total, default=None)

    def gpus_needed(self, job: Workload) -> int | None:
        """The least number above the job's that would do, among those that machines come in."""
        node = job.gpus_per_node
        counts = sorted(
            {*(2**n for n in range(node.bit_length())), *(node * m * 2**n for m in (1, 3) for n in range(13))}
        )
        larger = (count for count in counts if job.gpus < count <= MOST_GPUS)
        return next((count for count in larger if any(self.fitting(replace(job, gpus=count)))), None)
