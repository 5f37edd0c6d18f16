"""What TRL's trainers add to a stage: a reference model or a teacher, rollouts, and fp32 weights under autocast."""

from dataclasses import replace

from oslo.inference.local import MOST_ROWS
from oslo.planning.fsdp_stage import FsdpStageCost
from oslo.planning.job import Choice, Workload
from oslo.planning.ledger import AFTER, StepTrace, ring_share
from oslo.planning.profile import Holding, Profiler
from oslo.planning.stage import Memory, StageCost, Traffic

_MOST_CHUNKS = 8  # in which a head builds the logits of a micro-batch
_GATHERED_SHARE = 0.6  # of the free memory, which FSDP2's weights may take through a rollout
_BRANCHES = 2  # of a usual block, each of which keeps its input


class _Inference(StageCost):
    """A model without gradients on the policy's ranks: the reference model, the teacher, or the policy as it samples.

    Its `seconds` and `traffic` are those of one token for each row.
    """

    def __init__(self, profiler: Profiler, job: Workload, choice: Choice, index: int, is_guess: bool) -> None:
        job = replace(job, mode="inference", batch_size=job.rows // choice.data, image_tokens=0)
        expert = choice.expert if profiler.experts else 1
        placed = Choice(choice.tensor, choice.pipeline, choice.data, expert=expert)
        super().__init__(profiler, job, placed, index, is_guess)
        self._training = choice

    def gathered_bytes(self) -> int:
        """Under FSDP2, at one time in a pass. Stages keep all their weights while the micro-batches run."""
        if not self._training.fsdp:
            return 0
        blocks = [self._holdings[part].weights for part in self._parts if part >= 0]
        if self._training.pipeline > 1:
            return self.parameter_bytes
        return self.parameter_bytes - sum(blocks) + 3 * max(blocks)

    def stored_bytes(self, widening: int = 1) -> int:
        if self._training.offloads_state:
            return 0
        return widening * self.parameter_bytes // (self._training.sharers if self._training.fsdp else 1)

    def head_bytes(self) -> int:
        return self._holdings[AFTER].weights if self._is_last else 0

    def states_bytes(self) -> int:
        """Of the hidden states of one row."""
        return self._trace(1, self._job.seq_len).hidden

    def pass_bytes(self) -> int:
        """The peak of one micro-batch's forward pass, taken to grow with the rows."""
        return self._training.micro_batch * self._row_peak() // self._training.context + self.gathered_bytes()

    def rollout_bytes(self) -> int:
        """The cache of the rows under way at their longest, the reading of a prompt, and a step's logits in fp32."""
        logits = 4 * self._profiler.vocabulary // self._choice.tensor * self._is_last
        return min(self._job.rows, MOST_ROWS) * (self._row_cache() + logits) + self._row_peak()

    def pass_seconds(self) -> float:
        """Of all the replica's rows."""
        rows = self._training.micro_batch
        return self._job.rows // rows * self._product_seconds(rows * self._job.seq_len / self._training.context, True)

    def pass_traffic(self) -> tuple[float, float]:
        """Over all the replica's rows: between tensor ranks, and FSDP2's gathers."""
        trace = self._trace(1, self._job.seq_len)
        tensor = (
            self._job.rows
            / self._training.context
            * sum(trace.forward[part].sent.get("tensor", 0) for part in self._parts)
        )
        calls = 1 if self._training.pipeline > 1 else self._job.rows // self._training.micro_batch
        return tensor, calls * self.gathering_traffic()

    def gathering_traffic(self) -> float:
        return self._training.fsdp * ring_share(self._training.sharers) * self.parameter_bytes


class TrlStageCost(StageCost):
    """A rollout, the teacher's pass and the policy's passes follow each other, so the largest of them is the peak."""

    def __init__(self, profiler: Profiler, job: Workload, choice: Choice, index: int, is_guess: bool = False) -> None:
        # Without FSDP2 or DeepSpeed the weights stay in fp32, and each product takes a 16-bit copy.
        self._has_copies = job.precision == "bf16" and job.tuning == "full" and not choice.fsdp and choice.zero is None
        super().__init__(profiler, job, choice, index, is_guess)
        self._sampler = _Inference(profiler.frozen, job, choice, index, is_guess)
        self._other: _Inference | None = None  # the model that scores beside the policy
        if profiler.teacher is not None:
            self._other = _Inference(profiler.teacher, job, choice, index, is_guess)
        elif job.has_reference:
            self._other = self._sampler

    def _as_stored(self, holding: Holding) -> Holding:
        if not self._has_copies:
            return holding
        experts = holding.experts and self._as_stored(holding.experts)
        sizes = {name: 2 * getattr(holding, name) for name in ("weights", "trained", "largest")}
        return replace(holding, **sizes, experts=experts)

    def _fullest(self, by_chunk: list[int]) -> int:
        """With stages, TRL's loss needs all the forward passes before the first backward one."""
        return (self._count if self._choice.pipeline > 1 else 1) * sum(by_chunk)

    def _training_trace(self) -> StepTrace:
        """Corrects the trace of a plain loss in 16 bits."""
        trace = super()._training_trace()
        forward, backward = dict(trace.forward), dict(trace.backward)

        def keep(part: int, size: int) -> None:
            forward[part] = replace(forward[part], kept=forward[part].kept + size)
            if part in backward:
                backward[part] = replace(backward[part], kept=backward[part].kept - size)

        if self._choice.pipeline > 1 and self._is_last:  # the head leaves its weight's gradient to the backward pass
            early = min(forward[AFTER].kept, self._width * self._holdings[AFTER].trained_elements)
            keep(AFTER, -early)
            backward[AFTER] = replace(backward[AFTER], peak=max(backward[AFTER].peak + early, forward[AFTER].peak))
        if self._has_copies and not self._choice.offloads_activations:  # the residual stream is in fp32
            for part in {part for part in self._parts if part >= 0}:
                keep(part, trace.hidden * (1 if self._choice.checkpointing else _BRANCHES))
        return replace(trace, forward=forward, backward=backward)

    def _other_bytes(self) -> int:
        """With an adapter, the reference is the policy without it. Otherwise it is stored as the policy is."""
        if self._other is None or (self._other is self._sampler and self._job.tuning == "lora"):
            return 0
        is_widened = self._other is self._sampler and (self._has_copies or self._choice.fsdp)
        return self._other.stored_bytes(4 // self._width if is_widened else 1)

    def resting(self) -> Memory:
        resting = super().resting()
        return replace(resting, weights=resting.weights + self._other_bytes())

    def host_bytes(self) -> int:
        if self._other is None or not self._choice.offloads_state:
            return super().host_bytes()
        widening = 4 // self._width if self._other is self._sampler else 1
        return super().host_bytes() + widening * self._other.parameter_bytes // self._choice.sharers

    def _passes_peak(self, gradients: int) -> int:
        peaks = [super()._passes_peak(gradients) + self._copies_in_passes() + self._beside_policy()]
        if self._other is not None:
            peaks.append(gradients + self._bucket_bytes() + self._other.pass_bytes())
        if self._job.completion_len:
            peaks.append(self._rollout_peak(gradients))
        return max(peaks)

    def _copies_in_passes(self) -> int:
        """The 16-bit copies that wait for the backward pass, and a gradient on its way to fp32."""
        if not self._has_copies:
            return 0
        blocks = [self._holdings[part].weights // 2 for part in self._parts if part >= 0]
        keeps_all = not self._choice.checkpointing or self._choice.pipeline > 1
        return (sum(blocks) if keeps_all else max(blocks)) + self._sampler.head_bytes() + self._largest // 2

    def _beside_policy(self) -> int:
        """What the other model has while the policy's activations are kept."""
        choice, other = self._choice, self._other
        if other is None or self._job.mode == "grpo":  # whose reference scores the rollouts beforehand
            return 0
        if self._job.mode == "dpo":
            return other.gathered_bytes()
        rows = choice.micro_batch * (self._count if choice.pipeline > 1 else 1)
        tokens = choice.micro_batch * self._job.completion_len // choice.context
        logits = self._width * tokens // _MOST_CHUNKS * self._profiler.vocabulary // choice.tensor
        return rows * other.states_bytes() + logits * self._is_last + other.head_bytes() * choice.fsdp

    def _rollout_peak(self, gradients: int) -> int:
        """The gradients are freed by then, but for DDP's buckets and ZeRO's partitions."""
        choice, sampler = self._choice, self._sampler
        keeps_gradients = not choice.fsdp and (choice.sharers > 1 or choice.zero is not None)
        copies = sampler.parameter_bytes if self._has_copies or self._gathers_once() else sampler.gathered_bytes()
        return gradients * keeps_gradients + copies + sampler.rollout_bytes()

    def _gathers_once(self) -> bool:
        """FSDP2's weights stay gathered through a rollout if they fit."""
        resting = self.resting()
        free = self._job.gpu_memory - resting.weights - resting.optimizer
        with_copy = (4 + 2) * self._sampler.parameter_bytes // self._width  # as the trainer reckons them
        return self._choice.fsdp and with_copy <= _GATHERED_SHARE * free

    def traffic(self) -> Traffic:
        own = super().traffic()
        tensor, data = (0.0, 0.0) if self._other is None else self._other.pass_traffic()
        if tokens := self._job.completion_len:
            tensor += tokens * self._sampler.traffic().tensor
            data += (1 if self._gathers_once() else tokens) * self._sampler.gathering_traffic()
        crossing = self._crossing()
        between = own.between_nodes + tensor * crossing.tensor + data * crossing.data
        return replace(own, tensor=own.tensor + tensor, data=own.data + data, between_nodes=between)

    def seconds(self) -> float:
        """A token of a rollout goes through one stage after another."""
        scoring = 0 if self._other is None else self._other.pass_seconds()
        tokens = self._job.completion_len
        return super().seconds() + scoring + (tokens and tokens * self._choice.pipeline * self._sampler.seconds())


class TrlFsdpStageCost(TrlStageCost, FsdpStageCost):
    pass
