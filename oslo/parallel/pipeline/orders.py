"""The schedules. Each is an order of passes for one rank, which `runner.py` follows.

    schedule                      order                       who starts the backward passes
    "1f1b"                        one_forward_one_backward    the caller, one by one: one_f_one_b.py
    "interleaved", "zero_bubble"  plan                        the loss's `backward`: two_chunks.py
    GPipe                         wave                        the output's `backward`: gpipe.py

GPipe cannot be selected. `runtime/call.py` uses it for a call that needs the whole batch's output.
"""

import functools
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from oslo.compat.torch_private import pipeline_order

# The kinds of pass, by torch's letters. Zero-bubble runs a backward pass as two halves, which are the last two.
FORWARD = "F"
BACKWARD = "B"
INPUT_GRADIENT = "I"
WEIGHT_GRADIENT = "W"
_COSTS = {FORWARD: 1, BACKWARD: 2, INPUT_GRADIENT: 1, WEIGHT_GRADIENT: 1}


def chunk_owners(schedule: str, ranks: int) -> list[int]:
    """The pipeline rank of each chunk of blocks, from the first to the last."""
    once = list(range(ranks))
    return {"1f1b": once, "interleaved": once + once, "zero_bubble": once + once[::-1]}[schedule]


class StageMessage(NamedTuple):
    """The hidden states that a chunk takes forward, or their gradient backward."""

    is_forward: bool
    chunk: int
    micro_batch: int


class Transfer(NamedTuple):
    """A send of a message to the pipeline rank `peer`, or a receive from it."""

    is_send: bool
    peer: int
    message: StageMessage


class Pass(NamedTuple):
    """One chunk's work on one micro-batch. It `needs` a message to start, and `gives` one to a neighbouring chunk."""

    kind: str
    chunk: int
    micro_batch: int
    # Its send goes out together with the next pass's receive, which is from the same neighbour. Sent alone, it could
    # wait for a neighbour that is itself waiting to send.
    holds_send: bool = False

    @property
    def needs(self) -> StageMessage:
        return StageMessage(self.kind == FORWARD, self.chunk, self.micro_batch)

    @property
    def gives(self) -> StageMessage:
        return StageMessage(self.kind == FORWARD, self.chunk + (1 if self.kind == FORWARD else -1), self.micro_batch)

    def transfers(self, owners: Sequence[int]) -> list[Transfer]:
        """Its receive and its send, but for one beyond the model's ends. `owners` has the rank of each chunk."""
        if self.kind == WEIGHT_GRADIENT:
            return []
        ahead = 1 if self.kind == FORWARD else -1
        ends = ((False, self.chunk - ahead, self.needs), (True, self.chunk + ahead, self.gives))
        return [Transfer(sends, owners[chunk], message) for sends, chunk, message in ends if 0 <= chunk < len(owners)]


Order = Sequence[Pass | Transfer]


def _crossing(step: Pass, owners: Sequence[int]) -> dict[int, Transfer]:
    """By rank, the send and the receive with which what a pass gives reaches another rank, if it must."""
    sender = owners[step.chunk]
    for transfer in step.transfers(owners):
        if transfer.is_send and transfer.peer != sender:
            return {sender: transfer, transfer.peer: Transfer(False, sender, transfer.message)}
    return {}


@functools.lru_cache(maxsize=32)
def one_forward_one_backward(stage: int, stages: int, micro_batches: int) -> Sequence[Pass]:
    """1F1B: after filling the pipeline a stage alternates, so it holds at most `stages - stage` micro-batches."""
    ahead = min(stages - stage - 1, micro_batches)
    # `ahead` forward passes to warm up, then one of each, then the last backward passes.
    order = [(FORWARD, index) for index in range(ahead)]
    for index in range(micro_batches):
        if index + ahead < micro_batches:
            order.append((FORWARD, index + ahead))
        order.append((BACKWARD, index))
    following = [kind for kind, _ in order[1:]] + [BACKWARD]
    return [
        Pass(kind, stage, index, holds_send=kind != next_kind)
        for (kind, index), next_kind in zip(order, following, strict=True)
    ]


@functools.lru_cache(maxsize=32)
def wave(kind: str, owners: tuple[int, ...], rank: int, micro_batches: int) -> Order:
    """One rank's steps in the forward or the backward half of GPipe. `owners` has the rank of each chunk.

    Micro-batches move through the chunks as a wave. Every rank lists its steps in the order of that one wave, so no
    two can wait for each other, even if every send and receive blocks.
    """
    chunks = range(len(owners)) if kind == FORWARD else range(len(owners))[::-1]
    steps: list[Pass | Transfer] = []
    for tick in range(len(chunks) + micro_batches - 1):
        front = [
            Pass(kind, chunk, tick - depth) for depth, chunk in enumerate(chunks) if 0 <= tick - depth < micro_batches
        ]
        steps += [step for step in front if owners[step.chunk] == rank]
        steps += [transfer for step in front if (transfer := _crossing(step, owners).get(rank))]
    return steps


def _passes(schedule: str, ranks: int, micro_batches: int) -> list[list[Pass]]:
    count = micro_batches
    while schedule == "interleaved" and count % max(1, count // ranks):
        count += 1  # torch wants equal rounds. An order stays valid when whole micro-batches are left out of it.
    order = pipeline_order(schedule == "zero_bubble", ranks, count)
    return [[Pass(*action) for action in actions if action[2] < micro_batches] for actions in order]


@functools.lru_cache(maxsize=32)
def plan(schedule: str, ranks: int, micro_batches: int) -> list[Order]:
    """Each rank's steps where it holds two chunks. The order of the passes is `torch.distributed.pipelining`'s.

    The passes are played on a clock. A transfer happens when its pass ends, and every rank lists its steps in the
    order of that one clock. So no two ranks can wait for each other, even if every send and receive blocks. A receive
    lands before the pass during which its message is due, so that the two overlap.
    """
    owners = chunk_owners(schedule, ranks)
    waiting = [deque(passes) for passes in _passes(schedule, ranks, micro_batches)]
    ready: dict[StageMessage, int] = {}  # when each message exists. The pipeline's two ends wait for no other chunk.
    for micro_batch in range(micro_batches):
        ready[StageMessage(is_forward=True, chunk=0, micro_batch=micro_batch)] = 0
        ready[StageMessage(is_forward=False, chunk=len(owners) - 1, micro_batch=micro_batch)] = 0
    clocks = [0] * ranks
    # Each rank's steps, under (time, sender). A pass has the sender -1, so it precedes the transfers of its time.
    timed: list[list[tuple[tuple[int, int], Pass | Transfer]]] = [[] for _ in range(ranks)]
    while any(waiting):
        movable = [rank for rank, passes in enumerate(waiting) if passes and passes[0].needs in ready]
        if not movable:
            raise RuntimeError(f"torch's {schedule} order cannot run {micro_batches} micro-batches on {ranks} ranks.")
        for rank in movable:
            step = waiting[rank].popleft()
            end = max(clocks[rank], ready[step.needs]) + _COSTS[step.kind]
            clocks[rank] = end
            timed[rank].append(((end, -1), step))
            if step.kind != WEIGHT_GRADIENT and 0 <= step.gives.chunk < len(owners):
                ready[step.gives] = end
            for party, transfer in _crossing(step, owners).items():
                timed[party].append(((end, rank), transfer))
    return [[step for _, step in sorted(steps, key=lambda pair: pair[0])] for steps in timed]
