"""Adds a model's parts up to a pipeline stage under DDP or ZeRO: its memory, its traffic and roughly its time."""

import functools
from collections import Counter, defaultdict
from dataclasses import dataclass, replace

from oslo.parallel.pipeline.orders import BACKWARD, FORWARD, WEIGHT_GRADIENT, Pass, chunk_owners, plan
from oslo.planning.crossing import Crossing, crossing_of
from oslo.planning.guesses import TracedCall
from oslo.planning.job import BUCKET, Choice, Workload
from oslo.planning.ledger import AFTER, BEFORE, BLOCK_AXES, CONTROL_BYTES, PassCost, StepTrace, ring_share
from oslo.planning.profile import Holding, Profiler

# Only for putting layouts in order: roughly an H100 with NVLink, and InfiniBand between machines.
_FLOPS = 5e14
_MEMORY_RATE = 2.5e12  # bytes a second
_RATE_WITHIN = 2e11  # bytes a second between the GPUs of a machine
_RATE_BETWEEN = 2.5e10  # bytes a second between machines
HOST_RATE = 2.5e10  # bytes a second between a GPU and its host
_BLOCK_SECONDS = 2e-4  # the least that a block's pass takes
_MESSAGE_SECONDS = 2e-5  # the least that a collective takes


@dataclass(frozen=True)
class Memory:
    """Bytes at the peak of a step."""

    weights: int
    gradients: int
    optimizer: int
    activations: int  # with the cache, and whatever else comes and goes

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations


@dataclass(frozen=True)
class Traffic:
    """Bytes that a rank sends in a step, if collectives go round a ring."""

    tensor: float
    pipeline: float
    data: float
    between_nodes: float  # of all that and of the rest, on average over the stage's ranks
    context: float = 0
    expert: float = 0

    @property
    def total(self) -> float:
        return self.tensor + self.pipeline + self.data + self.context + self.expert


