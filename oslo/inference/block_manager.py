"""Gives each sequence its pages and its slot for states, and lets those with the same prefix share what it left.

A prefix can be reused if the cache still has all that follows from it: each page for attention over the whole context,
the last pages for each window, and a snapshot of the recurrent states at its very end. Full pages are shared, and are
never written again. A last page that is not full is copied, and so are the states.
"""

import bisect
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from oslo.inference.pools import SlotPool
from oslo.inference.request import Capacity
from oslo.inference.sequence import Sequence
from oslo.kernels.paged_attention import PAGE_TOKENS
from oslo.mixers.flat.storage import SPARE, STATES, WHOLE_CONTEXT, Copy

# Nobody knows where a later prompt will part from this one. Most do near its end, so snapshots are made so many tokens
# before that. A later one reads again what lies between, and leaves a snapshot where it did part.
_BEFORE_END = (PAGE_TOKENS, 64, 256)


class Prefix(NamedTuple):
    """What the cache holds of a sequence.

    Attributes:
        length: in tokens.
        places: by pool, the pages that its next token sees, or the snapshot.
        shared: how far its pages over the whole context match, which may be further.
    """

    length: int
    places: Mapping[int, list[int]]
    shared: int = 0


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def _first_page(pool: int, cached: int) -> int:
    """The first page that the token after so many sees."""
    return 0 if pool == WHOLE_CONTEXT else max(0, cached + 1 - pool) // PAGE_TOKENS


def _in_whole_pages(tokens: int) -> int:
    return tokens - tokens % PAGE_TOKENS


