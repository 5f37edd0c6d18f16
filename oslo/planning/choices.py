"""The layouts that oslo supports for a job, and the ways in which each can save memory."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

from oslo.distributed.layout import Layout
from oslo.families import verified
from oslo.modeling import passes
from oslo.planning.job import TILE_SIZE, Choice, Workload
from oslo.planning.profile import Profiler

MOST_RANKS_IN_A_BLOCK = 64  # along each of the tensor, context and expert axes
_FEWEST_TOKENS = 4096  # of a row, on a context rank. With fewer, replicas do the same work with less traffic
_TEACHER_FOLLOWS = (
    *("tensor_parallel_size", "pipeline_parallel_size", "context_parallel_size"),
    *("sequence_parallel", "mlp_tile_size", "fsdp"),
)


def divisors(number: int, most: int) -> list[int]:
    return [divisor for divisor in range(1, min(number, most) + 1) if not number % divisor]


class Choices:
    def __init__(self, profiler: Profiler) -> None:
        self._profiler = profiler
        self._allows = cache(self._check)
        self._of_teacher = None if profiler.teacher is None else Choices(profiler.teacher)
        self._blocks = min(len(one.parts) for one in (profiler, profiler.teacher) if one is not None)

    def _check(self, **options: Any) -> bool:
        """Whether the model takes these arguments of `Layout`, and any teacher those that it follows."""
        of_teacher = {name: value for name, value in options.items() if name in _TEACHER_FOLLOWS}
        if self._of_teacher is not None and not self._of_teacher._allows(**of_teacher):
            return False
        whole = self._profiler.whole
        try:
            layout = Layout(**options)
            passes.check_layout(whole if layout.pipeline_parallel_size > 1 else self._profiler.sample, layout)
        except ValueError:
            return False
        # A probe has judged this config for context ranks. The check of the others needs the ranks, so for switches
        # that the sweep has not seen, a plan leaves out what it would probably refuse.
        unchecked = (feature for feature in layout.features if feature != "context")
        return not any(verified.is_doubtful(whole.config, feature) for feature in unchecked)

    def layouts(self, job: Workload, tensors: range) -> Iterator[Choice]:
        """Each way to place the ranks, with one of those numbers of tensor ranks, and to shard the replicas' state."""
        for placed in self._placements(job, tensors):
            choices = [replace(placed, zero=zero) for zero in _zero_stages(job, placed)]
            if placed.sharers > 1 and job.mode != "inference" and self._allows(fsdp=True):
                choices.append(replace(placed, fsdp=True))
            yield from (choice for choice in choices if _has_no_conflict(job, choice))

    def offloading_state(self, job: Workload) -> Iterator[Choice]:
        """Those in which FSDP2 keeps the state on the host. A stage would hold its whole weights regardless."""
        if job.tuning != "full" or not self._allows(fsdp=True):
            return
        for placed in self._placements(job, range(job.gpus_per_node + 1)):
            if placed.pipeline == 1:
                yield replace(placed, fsdp=True, offloads_state=True)

    def _placements(self, job: Workload, tensors: range) -> Iterator[Choice]:
        takes_stages = self._allows(pipeline_parallel_size=2)
        node = job.gpus_per_node
        for tensor in divisors(job.gpus, MOST_RANKS_IN_A_BLOCK):
            is_aligned = job.gpus <= node or node % tensor == 0 or tensor % node == 0
            if tensor not in tensors or not is_aligned or not self._allows(tensor_parallel_size=tensor):
                continue
            for context in self._context_sizes(job, tensor):
                rest = job.gpus // tensor // context
                for pipeline in divisors(rest, self._blocks if takes_stages else 1):
                    data = rest // pipeline
                    if job.mode == "inference" or job.records % data == 0:
                        for expert in self._expert_sizes(job, tensor, data):
                            yield Choice(tensor, pipeline, data, context=context, expert=expert)

    def _context_sizes(self, job: Workload, tensor: int) -> list[int]:
        """Beyond one rank for each head, more would stand idle during attention."""
        most = min(job.seq_len // _FEWEST_TOKENS, self._profiler.heads // tensor, MOST_RANKS_IN_A_BLOCK)
        if job.mode == "inference" or most < 2 or not self._allows(context_parallel_size=2):
            return [1]
        return divisors(job.gpus // tensor, most)

    def _expert_sizes(self, job: Workload, tensor: int, data: int) -> list[int]:
        sizes = [1] if job.mode == "inference" else divisors(data, MOST_RANKS_IN_A_BLOCK)
        has_experts = len(sizes) > 1 and self._allows(expert_parallel_size=2)
        return [size for size in sizes if size == 1 or (has_experts and size * tensor <= self._profiler.experts)]

    def savings(self, job: Workload, choice: Choice) -> Iterator[Choice]:
        """The layout with more and more of the options that save activations, each of which costs time."""
        yield choice
        if job.mode == "inference":
            return
        if choice.tensor > 1 and self._allows(tensor_parallel_size=2, sequence_parallel=True):
            choice = replace(choice, sequence=True)
            yield choice
        if not self._profiler.whole.supports_gradient_checkpointing:
            return
        choice = replace(choice, checkpointing=True)
        yield choice
        if self._allows(offload_activations=True):
            is_worth_tiling = job.seq_len / choice.context > TILE_SIZE and self._allows(mlp_tile_size=TILE_SIZE)
            yield replace(choice, offloads_activations=True, tile_size=TILE_SIZE if is_worth_tiling else None)

    def schedules(self, job: Workload, choice: Choice) -> Iterator[Choice]:
        """The two-chunk schedules keep whole gradients, as ZeRO 2 would not. Zero-bubble undoes checkpointing."""
        yield choice
        if job.runs_trl:  # whose losses need the whole batch, and so run under GPipe whatever the schedule
            return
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
    if job.runs_trl:  # which by itself keeps fp32 weights, and runs ZeRO 3 in FSDP2
        return [None, 1, 2] if choice.sharers > 1 and job.tuning == "full" else [None]
    stages: list[int | None] = [1] if job.tuning == "full" and job.precision == "bf16" else [None]
    if choice.sharers > 1 and job.tuning == "full":
        stages = list(dict.fromkeys([*stages, 1, 2]))
    takes_zero_3 = choice.sharers > 1 and job.mode != "inference" and not job.image_tokens
    return [*stages, 3] if takes_zero_3 else stages
