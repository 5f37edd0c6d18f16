"""What each rank does in the interleaved and zero-bubble schedules, where it holds two chunks of blocks.

The order of the passes is `torch.distributed.pipelining`'s. The sends and receives are placed here.
"""

import functools
from collections import deque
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


class Message(NamedTuple):
    """The hidden states that a chunk takes forward, or their gradient backward."""

    is_forward: bool
    chunk: int
    micro_batch: int


class Pass(NamedTuple):
    """One chunk's work on one micro-batch. It `needs` a message to start, and `gives` one to a neighbouring chunk."""

    kind: str
    chunk: int
    micro_batch: int

    @property
    def needs(self) -> Message:
        return Message(self.kind == FORWARD, self.chunk, self.micro_batch)

    @property
    def gives(self) -> Message:
        return Message(self.kind == FORWARD, self.chunk + (1 if self.kind == FORWARD else -1), self.micro_batch)


class Transfer(NamedTuple):
    """A send of a message to the pipeline rank `peer`, or a receive from it."""

    is_send: bool
    peer: int
    message: Message


def _passes(schedule: str, ranks: int, micro_batches: int) -> list[list[Pass]]:
    count = micro_batches
    while schedule == "interleaved" and count % max(1, count // ranks):
        count += 1  # torch wants equal rounds. An order stays valid when whole micro-batches are left out of it.
    order = pipeline_order(schedule == "zero_bubble", ranks, count)
    return [[Pass(*action) for action in actions if action[2] < micro_batches] for actions in order]


@functools.lru_cache(maxsize=32)
def plan(schedule: str, ranks: int, micro_batches: int) -> list[list[Pass | Transfer]]:
    """Each rank's passes and transfers, in the order in which it makes them.

    The passes are played on a clock. A transfer happens when its pass ends, and every rank lists its steps in the
    order of that one clock. So no two ranks can wait for each other, even if every send and receive blocks. A receive
    lands before the pass during which its message is due, so that the two overlap.
    """
    owners = chunk_owners(schedule, ranks)
    waiting = [deque(passes) for passes in _passes(schedule, ranks, micro_batches)]
    ready: dict[Message, int] = {}  # when each message exists. The pipeline's two ends wait for no other chunk.
    for micro_batch in range(micro_batches):
        ready[Message(is_forward=True, chunk=0, micro_batch=micro_batch)] = 0
        ready[Message(is_forward=False, chunk=len(owners) - 1, micro_batch=micro_batch)] = 0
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
                peer = owners[step.gives.chunk]
                if peer != rank:
                    timed[rank].append(((end, rank), Transfer(True, peer, step.gives)))
                    timed[peer].append(((end, rank), Transfer(False, rank, step.gives)))
    return [[step for _, step in sorted(steps, key=lambda pair: pair[0])] for steps in timed]