class BlockManager:
    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self.pools = {name: SlotPool(count) for name, count in capacity.places.items()}
        self._paged = {name: pool for name, pool in self.pools.items() if name != STATES}
        self._states = self.pools.get(STATES)
        self._held_for_step: list[tuple[SlotPool, int]] = []

    def begin_step(self) -> None:
        """What the last step copies from, or makes a snapshot in, was not to be given out again within that step."""
        while self._held_for_step:
            pool, place = self._held_for_step.pop()
            pool.drop(place)

    def cached_prefix(self, sequence: Sequence) -> Prefix:
        """The longest that can be reused."""
        most = sequence.reusable if self._capacity.shares_prefixes else 0
        shared = 0
        while shared + PAGE_TOKENS <= most and self.pools[WHOLE_CONTEXT].find(sequence.digest(shared + PAGE_TOKENS)):
            shared += PAGE_TOKENS
        all_but_last = [most] if shared < most < shared + PAGE_TOKENS else []
        for length in (*all_but_last, *range(shared, 0, -PAGE_TOKENS)):
            if (places := self._places_after(sequence, length)) is not None:
                return Prefix(length, places, shared)
        return Prefix(0, {}, shared)

    def _places_after(self, sequence: Sequence, length: int) -> dict[int, list[int]] | None:
        places: dict[int, list[int]] = {}
        for name, pool in sorted(self.pools.items(), key=lambda item: item[0] == WHOLE_CONTEXT):  # the cheap ones first
            pages = range(_first_page(name, length), pages_for(length))
            ends = [length] if name == STATES else [min((page + 1) * PAGE_TOKENS, length) for page in pages]
            places[name] = [place for end in ends if (place := pool.find(sequence.digest(end)))]
            if len(places[name]) < len(ends):
                return None
        return places

    def will_share(self, reader: Sequence, sequence: Sequence, prefix: Prefix) -> bool:
        """Whether `reader` has yet to read more of the sequence's start. If so, it will leave that for the sequence."""
        most = min(sequence.reusable, len(reader.tokens) - 1) if self._capacity.shares_prefixes else 0
        known = max(reader.cached, prefix.length)
        if most <= known:
            return False
        if most == sequence.reusable == len(reader.request.prompt) - 1 and reader.digest(most) == sequence.digest(most):
            return True
        lengths = range(0, min(sequence.reusable, len(reader.tokens)) + 1, PAGE_TOKENS)
        parting = bisect.bisect_left(lengths, True, key=lambda one: reader.digest(one) != sequence.digest(one))
        common = (parting - 1) * PAGE_TOKENS
        if common > known:
            reader.snapshots_due.add(common)
        return common > known

    def fits(self, sequence: Sequence, prefix: Prefix, spare_pages: int) -> bool:
        """Whether `allocate` would find room, and leave so many pages free in each pool."""
        needed = Counter({STATES: 1})
        for name in self._paged:
            own = self._pages_due(name, sequence, prefix.length) - prefix.length // PAGE_TOKENS
            needed[name] = own + spare_pages
        for name, places in prefix.places.items():
            needed[name] += sum(not self.pools[name].is_held(place) for place in places)
        return all(needed[name] <= pool.free for name, pool in self.pools.items())

    def allocate(self, sequence: Sequence, prefix: Prefix) -> None:
        """Gives a sequence its cached prefix, and room for the rest of its tokens."""
        for name, places in prefix.places.items():
            for place in places:
                self.pools[name].hold(place)
        sequence.cached = prefix.length
        for name, pool in self._paged.items():
            table = sequence.tables[name] = [SPARE] * _first_page(name, prefix.length) + prefix.places.get(name, [])
            if prefix.length % PAGE_TOKENS:
                sequence.copies.append(Copy(name, table[-1], pool.take()))
                table[-1] = sequence.copies[-1].target
        if self._states is not None:
            sequence.state = self._states.take()
            sequence.copies.append(Copy(STATES, prefix.places[STATES][0] if prefix.length else None, sequence.state))
            last = len(sequence.request.prompt) - 1
            sequence.snapshots_due = {last, prefix.shared, *(_in_whole_pages(last - back) for back in _BEFORE_END)}
        self.grow(sequence)

    def _pages_due(self, pool: int, sequence: Sequence, cached: int) -> int:
        """How long its table has to be. A window's covers only the next chunk."""
        most = len(sequence.tokens) if pool == WHOLE_CONTEXT else cached + self._capacity.prefill_tokens
        return pages_for(min(len(sequence.tokens), most))

    def grow(self, sequence: Sequence) -> bool:
        """Frees the pages that its windows have left, and makes room for its next tokens, or returns False."""
        for name, pool in self._paged.items():
            table = sequence.tables[name]
            first = stop = _first_page(name, sequence.cached)
            while first and table[first - 1] != SPARE:
                first -= 1
            for page in range(first, stop):
                pool.drop(table[page])
                table[page] = SPARE
            missing = self._pages_due(name, sequence, sequence.cached) - len(table)
            if missing > pool.free:
                return False
            table += [pool.take() for _ in range(missing)]
        return True

    def take_copies(self, sequence: Sequence) -> list[Copy]:
        """Those that come before the chunk that is being scheduled."""
        copies, sequence.copies = sequence.copies, []
        self._held_for_step += [(self.pools[copy.pool], copy.source) for copy in copies if copy.source is not None]
        return copies

    def publish(self, sequence: Sequence, start: int) -> dict[int, int]:
        """Offers to others what the sequence's tokens from `start` on leave in the cache.

        Returns:
            The slots in which to make snapshots, by the number of tokens that each follows.
        """
        if not self._capacity.shares_prefixes:
            return {}
        last = len(sequence.request.prompt) - 1
        lengths = [*range(_in_whole_pages(start) + PAGE_TOKENS, sequence.cached + 1, PAGE_TOKENS)]
        if start < last <= sequence.cached and last % PAGE_TOKENS:
            lengths.append(last)
        for length in lengths:
            for name, pool in self._paged.items():
                pool.publish(sequence.tables[name][pages_for(length) - 1], sequence.digest(length))
        return {} if self._states is None or not lengths else self._snapshots(self._states, sequence, lengths)

    def _snapshots(self, pool: SlotPool, sequence: Sequence, lengths: list[int]) -> dict[int, int]:
        """An answer keeps one, at its last full page, for the next turn. It makes way for the next."""
        prompt = len(sequence.request.prompt)
        due = [length for length in lengths if length in sequence.snapshots_due]
        if max(lengths) > prompt:
            due.append(max(lengths))
            earlier = sequence.digest(max(lengths) - PAGE_TOKENS)
            is_own = max(lengths) - PAGE_TOKENS > prompt and earlier in sequence.snapshots[-1:]
            if is_own and (slot := pool.find(sequence.snapshots.pop())):
                pool.forget(slot)
        slots = {}
        for length in sorted(due, reverse=True):
            if pool.free and not pool.find(digest := sequence.digest(length)):
                slots[length] = pool.take()
                pool.publish(slots[length], digest)
                sequence.snapshots.append(digest)
                self._held_for_step.append((pool, slots[length]))
        return slots

    def release(self, sequence: Sequence, keeps_contents: bool = True) -> None:
        self.take_copies(sequence)
        for name, table in sequence.tables.items():
            for page in filter(None, reversed(table)):  # one is of no use without those before it, so it goes first
                if not keeps_contents:
                    self.pools[name].forget(page)
                self.pools[name].drop(page)
        if self._states is not None:
            self._states.drop(sequence.state)
            if not keeps_contents:
                for slot in filter(None, map(self._states.find, sequence.snapshots)):
                    self._states.forget(slot)
        sequence.tables = {}
        sequence.snapshots = []
        sequence.cached = 0