class StageCost:
    """The fullest tensor rank of one stage. With `is_guess` it goes by other traces, and errs toward less memory."""

    def __init__(self, profiler: Profiler, job: Workload, choice: Choice, index: int, is_guess: bool = False) -> None:
        self._is_guess = is_guess
        self._own_step: StepTrace | None = None
        self._profiler = profiler
        self._job = job
        self._choice = choice
        self._index = index
        self._rank = profiler.fullest_rank(choice.tensor)
        self._chunks = _parts_by_chunk(profiler, choice, index)
        self._parts = [part for chunk in self._chunks for part in chunk]
        self._is_first = BEFORE in self._parts
        self._is_last = AFTER in self._parts
        holdings = profiler.holdings(choice.tensor, self._rank, choice.expert)
        self._holdings = {part: self._as_stored(holding) for part, holding in holdings.items()}
        self._count = choice.micro_batches(job)

        held = [self._holdings[part] for part in self._parts]
        self._embedding = self._as_stored(profiler.embedding(choice.tensor, self._rank))
        self._has_both_ends = profiler.is_tied and self._is_first and self._is_last
        self.parameter_bytes, self._trained, self._elements = (
            sum(getattr(one, name) for one in held) - self._has_both_ends * getattr(self._embedding, name)
            for name in ("weights", "trained", "trained_elements")
        )
        self._experts = [one for one in held if one.experts is not None]
        self._largest = max(one.largest for one in held)
        self._width = 2 if job.precision == "bf16" else 4
        if choice.zero is not None:  # DeepSpeed casts an adapter to the model's dtype
            self.parameter_bytes += self._width * self._elements - self._trained
            self._trained = self._width * self._elements
        self._whole_bytes = self.parameter_bytes  # as the stage computes with them
        self.bucket = bucket_for(profiler)

    def _as_stored(self, holding: Holding) -> Holding:
        """Takes a part's sizes in the dtype that it computes in."""
        return holding

    def _trace(self, rows: int, length: int) -> StepTrace:
        choice = self._choice
        call = TracedCall(
            choice.cut, self._rank, rows, length, choice.checkpointing, choice.zero == 3, self._job.packing
        )
        return self._profiler.guess(call) if self._is_guess else self._profiler.trace(call)

    def _step(self) -> StepTrace:
        if self._own_step is None and self._job.mode == "inference":
            self._own_step = self._trace(self._job.rows, 1)
        elif self._own_step is None:
            self._own_step = self._training_trace()
        return self._own_step

    def _training_trace(self) -> StepTrace:
        """A tower runs before the blocks, on all of a row's images, whichever part of the row this rank has."""
        choice = self._choice
        trace = self._trace(choice.micro_batch, self._job.seq_len)
        tokens = choice.micro_batch * self._job.image_tokens
        if not tokens or self._is_guess or not self._is_first:
            return trace
        kept, passing = (
            int(tokens * size) for size in self._profiler.tower(choice.tensor, self._rank, choice.checkpointing)
        )
        forward, backward = trace.forward[BEFORE], trace.backward.get(BEFORE, PassCost())
        forward = replace(forward, kept=forward.kept + kept, peak=forward.peak + kept + passing)
        backward = replace(backward, kept=backward.kept - kept, peak=backward.peak + passing)
        return replace(trace, forward=trace.forward | {BEFORE: forward}, backward=trace.backward | {BEFORE: backward})

    def resting(self) -> Memory:
        """What needs no trace."""
        zero = self._choice.zero or 0
        replicas = self._choice.sharers
        mode = self._job.mode
        weights = self.parameter_bytes // (replicas if zero == 3 else 1)
        if mode in ("lomo", "inference"):
            return Memory(weights, 0, 0, 0)
        optimizer = 12 * self._elements // replicas if zero else 2 * self._trained  # ZeRO has an fp32 copy too
        return Memory(weights, self._trained // (replicas if zero > 1 else 1), optimizer, 0)

    def host_bytes(self) -> int:
        """What this rank keeps in the host's memory."""
        if not self._choice.offloads_activations:
            return 0
        blocks = [sum(part >= 0 for part in chunk) for chunk in self._chunks]
        return self._step().hidden * self._fullest(blocks)

    def _fullest(self, by_chunk: list[int]) -> int:
        """The most that the stage keeps at one time, if a forward pass of each chunk keeps so much."""
        choice = self._choice
        if self._is_guess:  # no schedule keeps less than 1F1B, and the others' orders take long to work out
            return min(choice.pipeline - self._index, self._count) * sum(by_chunk)
        moments = in_flight(choice.schedule, choice.pipeline, self._index, self._count)
        return max(sum(count * size for count, size in zip(counts, by_chunk, strict=True)) for counts in moments)

    def _between_stages(self) -> int:
        """Bytes of a micro-batch's hidden states. Under sequence parallelism they are gathered first."""
        return self._step().hidden * (self._choice.tensor if self._choice.sequence else 1)

    def _kept_for_others(self) -> int:
        """By the micro-batches that wait for their backward pass, beside the one that is running."""
        forward = self._step().forward
        kept = [
            self._between_stages() * (BEFORE not in chunk) + sum(forward[part].kept for part in chunk)
            for chunk in self._chunks
        ]
        return max(self._fullest(kept) - sum(kept), 0)

    def memory(self) -> Memory:
        resting = self.resting()
        zero = self._choice.zero
        if self._job.mode == "inference":
            return Memory(resting.weights, 0, 0, self._inference_peak())
        peak = max(self._passes_peak(resting.gradients), self._update_peak(resting.gradients))
        if zero == 3:  # each replica has loaded its whole share before it is partitioned
            peak = max(peak, self.parameter_bytes - resting.weights - resting.optimizer)
        return Memory(resting.weights, resting.gradients, resting.optimizer, max(peak - resting.gradients, 0))

    def _inference_peak(self) -> int:
        """The cache of every row at its longest, while one more prompt is read."""
        return self._job.rows * self._row_cache() + self._row_peak()

    def _row_cache(self) -> int:
        cache = self._trace(1, self._job.seq_len).cache
        return sum(cache[part] for part in self._parts if 0 <= part < len(cache))

    def _row_peak(self) -> int:
        """Of a forward pass over one row, without a graph."""
        trace = self._trace(1, self._job.seq_len)
        return 2 * trace.hidden + max(trace.forward[part].peak for part in self._parts)

    def _passes_peak(self, gradients: int) -> int:
        """Follows one micro-batch, from the moment when the most others are waiting for their backward pass."""
        trace = self._step()
        zero = self._choice.zero or 0
        keeps = gradients > 0 and zero < 2
        grows = keeps and self._count == 1 and not self._lives_in_buckets()  # otherwise they are there already
        receiving_chunks = len(self._chunks) - 1 if self._is_first else len(self._chunks)
        travelling = self._between_stages() * receiving_chunks
        level = (0 if grows else gradients) + self._bucket_bytes() + travelling + self._kept_for_others()
        if zero > 1 and gradients > 0:
            level += self._width * self.bucket
        if zero == 3:
            level += self._width * self.bucket + self._largest  # gathered weights
        peak = 0
        for part in self._parts:
            peak = max(peak, level + trace.forward[part].peak)
            level = level + trace.forward[part].kept
        for part in reversed(self._parts):
            backward = trace.backward.get(part, PassCost())
            peak = max(peak, level + backward.peak)
            level = level + backward.kept
            if part == AFTER and self._profiler.is_tied and not grows:  # it waits for the embedding's
                level += self._embedding.trained
            if part == AFTER and zero == 2 and self._count > 1:  # this pass's partition, beside the sum so far
                level += gradients
            is_counted_at_head = part == BEFORE and self._has_both_ends
            if grows and not is_counted_at_head:
                level += self._holdings[part].trained
            peak = max(peak, level)
        return peak

    def _has_ddp(self) -> bool:
        choice = self._choice
        return choice.sharers > 1 and choice.zero is None and not choice.fsdp and self._job.mode != "lomo"

    def _lives_in_buckets(self) -> bool:
        """Whether the gradients are views of DDP's buckets. Those that add up over micro-batches are not."""
        return self._has_ddp() and self._count == 1 and not self._job.runs_trl

    def _bucket_bytes(self) -> int:
        """What DDP holds beside the gradients. It leaves divided experts alone."""
        if not self._has_ddp() or self._lives_in_buckets():
            return 0
        divided = [one.experts for one in self._experts if one.experts and self._choice.expert > 1]
        return self._trained - sum(one.trained for one in divided)

    def _update_peak(self, gradients: int) -> int:
        """ZeRO gives its optimizer a flat fp32 copy of this replica's part of the gradient."""
        if not (self._choice.zero and gradients):
            return gradients
        part = self._elements // self._choice.sharers
        if self._choice.zero == 3:
            return gradients + 4 * min(part, 10**9) + self._width * self.bucket
        return max(gradients + self._width * part, (self._width + 4) * part)

    def _passes(self) -> list[PassCost]:
        trace = self._step()
        return [passes[part] for passes in (trace.forward, trace.backward) for part in self._parts if part in passes]

    def _crossing(self) -> Crossing:
        job, choice = self._job, self._choice
        return crossing_of(
            job.gpus, job.gpus_per_node, choice.tensor, choice.pipeline, choice.context, choice.expert, self._index
        )

    def traffic(self) -> Traffic:
        runs = self._count * (2 if self._job.mode == "lomo" else 1)  # LOMO finds the norm in a pass of its own
        crossing = self._crossing()
        sends = self._sends(runs)
        passes = self._passes()
        tensor, context, expert = (runs * sum(one.sent.get(axis, 0) for one in passes) for axis in BLOCK_AXES)
        data = self._data_traffic(runs)
        between = (
            tensor * crossing.tensor + data * crossing.data + context * crossing.context + expert * crossing.expert
        )
        between += sum(size * crossing.to_stage[stage] for stage, size in sends.items())
        return Traffic(tensor, sum(sends.values()), data, between, context, expert)

    def _sends(self, runs: int) -> dict[int, float]:
        """Bytes to each other stage."""
        job, choice = self._job, self._choice
        sends: dict[int, float] = defaultdict(float)
        if choice.pipeline == 1:
            return sends
        owners = chunk_owners(choice.schedule, choice.pipeline)
        for chunk in own_chunks(choice.schedule, choice.pipeline, self._index):
            for neighbour in [chunk + 1] if job.mode == "inference" else [chunk + 1, chunk - 1]:
                if 0 <= neighbour < len(owners) and owners[neighbour] != self._index:
                    sends[owners[neighbour]] += self._between_stages() * runs
        if self._is_first != self._is_last:
            logits = job.rows * self._profiler.vocabulary * self._width * (self._is_last and job.mode == "inference")
            sends[choice.pipeline - 1 - self._index] += self._profiler.is_tied * self._tied_traffic() + logits
        return sends

    def _data_traffic(self, runs: int) -> float:
        replicas = self._choice.sharers
        zero = self._choice.zero or 0
        is_lomo = self._job.mode == "lomo"
        share = ring_share(replicas)
        if self._job.mode == "inference":
            return 0
        if zero == 3:
            gathered = 2 * (self.parameter_bytes + self._has_both_ends * self._embedding.weights)
            return runs * share * (gathered + self._trained * (2 if is_lomo else 1))
        if not zero:
            experts = sum(one.experts.trained for one in self._experts if one.experts)
            averaged = share * (self._trained - experts) + ring_share(replicas // self._choice.expert) * experts
            return 2 * averaged * (runs if is_lomo else 1)
        padded = self._width * (self._elements + -self._elements % (2 * replicas))
        held_back = self._tied_gradient() if self._choice.pipeline > 1 else 0
        again = (runs - 1) * (self._trained - held_back) if zero == 2 else 0
        return share * (2 * (self._trained + again) + padded)

    def _tied_traffic(self) -> float:
        """Between the first stage and the last, which add up their gradients of a tied embedding."""
        return self._embedding.trained

    def _tied_gradient(self) -> int:
        return self._embedding.trained * (self._profiler.is_tied and (self._is_first or self._is_last))

    def _messages_per_block(self) -> int:
        """Between replicas, for each micro-batch. ZeRO 3 gathers each layer by itself."""
        return 16 if self._choice.zero == 3 else 0

    def _product_seconds(self, tokens: float, are_whole_rows: bool) -> float:
        """Of one forward pass."""
        mixing = sum(self._profiler.mixing_flops(part, self._job.seq_len) for part in self._parts) * are_whole_rows
        multiplied = sum(self._holdings[part].multiplied for part in self._parts)
        flops = tokens * (mixing / self._choice.tensor + 2 * multiplied)
        blocks = sum(part >= 0 for part in self._parts)
        return flops / _FLOPS + self._whole_bytes / _MEMORY_RATE + blocks * _BLOCK_SECONDS

    def seconds(self) -> float:
        """While this stage is busy."""
        job = self._job
        choice = self._choice
        traffic = self.traffic()
        trains = job.mode != "inference"
        blocks = sum(part >= 0 for part in self._parts)
        products: float = {"full": 3, "lora": 2, "lomo": 3, "inference": 1}[job.tuning] + choice.checkpointing
        if choice.tile_size:
            products += 0.7  # MLPs, about that much of a block, run once more
        runs = self._count * (2 if job.mode == "lomo" else 1)
        tokens = choice.micro_batch * job.seq_len / choice.context if trains else job.rows
        one = self._product_seconds(tokens, trains)
        messages = sum(one.collectives for one in self._passes()) + blocks * self._messages_per_block()
        sending = (traffic.total - traffic.between_nodes) / _RATE_WITHIN + traffic.between_nodes / _RATE_BETWEEN
        offloaded = 2 * blocks * self._step().hidden * choice.offloads_activations
        return runs * (products * one + messages * _MESSAGE_SECONDS + offloaded / HOST_RATE) + sending


def _parts_by_chunk(profiler: Profiler, choice: Choice, stage: int) -> list[list[int]]:
    chunks = own_chunks(choice.schedule, choice.pipeline, stage)
    parts = profiler.split(choice.pipeline * len(chunks))
    return [parts[chunk] for chunk in chunks]


def heaviest_stage(profiler: Profiler, choice: Choice) -> int:
    holdings = profiler.holdings(1, 0, 1)

    def weights(stage: int) -> int:
        return sum(holdings[part].weights for chunk in _parts_by_chunk(profiler, choice, stage) for part in chunk)

    return max(range(choice.pipeline), key=weights)


def bucket_for(profiler: Profiler) -> int:
    """Small beside the model."""
    return min(BUCKET, max(profiler.elements // 50, CONTROL_BYTES))


@functools.cache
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


def bubble_of(schedule: str, stages: int, micro_batches: int) -> float:
    """The share of a step in which a stage has nothing to do, if a backward pass takes twice a forward pass."""
    idle: float = stages - 1  # in micro-batches of work
    if schedule != "1f1b" and micro_batches >= stages:
        # With half-size chunks the pipeline fills in half the time. Zero-bubble then waits only for the first forward.
        idle /= 2 if schedule == "interleaved" else 6
    return idle / (micro_batches + idle)
