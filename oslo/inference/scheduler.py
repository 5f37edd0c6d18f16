"""Continuous batching for one replica: which requests run, and which of their tokens each step reads.

It holds no tensors, so it may be in any process. Every stage runs the steps in the order in which they were
scheduled. So a page counts as written, or as free, from the moment that a step says so, even while that step is still
on its way through the stages.
"""

import math
from collections import Counter

from oslo.inference.block_manager import BlockManager, Prefix
from oslo.inference.request import Capacity, Chunk, Output, Request, Step
from oslo.inference.sequence import Sequence
from oslo.kernels.paged_attention import PAGE_TOKENS
from oslo.mixers.flat.storage import WHOLE_CONTEXT

_PATIENCE = 64  # steps for which smaller requests may pass one that does not fit in the cache


def outnumbers(larger: int, smaller: int) -> bool:
    """Whether moving one place from a group that has `larger` to one that has `smaller` makes them more even."""
    return larger - smaller >= 2


class Scheduler:
    def __init__(self, capacity: Capacity, max_batch_size: int) -> None:
        self._capacity = capacity
        self._max_batch_size = max_batch_size
        self.blocks = BlockManager(capacity)
        self.waiting: dict[int, Sequence] = {}
        self.running: dict[int, Sequence] = {}  # those that have pages
        self.reused_tokens = 0  # taken from the cache, and not read
        self.preemptions = 0
        self._places: Counter[int] = Counter()  # running sequences, by group
        self._preempted: list[int] = []  # since the last step
        self._ended: list[int] = []

    @property
    def has_work(self) -> bool:
        return bool(self.waiting or self.running or self._ended)

    @property
    def total_tokens(self) -> int:
        """How many the cache can hold."""
        return PAGE_TOKENS * self.blocks.pools[WHOLE_CONTEXT].count

    @property
    def free_tokens(self) -> int:
        """How many of those no request holds."""
        return PAGE_TOKENS * self.blocks.pools[WHOLE_CONTEXT].free

    def sequence(self, request_id: int) -> Sequence:
        return self.running.get(request_id) or self.waiting[request_id]

    def add(self, request: Request) -> None:
        """Queues a request, whose prompt and longest answer must fit in an empty cache."""
        self.waiting[request.id] = Sequence(request, self._capacity.steps_differ)

    def remove(self, request_id: int, has_failed: bool = False) -> None:
        """The pages of a request that has failed may hold NaNs, so nobody reuses them."""
        sequence = self.sequence(request_id)
        if request_id in self.running:
            self._stop_running(sequence, keeps_contents=not has_failed)
        del self.waiting[request_id]
        if sequence.has_started:
            self._ended.append(request_id)

    def reset(self) -> None:
        """Forgets all prefixes, after the engine has failed or started again. No request may be running."""
        self.blocks = BlockManager(self._capacity)

    def update(self, output: Output) -> None:
        """Takes the token that an earlier step has chosen for a request that goes on."""
        sequence = self.sequence(output.request_id)
        sequence.tokens.append(output.token)
        sequence.awaits_token = False

    def schedule(self) -> Step:
        self.blocks.begin_step()
        self._grow_running()
        self._admit()
        counts = self._decoding() | self._prefilling()
        started = [sequence.request for sequence in counts if not sequence.has_started]
        chunks = [self._take_chunk(sequence, count) for sequence, count in counts.items()]
        step = Step(chunks, started, self._preempted, self._ended)
        self._preempted = []
        self._ended = []
        return step

    def _grow_running(self) -> None:
        """Gives each answer room for its latest token, if need be at the expense of others."""
        for request_id, sequence in list(self.running.items()):
            while request_id in self.running and not self.blocks.grow(sequence):
                self._preempt(self._victim())

    def _admit(self) -> None:
        """The group with the fewest places goes first, and among equals the oldest."""
        candidates = [sequence for sequence in self.waiting.values() if not sequence.awaits_token]
        while candidates:
            sequence = min(candidates, key=self._priority)
            candidates.remove(sequence)
            prefix = self.blocks.cached_prefix(sequence)
            if any(self.blocks.will_share(reader, sequence, prefix) for reader in self.running.values()):
                continue
            while not self._fits(sequence, prefix) and self._may_displace(sequence):
                self._preempt(self._victim())
                sequence.times_passed = _PATIENCE  # or those that made way would come straight back
            if not (self.running or self._fits(sequence, prefix)):  # to copy from a prefix takes room too
                prefix = Prefix(0, {})
            if self._fits(sequence, prefix):
                self._start_running(sequence, prefix)
                continue
            if len(self.running) >= self._max_batch_size:
                return
            sequence.times_passed += 1
            if sequence.times_passed > _PATIENCE:
                return

    def _priority(self, sequence: Sequence) -> tuple[int, int]:
        """Lower is better."""
        return self._places[sequence.request.group], sequence.request.id

    def _victim(self) -> Sequence:
        """The newest of the largest group. That is never the oldest of all unless it is alone, so one always ends."""
        return max(self.running.values(), key=self._priority)

    def _may_displace(self, sequence: Sequence) -> bool:
        return outnumbers(max(self._places.values(), default=0), self._places[sequence.request.group])

    def _fits(self, sequence: Sequence, prefix: Prefix) -> bool:
        spare = len(self.running)  # a page for each to grow into, or the newcomer would soon be preempted
        return len(self.running) < self._max_batch_size and self.blocks.fits(sequence, prefix, spare)

    def _start_running(self, sequence: Sequence, prefix: Prefix) -> None:
        self.blocks.allocate(sequence, prefix)
        self.reused_tokens += sequence.cached
        if not sequence.has_started:
            sequence.reused = sequence.cached
        self.running[sequence.request.id] = self.waiting.pop(sequence.request.id)
        self._places[sequence.request.group] += 1
        sequence.times_passed = 0

    def _stop_running(self, sequence: Sequence, keeps_contents: bool = True) -> None:
        self.blocks.release(sequence, keeps_contents)
        self.waiting[sequence.request.id] = self.running.pop(sequence.request.id)
        self._places -= Counter([sequence.request.group])

    def _preempt(self, sequence: Sequence) -> None:
        """Pauses a sequence. When it runs again, it rereads the tokens whose pages have been evicted meanwhile."""
        self._stop_running(sequence)
        self._preempted.append(sequence.request.id)
        self.preemptions += 1

    def _decoding(self) -> dict[Sequence, int]:
        """The answers that get a token. With stages, each step in flight has an equal share of them."""
        ready = [sequence for sequence in self.running.values() if sequence.unread == 1]
        in_flight = sum(sequence.awaits_token for sequence in self.running.values())
        share = math.ceil((len(ready) + in_flight) / self._capacity.steps_in_flight)
        for sequence in ready[:share]:  # to the back, so that one which is left out goes first in the next step
            self.running[sequence.request.id] = self.running.pop(sequence.request.id)
        return dict.fromkeys(ready[:share], 1)

    def _prefilling(self) -> dict[Sequence, int]:
        """How many tokens of each prompt to read: the shortest first, and the oldest from a budget of its own."""
        unread = [sequence for sequence in self.running.values() if sequence.unread > 1]
        if not self._capacity.is_paged or not unread:
            # The prompt at once, and a preempted answer token by token, as at first. A cache that drops old tokens
            # would give other logits if it got them all in one call.
            return {sequence: 1 if sequence.cached else len(sequence.request.prompt) for sequence in unread}
        oldest = min(unread, key=lambda sequence: sequence.request.id)
        budget = self._capacity.prefill_tokens
        counts = {oldest: min(oldest.unread, budget)}
        for sequence in sorted(unread, key=lambda sequence: sequence.unread):
            if budget and sequence is not oldest:
                counts[sequence] = min(sequence.unread, budget)
                budget -= counts[sequence]
        return counts

    def _take_chunk(self, sequence: Sequence, count: int) -> Chunk:
        start = sequence.cached
        sequence.cached += count
        sequence.has_started = True
        sequence.awaits_token = not sequence.unread
        return Chunk(
            sequence.request.id,
            sequence.tokens[start : sequence.cached],
            start,
            {pool: list(table) for pool, table in sequence.tables.items()},
            sequence.request.adapter,
            samples=sequence.awaits_token,
            scores_prompt=sequence.scores_prompt,
            prompt_length=len(sequence.request.prompt),
            state=sequence.state,
            snapshots=self.blocks.publish(sequence, start),
            copies=self.blocks.take_copies(sequence),
        )
