"""A pipeline stage's memory and traffic under FSDP2."""

import math
from collections.abc import Callable

from oslo.planning.job import Choice, Workload
from oslo.planning.ledger import AFTER, BEFORE, PassCost, ring_share
from oslo.planning.profile import Holding, Profiler
from oslo.planning.stage import HOST_RATE, Memory, StageCost


class FsdpStageCost(StageCost):
    """Trained weights are stored and reduced in fp32, and gathered in the job's precision."""

    def __init__(self, profiler: Profiler, job: Workload, choice: Choice, index: int, is_guess: bool = False) -> None:
        super().__init__(profiler, job, choice, index, is_guess)
        self._blocks = [self._holdings[part] for part in self._parts if part >= 0]
        self._reduced = 4 * self._elements
        self._own_gradients = self._own_share(lambda one: 4 * one.trained_elements, self._reduced)
        frozen = self._own_share(lambda one: one.weights - one.trained, self._whole_bytes - self._trained)
        self.parameter_bytes = frozen + self._own_gradients

    def _own_share(self, size_of: Callable[[Holding], int], total: int) -> int:
        """The first sharer's part of `total` bytes. A stack is cut by whole experts, over the ranks that have those."""
        sharers = self._choice.sharers
        own = 0
        for block in self._experts:
            size = size_of(block.experts or block)
            total -= size
            own += size // block.expert_count * math.ceil(block.expert_count / (sharers // self._choice.expert))
        return own + total // sharers

    def resting(self) -> Memory:
        if self._choice.offloads_state:
            return Memory(0, 0, 0, 0)
        return Memory(self.parameter_bytes, self._own_gradients, 2 * self._own_gradients, 0)

    def host_bytes(self) -> int:
        state = self.parameter_bytes + 3 * self._own_gradients
        return super().host_bytes() + (state if self._choice.offloads_state else 0)

    def seconds(self) -> float:
        """Offloaded weights go to the device for each pass, their gradients come back, and the host updates them."""
        moved = self._count * (2 * self.parameter_bytes + self._own_gradients) + 4 * self._own_gradients
        return super().seconds() + (moved / HOST_RATE if self._choice.offloads_state else 0)

    def _passes_peak(self, gradients: int) -> int:
        """Follows one micro-batch. The unit of the embedding and the head stays gathered throughout."""
        trace = self._step()
        replicas = self._choice.sharers
        outer_weights = self._whole_bytes - sum(block.weights for block in self._blocks)
        outer_gradients = self._trained - sum(block.trained for block in self._blocks)
        outer_reduced = self._reduced - sum(4 * block.trained_elements for block in self._blocks)
        has_stages = self._choice.pipeline > 1
        accumulates = self._count > 1 and not has_stages  # in the sharded gradients

        level = self._held_by_stage() if has_stages else outer_weights + (gradients if accumulates else 0)
        peak = level + outer_weights  # the all-gather's buffer, from which the weights are copied out
        for part in self._parts:
            # The block, its all-gather's buffer, and that of the block before.
            gathered = 3 * self._holdings[part].weights if part >= 0 and not has_stages else 0
            peak = max(peak, level + gathered + trace.forward[part].peak)
            level += trace.forward[part].kept

        for part in reversed(self._parts):
            backward = trace.backward.get(part, PassCost())
            holding = self._holdings[part]
            if part in (BEFORE, AFTER) or has_stages:
                peak = max(peak, level + backward.peak)
                level += backward.kept + (0 if has_stages else holding.trained)
                continue
            # The block, the next one, its gradients, and the input of the last block's reduce-scatter.
            in_transit = 2 * holding.weights + holding.trained + 4 * holding.trained_elements
            peak = max(peak, level + in_transit + backward.peak)
            level += backward.kept + (0 if accumulates else gradients * 4 * holding.trained_elements // self._reduced)

        # The outer unit's gradients are copied into one buffer, and that is reduced.
        return max(peak, gradients + outer_gradients + outer_reduced + outer_reduced // replicas)

    def _held_by_stage(self) -> int:
        """With stages, whole weights and gradients stay until the last micro-batch, beside those that are waiting."""
        return self._whole_bytes + self._reduced + self._kept_for_others()

    def _data_traffic(self, runs: int) -> float:
        choice = self._choice
        gathers = 1 if choice.pipeline > 1 else 2  # of a block: without stages, again for its backward pass
        stacks = [block.experts for block in self._experts if block.experts]
        experts = sum(gathers * stack.weights + 4 * stack.trained_elements for stack in stacks)
        everything = self._whole_bytes + (gathers - 1) * sum(block.weights for block in self._blocks) + self._reduced
        sent = ring_share(choice.sharers) * (everything - experts)
        sent += ring_share(choice.sharers // choice.expert) * experts
        return sent if choice.pipeline > 1 else runs * sent

    def _tied_traffic(self) -> float:
        """Each replica exchanges its own rows of the gradient."""
        return 4 * self._embedding.trained_elements / self._choice.sharers

    def _messages_per_block(self) -> int:
        return 0 if self._choice.pipeline > 1 else 3
