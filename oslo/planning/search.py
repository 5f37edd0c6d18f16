"""Goes through the layouts that oslo supports for a job, and keeps those that fit."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

import torch

import oslo
from oslo.losses.tasks import CausalLm, task_of
from oslo.modeling import build
from oslo.modeling.layout import Layout
from oslo.planning.estimate import Estimate, estimate
from oslo.planning.job import Choice, Workload
from oslo.planning.profile import Profiler
from oslo.planning.simulation import as_rank
from oslo.quantization.config import foreign_method, with_quantization
from oslo.training.building import length_limit
from oslo.training.config import TrainConfig

MOST_GPUS = 4096
_MOST_TENSOR_RANKS = 64
_MOST_TOKENS = 16384  # in a micro-batch; more make it no faster


def outline(model: str, precision: str, quantization: str | None = None) -> Any:
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    whole = build.outline(oslo.AutoModelForCausalLM._class_for, model, with_quantization({}, quantization, dtype))
    if method := foreign_method(whole.config):
        raise ValueError(f"oslo cannot plan for a model that is quantized with {method}, which it does not shard.")
    if not isinstance(task_of(whole), CausalLm) or not getattr(whole.config, "is_decoder", True):
        raise ValueError(f"oslo plans for causal language models, and {model} is of type {whole.config.model_type}.")
    Layout().check_model(whole)
    whole.config.dtype = dtype
    return whole.to(whole.config.dtype)


def checked_length(whole: Any, wanted: int | None) -> int:
    return min(length_limit(TrainConfig(max_seq_len=wanted), whole), wanted or 2048)


class Planner:
    def __init__(self, whole: Any, mode: str) -> None:
        self.profiler = Profiler(whole, mode)
        self._allows = cache(self._check)
        self._allows_fsdp = self._check(1, 1, fsdp=True)

    @classmethod
    @contextmanager
    def of(cls, whole: Any, mode: str) -> Iterator["Planner"]:
        with as_rank(0, _MOST_TENSOR_RANKS), warnings.catch_warnings(action="ignore"):
            yield cls(whole, mode)

    def _check(self, tensor: int, pipeline: int, fsdp: bool = False) -> bool:
        model = self.profiler.sample if pipeline == 1 else self.profiler.whole
        try:
            Layout(tensor, pipeline, fsdp=fsdp).check_model(model)
        except ValueError:
            return False
        return True

    def _choices(self, job: Workload) -> Iterator[Choice]:
        stages_allowed = len(self.profiler.parts) if job.mode != "lomo" and self._allows(1, 2) else 1
        for tensor in _divisors(job.gpus, _MOST_TENSOR_RANKS):
            node = job.gpus_per_node
            is_aligned = job.gpus <= node or node % tensor == 0 or tensor % node == 0
            if not is_aligned or not self._allows(tensor, 1):
                continue
            for pipeline in _divisors(job.gpus // tensor, stages_allowed):
                data = job.gpus // tensor // pipeline
                if job.mode != "inference" and job.rows % data:
                    continue
                for zero in _zero_stages(job, pipeline, data):
                    yield Choice(tensor, pipeline, data, zero)
                if data > 1 and job.mode in ("full", "lora") and self._allows_fsdp:
                    yield Choice(tensor, pipeline, data, fsdp=True)

    def _best(self, job: Workload, choice: Choice) -> Estimate | None:
        """Over micro-batch sizes. Checkpointing costs a third more arithmetic, so it is for when nothing else fits."""
        if job.mode == "inference":
            return estimate(self.profiler, job, replace(choice, micro_batch=job.rows))
        rows = job.rows // choice.data
        sizes = (
            [rows]
            if job.mode == "lomo"
            else [n for n in _divisors(rows, max(1, _MOST_TOKENS // job.seq_len)) if not n & n - 1]
        )
        for checkpointing in (False, True)[: 1 + self.profiler.whole.supports_gradient_checkpointing]:
            best = None
            for size in sizes:
                found = estimate(self.profiler, job, replace(choice, micro_batch=size, checkpointing=checkpointing))
                if found is None or (best and found.seconds > best.seconds):
                    break
                best = found
            if best:
                return best
        return None

    def fitting(self, job: Workload) -> Iterator[Estimate]:
        return filter(None, (self._best(job, choice) for choice in self._choices(job)))

    def plan(self, job: Workload) -> list[Estimate]:
        """Fastest first. Of those within a few percent, the one with the least memory comes first."""
        found = list(self.fitting(job))
        least = min((one.seconds for one in found), default=1)
        return sorted(found, key=lambda one: (int((one.seconds / least - 1) / 0.02), one.memory.total))

    def nearest(self, job: Workload) -> Estimate | None:
        """The layout that takes the least memory, whether or not it fits."""
        unbounded = replace(job, gpu_memory=2**60)
        if job.mode == "inference":
            choices = [replace(choice, micro_batch=job.rows) for choice in self._choices(job)]
        else:
            checkpointing = self.profiler.whole.supports_gradient_checkpointing
            choices = [
                replace(
                    choice,
                    micro_batch=job.rows // choice.data if job.mode == "lomo" else 1,
                    checkpointing=checkpointing,
                )
                for choice in self._choices(job)
            ]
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


def _divisors(number: int, most: int) -> list[int]:
    return [divisor for divisor in range(1, min(number, most) + 1) if not number % divisor]


def _zero_stages(job: Workload, pipeline: int, data: int) -> list[int | None]:
    """Where the weights are trained in bf16, it is DeepSpeed that keeps their fp32 copy."""
    stages: list[int | None] = [1] if job.mode == "full" and job.precision == "bf16" else [None]
    if data > 1 and job.mode == "full":
        stages = list(dict.fromkeys([*stages, 1, 2]))
    return stages + [3] * (data > 1 and pipeline == 1 and job.mode != "inference")
