"""The scheduler and the block manager, with a stand-in for the engine that keeps each token's prefix in its place."""

from collections import Counter, deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oslo.inference.cache_size import CacheLimits, CacheNeeds, CacheSize, affordable, size_cache
from oslo.inference.request import Capacity, Output, Request
from oslo.inference.scheduler import Scheduler
from oslo.kernels.paged_attention import PAGE_TOKENS
from oslo.mixers.flat.storage import STATES, WHOLE_CONTEXT


class Run:
    """`others` are the further pools. The chunks of a step run in an order of their own, after all its copies."""

    def __init__(self, pages, max_batch_size=32, stages=1, others=(), **capacity):
        places = {WHOLE_CONTEXT: pages, **dict(others)}
        self.scheduler = Scheduler(Capacity(places, steps_in_flight=stages, **capacity), max_batch_size)
        self._in_flight, self._steps_differ = deque([[]] * (stages - 1)), capacity.get("steps_differ", False)
        self._places = {pool: {place: {} for place in range(1, count + 1)} for pool, count in places.items()}
        self.steps, self.read, self.ended_at, self.most_held = 0, Counter(), {}, Counter()

    def step(self):
        chunks = self.scheduler.schedule().chunks
        for pool, source, target in (copy for chunk in chunks for copy in chunk.copies):
            self._places[pool][target] = {} if source is None else dict(self._places[pool][source])
        for chunk in reversed(chunks):
            self._read(chunk)
        self.most_held |= Counter({name: pool.count - pool.free for name, pool in self.scheduler.blocks.pools.items()})
        self._in_flight.append([chunk.request_id for chunk in chunks if chunk.samples])
        for key in self._in_flight.popleft():
            sequence = self.scheduler.sequence(key)
            self.scheduler.update(Output(key, key % 2))
            if len(sequence.tokens) == len(sequence.request.prompt) + sequence.request.max_tokens:
                self.scheduler.remove(key)
                self.ended_at[key] = self.steps
        self.steps += 1

    def _read(self, chunk):
        self.read[chunk.request_id] += len(chunk.tokens)
        prefixes = [chunk.adapter]
        for position, token in enumerate(self.scheduler.sequence(chunk.request_id).tokens[: chunk.stop]):
            prefixes.append(hash((prefixes[-1], token, self._steps_differ and position >= chunk.prompt_length)))
        for window, table in chunk.tables.items():
            for position in range(max(0, chunk.start + 1 - window) if window else 0, chunk.stop):
                page = self._places[window][table[position // PAGE_TOKENS]]
                if position >= chunk.start:
                    page[position % PAGE_TOKENS] = prefixes[position + 1]
                assert page[position % PAGE_TOKENS] == prefixes[position + 1]
        if states := self._places.get(STATES):
            assert states[chunk.state].get("after", chunk.adapter) == prefixes[chunk.start]
            for length, slot in (*chunk.snapshots.items(), (chunk.stop, chunk.state)):
                assert chunk.start < length <= chunk.stop
                states[slot] = {"after": prefixes[length]}

    def until_end_of(self, *keys):
        while not self.ended_at.keys() >= set(keys):
            assert self.steps < 3000
            self.step()


LENGTHS = st.sampled_from([1, 2, 16, 17, 33, 40, 60]) | st.integers(1, 60)
ARRIVAL = st.tuples(
    st.integers(0, 40), LENGTHS, st.integers(1, 36), st.integers(0, 3), st.booleans(), st.integers(0, 60)
)
POOLS = st.fixed_dictionaries({}, optional={STATES: st.integers(1, 9), 5: st.integers(3, 9), 20: st.integers(4, 9)})


@settings(deadline=None, derandomize=True, max_examples=120)
@given(
    st.lists(ARRIVAL, min_size=1, max_size=12),
    st.integers(6, 24),
    st.integers(1, 5),
    st.integers(1, 3),
    POOLS,
    st.booleans(),
)
def test_every_request_ends_and_reads_only_its_own_prefix(arrivals, pages, max_batch_size, stages, others, differ):
    run = Run(pages, max_batch_size, stages, others, prefill_tokens=20, steps_differ=differ)
    for key, (delay, length, count, group, is_adapted, asked) in enumerate(arrivals):
        prompt = [*range(asked), *[0] * 60][:length]  # which may go on as an earlier answer did
        run.scheduler.add(Request(key, prompt, count, group=group, adapter="a" if is_adapted else None))
        for _ in range(delay if delay % 2 else delay % 3):
            run.step()
            assert len(run.scheduler.running) <= max_batch_size
    run.until_end_of(*range(len(arrivals)))
    run.step()
    assert all(pool.free == pool.count for pool in run.scheduler.blocks.pools.values())


EACH_KIND = pytest.mark.parametrize("others", [{}, {STATES: 64}, {128: 200}], ids=["attention", "states", "a window"])


@EACH_KIND
def test_the_prompt_of_many_answers_is_read_once_and_so_is_an_earlier_turn(others):
    run, prompt = Run(200, others=others), list(range(1000))
    for key in range(16):
        run.scheduler.add(Request(key, prompt, 20))
    run.until_end_of(*range(16))
    assert sum(run.read.values()) == 1000 + 15 + 16 * 19  # each reads the last token, for its logits
    run.scheduler.add(Request(16, [*prompt, *[0] * 20, 5, 6], 1, group=1))
    run.until_end_of(16)
    assert run.read[16] == 1022 % PAGE_TOKENS


@EACH_KIND
@pytest.mark.parametrize("together", [False, True])
def test_a_system_prompt_is_read_once(others, together):
    run = Run(200, others=others)
    for key in range(3):
        run.scheduler.add(Request(key, [*range(1000), *[key] * 40], 2, group=key))
        run.until_end_of(*[] if together else [key])
    run.until_end_of(0, 1, 2)
    from_last_page = 1000 % PAGE_TOKENS + 40 + 1
    assert run.read[2] == from_last_page
    assert run.read[1] == from_last_page + (32 if STATES in others and not together else 0)


def test_a_window_frees_the_pages_that_it_has_left():
    run = Run(200, others={64: 200}, prefill_tokens=32)
    run.scheduler.add(Request(0, list(range(1000)), 500))
    run.until_end_of(0)
    assert run.most_held[WHOLE_CONTEXT] == 94 and run.most_held[64] <= 1 + (64 + 32) // PAGE_TOKENS


def test_windows_and_states_have_their_share_of_the_memory():
    needs = CacheNeeds({WHOLE_CONTEXT: 10, 64: 50, STATES: 1000})
    size = CacheSize(0, context=100_000, rows=2, prefill_tokens=32)
    tokens, slots = affordable(needs, size, budget=20_000)
    places = size._replace(pages=tokens // PAGE_TOKENS, slots=slots).places(needs)
    assert places == {WHOLE_CONTEXT: 860, 64: 28, STATES: 10}


@pytest.mark.parametrize("pages", [1000, 24], ids=["the batch is full", "the cache is full"])
def test_a_short_request_passes_one_with_many_answers(pages):
    run = Run(pages)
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
