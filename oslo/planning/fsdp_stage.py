"""A pipeline stage's memory and traffic under FSDP2."""

from oslo.planning.job import Choice, Workload
from oslo.planning.ledger import ring_share
from oslo.planning.profile import Profiler
from oslo.planning.stage import Memory, Stage
from oslo.planning.trace import AFTER, BEFORE, Pass


class FsdpStage(Stage):
    """Trained weights are stored and reduced in fp32, and gathered in the job's precision."""

    def __init__(self, profiler: Profiler, job: Workload, choice: Choice, index: int) -> None:
        super().__init__(profiler, job, choice, index)
        self._blocks = [self._holdings[part] for part in self._parts if part >= 0]
        self._reduced = 4 * self._elements
        self.parameter_bytes = (self._whole_bytes - self._trained + self._reduced) // choice.data

    def resting(self) -> Memory:
        gradients = self._reduced // self._choice.data
        return Memory(self.parameter_bytes, gradients, 2 * gradients, 0)

    def _passes_peak(self, gradients: int) -> int:
        """Follows one micro-batch. The unit of the embedding and the head stays gathered throughout."""
        trace, replicas = self._step(), self._choice.data
        outer_weights = self._whole_bytes - sum(block.weights for block in self._blocks)
        outer_gradients = self._trained - sum(block.trained for block in self._blocks)
        outer_reduced = self._reduced - sum(4 * block.trained_elements for block in self._blocks)
        has_stages = self._choice.pipeline > 1
        accumulates = self._count > 1 and not has_stages  # in the sharded gradients

        level = self._held_by_stage() if has_stages else outer_weights + gradients * accumulates
        peak = level + outer_weights  # the all-gather's buffer, from which the weights are copied out
        for part in self._parts:
            # The block, its all-gather's buffer, and that of the block before.
            gathered = 3 * self._holdings[part].weights if part >= 0 and not has_stages else 0
            peak = max(peak, level + gathered + trace.forward[part].peak)
            level += trace.forward[part].kept

        for part in reversed(self._parts):
            backward, holding = trace.backward.get(part, Pass()), self._holdings[part]
            if part in (BEFORE, AFTER) or has_stages:
                peak = max(peak, level + backward.peak)
                level += backward.kept + (0 if has_stages else holding.trained)
                continue
            # The block, the next one, its gradients, and the input of the last block's reduce-scatter.
            in_transit = 2 * holding.weights + holding.trained + 4 * holding.trained_elements
            peak = max(peak, level + in_transit + backward.peak)
            level += backward.kept + (0 if accumulates else 4 * holding.trained_elements // replicas)

        # The outer unit's gradients are copied into one buffer, and that is reduced.
        return max(peak, gradients + outer_gradients + outer_reduced + outer_reduced // replicas)

    def _held_by_stage(self) -> int:
        """With stages, whole weights and gradients stay until the last micro-batch, beside those that are waiting."""
        trace = self._step()
        waiting = min(self._choice.pipeline - self._index, self._count) - 1
        one_micro_batch = sum(trace.forward[part].kept for part in self._parts)
        return self._whole_bytes + self._reduced + waiting * one_micro_batch

    def _data_traffic(self, runs: int) -> float:
        share = ring_share(self._choice.data)
        if self._choice.pipeline > 1:
            return share * (self._whole_bytes + self._reduced)
        gathered_again = sum(block.weights for block in self._blocks)  # for the backward pass
        return runs * share * (self._whole_bytes + gathered_again + self._reduced)

    def _tied_traffic(self) -> float:
        """Each replica exchanges its own rows of the gradient."""
        return 4 * self._embedding.trained_elements / self._choice.data

    def _messages_per_block(self) -> int:
        return 0 if self._choice.pipeline > 1 else 3
