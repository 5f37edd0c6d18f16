"""Goes through the layouts that oslo supports for a job, adds each one's stages up, and keeps those that fit."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch

import oslo
from oslo.distributed.layout import Layout
from oslo.families import verified
from oslo.modeling import build, passes
from oslo.modeling.mixin import ParallelMixin
from oslo.planning.fsdp_stage import FsdpStageCost
from oslo.planning.job import TILE_SIZE, Choice, Workload
from oslo.planning.profile import Profiler
from oslo.planning.simulation import as_rank
from oslo.planning.stage import Memory, StageCost, Traffic, bubble_of
from oslo.quantization.config import foreign_method, with_quantization
from oslo.runtime.losses.tasks import CausalLm, task_of
from oslo.training.building import length_limit
from oslo.training.config import TrainConfig

_MOST_RANKS_IN_A_BLOCK = 64  # along each of the tensor, context and expert axes
_FEWEST_TOKENS = 4096  # of a row, on a context rank. With fewer, replicas do the same work with less traffic
_KEPT_WITHOUT_CHECKPOINTING = 8  # hidden states that any block keeps for each token, at the least
MOST_GPUS = 4096
_MOST_TOKENS = 16384  # in a micro-batch; more make it no faster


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
    bubble = bubble_of(choice.schedule, choice.pipeline, choice.micro_batches(job))
    seconds = max(stage.seconds() for stage in stages) / (1 - bubble) / (choice.data if job.mode == "inference" else 1)
    traffic = max((stage.traffic() for stage in stages), key=lambda traffic: traffic.total)
    return Estimate(choice, memory, traffic, bubble, seconds, max(stage.host_bytes() for stage in stages))


def _divisors(number: int, most: int) -> list[int]:
    return [divisor for divisor in range(1, min(number, most) + 1) if not number % divisor]


class _Choices:
    """The layouts that oslo supports for a job, and the ways in which each can save memory."""

    def __init__(self, profiler: Profiler) -> None:
        self._profiler = profiler
        self._allows = cache(self._check)

    def _check(self, **options: Any) -> bool:
        """Whether the model takes these arguments of `Layout`."""
        whole = self._profiler.whole
        try:
            layout = Layout(**options)
            passes.check_layout(whole if layout.pipeline_parallel_size > 1 else self._profiler.sample, layout)
        except ValueError:
            return False
        # The check at loading needs the ranks, so a plan leaves out what it would probably refuse.
        return not any(verified.is_doubtful(whole.config, feature) for feature in layout.features)

    def layouts(self, job: Workload) -> Iterator[Choice]:
        """Each way to place the ranks and to shard the replicas' state."""
        for placed in self._placements(job):
            choices = [replace(placed, zero=zero) for zero in _zero_stages(job, placed)]
            if placed.sharers > 1 and job.mode != "inference" and self._allows(fsdp=True):
                choices.append(replace(placed, fsdp=True))
            yield from (choice for choice in choices if _has_no_conflict(job, choice))

    def offloading_state(self, job: Workload) -> Iterator[Choice]:
        """Those in which FSDP2 keeps the state on the host. A stage would hold its whole weights regardless."""
        if job.mode != "full" or not self._allows(fsdp=True):
            return
        for placed in self._placements(job):
            if placed.pipeline == 1:
                yield replace(placed, fsdp=True, offloads_state=True)

    def _placements(self, job: Workload) -> Iterator[Choice]:
        takes_stages = self._allows(pipeline_parallel_size=2)
        node = job.gpus_per_node
        for tensor in _divisors(job.gpus, _MOST_RANKS_IN_A_BLOCK):
            is_aligned = job.gpus <= node or node % tensor == 0 or tensor % node == 0
            if not is_aligned or not self._allows(tensor_parallel_size=tensor):
                continue
            for context in self._context_sizes(job, tensor):
                rest = job.gpus // tensor // context
                for pipeline in _divisors(rest, len(self._profiler.parts) if takes_stages else 1):
                    data = rest // pipeline
                    if job.mode == "inference" or job.rows % data == 0:
                        for expert in self._expert_sizes(job, tensor, data):
                            yield Choice(tensor, pipeline, data, context=context, expert=expert)

    def _context_sizes(self, job: Workload, tensor: int) -> list[int]:
        """Beyond one rank for each head, more would stand idle during attention."""
        most = min(job.seq_len // _FEWEST_TOKENS, self._profiler.heads // tensor, _MOST_RANKS_IN_A_BLOCK)
        if job.mode == "inference" or most < 2 or not self._allows(context_parallel_size=2):
            return [1]
        return _divisors(job.gpus // tensor, most)

    def _expert_sizes(self, job: Workload, tensor: int, data: int) -> list[int]:
        sizes = [1] if job.mode == "inference" else _divisors(data, _MOST_RANKS_IN_A_BLOCK)
        return [
            size for size in sizes if size == 1 or self._allows(tensor_parallel_size=tensor, expert_parallel_size=size)
        ]

    def savings(self, job: Workload, choice: Choice) -> Iterator[Choice]:
        """The layout with more and more of the options that save activations, each of which costs time."""
        if job.mode == "inference":
            yield choice
            return
        # A trace takes a second, so those that cannot fit are left out.
        tokens = job.seq_len / choice.context
        width = 2 if job.precision == "bf16" else 4
        hidden = tokens * self._profiler.hidden_size * width
        if hidden * (2 + 6 / choice.tensor) > job.room:  # the least that one block's backward pass needs
            return
        inputs = hidden * len(self._profiler.parts) / (choice.tensor * choice.pipeline)
        may_keep_all = _KEPT_WITHOUT_CHECKPOINTING * inputs < job.room

        if may_keep_all:
            yield choice
        if choice.tensor > 1 and self._allows(tensor_parallel_size=choice.tensor, sequence_parallel=True):
            choice = replace(choice, sequence=True)
            if may_keep_all:
                yield choice
        if not self._profiler.whole.supports_gradient_checkpointing:
            return
        choice = replace(choice, checkpointing=True)
        if inputs < job.room:
            yield choice
        if self._allows(offload_activations=True):
            is_worth_tiling = tokens > TILE_SIZE and self._allows(mlp_tile_size=TILE_SIZE)
            yield replace(choice, offloads_activations=True, tile_size=TILE_SIZE if is_worth_tiling else None)

    def schedules(self, job: Workload, choice: Choice) -> Iterator[Choice]:
        """The two-chunk schedules keep whole gradients, as ZeRO 2 would not. Zero-bubble undoes checkpointing."""
        yield choice
        has_blocks_for_chunks = 1 < choice.pipeline <= len(self._profiler.parts) // 2
        if has_blocks_for_chunks and choice.zero != 2 and job.rows // choice.data >= choice.pipeline:
            yield replace(choice, schedule="interleaved")
            if not choice.checkpointing:
                yield replace(choice, schedule="zero_bubble")


def _has_no_conflict(job: Workload, choice: Choice) -> bool:
    try:
        choice.layout.check(choice.data, choice.zero, has_lomo=job.mode == "lomo")
    except ValueError:
        return False
    return True


def _zero_stages(job: Workload, choice: Choice) -> list[int | None]:
    """Where the weights are trained in bf16, it is DeepSpeed that keeps their fp32 copy."""
    stages: list[int | None] = [1] if job.mode == "full" and job.precision == "bf16" else [None]
    if choice.sharers > 1 and job.mode == "full":
        stages = list(dict.fromkeys([*stages, 1, 2]))
    takes_zero_3 = choice.sharers > 1 and job.mode != "inference"
    return [*stages, 3] if takes_zero_3 else stages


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
        self._choices = _Choices(self.profiler)

    @classmethod
    @contextmanager
    def of(cls, whole: ParallelMixin, mode: str) -> Iterator["Planner"]:
        with as_rank(0, _MOST_RANKS_IN_A_BLOCK), warnings.catch_warnings(action="ignore"):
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
        sizes = [rows] if job.mode == "lomo" else [size for size in _divisors(rows, most) if size.bit_count() == 1]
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
