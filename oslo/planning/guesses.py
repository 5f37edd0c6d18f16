"""Traces by arithmetic, from others that have been run. Each keeps less than the real one, and sends about as much."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from oslo.distributed.layout import Layout
from oslo.families.block import Block
from oslo.families.feed_forward import Experts
from oslo.families.own_experts import OwnExperts
from oslo.planning.ledger import AFTER, BEFORE, PassCost, StepTrace, ring_share

_SAFETY = 0.95  # for what a block keeps that does not grow with its tokens


@dataclass(frozen=True)
class TracedCall:
    """What decides a trace."""

    cut: Layout
    rank: int  # among the tensor ranks
    rows: int
    length: int
    recomputes: bool = False
    is_hooked: bool = False  # as under ZeRO 3, whose hooks on every module keep some kernels from running
    is_packed: bool = False

    @property
    def alone(self) -> "TracedCall":
        """One such row on one rank, with nothing that saves memory."""
        return TracedCall(Layout(), 0, 1, self.length, is_packed=self.is_packed)

    @property
    def kin(self) -> "TracedCall":
        """The same for all the calls in which a token takes the same work and memory."""
        cut = replace(self.cut, expert_parallel_size=1, offload_activations=False)
        return replace(self, cut=cut, rows=1, is_hooked=False)


def expert_bodies(block: Block) -> list[Experts | OwnExperts]:
    return [branch.body for branch in block.walk() if isinstance(branch.body, Experts | OwnExperts)]


def from_one_rank(
    call: TracedCall, alone: StepTrace, blocks: Mapping[int, Block], largest: Mapping[int, int]
) -> StepTrace:
    """`alone` is the trace of `call.alone`. `blocks`, and the bytes of their `largest` gradients, are by part."""
    tensor, _, context, expert = call.cut.sizes
    hidden = call.rows * alone.hidden // context
    ends = dict.fromkeys((BEFORE, AFTER), PassCost())
    trace = StepTrace(dict(ends), dict(ends), hidden // tensor if call.cut.splits_tokens else hidden)
    for part, block in blocks.items():
        branches = len(block.branches)
        # A token goes once to each rank that has any of its experts.
        copies = sum(expert * (1 - (1 - 1 / expert / tensor) ** body.chosen) for body in expert_bodies(block))
        sent = {
            "tensor": 2 * branches * hidden * ring_share(tensor),
            "context": 3 * len(block.mixers) * hidden / tensor * ring_share(context),
            "expert": 2 * copies * hidden * ring_share(expert),
        }
        messages = 2 * sum(map(bool, sent.values()))
        # Only sequence parallelism divides the branches' inputs.
        inside = max(_SAFETY * alone.forward[part].kept * call.rows / context - branches * hidden, 0)
        whole = trace.hidden + (0 if call.cut.mlp_tile_size else int(inside / tensor))
        kept = whole
        if call.recomputes:
            kept = 0 if call.cut.offload_activations else trace.hidden
        trace.forward[part] = PassCost(kept, kept, sent, messages)
        if alone.backward:
            runs = 2 if call.recomputes else 1
            again = {axis: runs * size for axis, size in sent.items()}
            trace.backward[part] = PassCost(-kept, max(whole, largest[part]) - kept, again, runs * messages)
    return trace


def with_memory_of(
    guess: StepTrace, call: TracedCall, relative: TracedCall, known: StepTrace, gradients: Mapping[int, int]
) -> StepTrace:
    """Improves a guess by the trace of a call of the same kin, with no more rows.

    Args:
        gradients: the bytes of each part's trained weights in that call, which may be in its peaks and do not grow.
    """
    growth = 1 if call.cut.mlp_tile_size else call.rows / relative.rows
    forward, backward = dict(guess.forward), dict(guess.backward)
    for part, cost in known.forward.items():
        is_block = part not in (BEFORE, AFTER)
        factor = growth * _SAFETY if is_block else _SAFETY  # the head goes by chunks
        kept = guess.forward[part].kept if is_block and call.recomputes else int(factor * cost.kept)
        forward[part] = replace(forward[part], kept=kept, peak=max(int(factor * cost.peak), kept))
        if part in known.backward:
            peak = int(factor * (known.backward[part].peak - gradients[part]))
            backward[part] = replace(backward[part], kept=-kept, peak=max(peak, backward[part].peak))
    return replace(guess, forward=forward, backward=backward)
