"""The scheduler and the block manager, with a stand-in for the engine that keeps each token's prefix in its slot."""

from collections import Counter, deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oslo.inference.cache_size import CacheLimits, size_cache
from oslo.inference.request import BLOCK_TOKENS, Output, Request
from oslo.inference.scheduler import Capacity, Scheduler


class Run:
    def __init__(self, blocks, max_batch_size=32, stages=1):
        self.scheduler = Scheduler(Capacity(blocks, steps_in_flight=stages), max_batch_size)
        self._in_flight, self._slots = deque([[]] * (stages - 1)), {}
        self.steps, self.read, self.ended_at = 0, Counter(), {}

    def step(self):
        chunks = self.scheduler.schedule().chunks
        for chunk in chunks:
            sequence = self.scheduler.sequence(chunk.request_id)
            self.read[chunk.request_id] += len(chunk.tokens)
            prefix = chunk.adapter
            for position, token in enumerate(sequence.tokens[: chunk.stop]):
                slot, prefix = (chunk.blocks[position // BLOCK_TOKENS], position % BLOCK_TOKENS), hash((prefix, token))
                assert 0 <= slot[0] < self.scheduler.blocks.count
                if position >= chunk.start:
                    self._slots[slot] = prefix
                assert self._slots[slot] == prefix
        self._in_flight.append([chunk.request_id for chunk in chunks if chunk.samples])
        for key in self._in_flight.popleft():
            sequence = self.scheduler.sequence(key)
            self.scheduler.update(Output(key, key % 2))
            if len(sequence.tokens) == len(sequence.request.prompt) + sequence.request.max_tokens:
                self.scheduler.remove(key)
                self.ended_at[key] = self.steps
        self.steps += 1

    def until_end_of(self, *keys):
        while not self.ended_at.keys() >= set(keys):
            assert self.steps < 3000
            self.step()


ARRIVAL = st.tuples(st.integers(0, 5), st.integers(1, 60), st.integers(1, 36), st.integers(0, 3), st.booleans())


@settings(deadline=None, derandomize=True, max_examples=60)
@given(st.lists(ARRIVAL, min_size=1, max_size=12), st.integers(6, 12), st.integers(1, 5), st.integers(1, 3))
def test_every_request_ends_and_reads_only_its_own_prefix(arrivals, blocks, max_batch_size, stages):
    run = Run(blocks, max_batch_size, stages)
    for key, (delay, length, count, group, is_adapted) in enumerate(arrivals):
        run.scheduler.add(Request(key, list(range(length)), count, group=group, adapter="a" if is_adapted else None))
        for _ in range(delay):
            run.step()
            assert len(run.scheduler.running) <= max_batch_size
    run.until_end_of(*range(len(arrivals)))
    assert run.scheduler.blocks.free == blocks


def test_the_prompt_of_many_answers_is_read_once_and_so_is_an_earlier_turn():
    run, prompt = Run(200), list(range(1000))
    for key in range(16):
        run.scheduler.add(Request(key, prompt, 20))
    run.until_end_of(*range(16))
    assert sum(run.read.values()) == 1000 + 15 * (1000 % BLOCK_TOKENS) + 16 * 19
    run.scheduler.add(Request(16, [*prompt, *[0] * 20, 5, 6], 1, group=1))
    run.until_end_of(16)
    assert run.read[16] == 1022 % BLOCK_TOKENS


@pytest.mark.parametrize("blocks", [1000, 24], ids=["the batch is full", "the cache is full"])
def test_a_short_request_passes_one_with_many_answers(blocks):
    run = Run(blocks)
    for key in range(64):
        run.scheduler.add(Request(key, [1, 2, 3], 300))
    for _ in range(20):
        run.step()
    run.scheduler.add(Request(64, [4, 5, 6], 3, group=1))
    run.until_end_of(64)
    assert run.steps == 23


def test_a_stream_of_small_requests_does_not_starve_a_large_one():
    run = Run(12)
    run.scheduler.add(Request(0, [1], 10, group=0))
    run.step()
    run.scheduler.add(Request(1, list(range(180)), 2, group=1))
    while 1 not in run.ended_at:
        assert run.steps < 100
        if run.steps % 4 == 0:
            run.scheduler.add(Request(run.steps, [1], 10, group=run.steps))
        run.step()
    assert len(run.ended_at) > 10  # small ones did pass it for a while


def test_the_cache_and_the_context_are_made_to_agree():
    assert size_cache(CacheLimits(2), 100, affordable=10**6) == (14, 100)
    assert size_cache(CacheLimits(32, max_cache_tokens=70), 100, affordable=10**6) == (4, 64)
    assert size_cache(CacheLimits(32, max_context=100), 100, affordable=40) == (7, 100)
    with pytest.warns(UserWarning, match="limits the context to 32 of the model's 100"):
        assert size_cache(CacheLimits(32), 100, affordable=40) == (2, 32)
    with pytest.raises(ValueError, match="needs a max_cache_tokens of 112"):
        size_cache(CacheLimits(32, max_cache_tokens=70, max_context=100), 100, affordable=None)
