"""Sequences and the cache's blocks that they hold, which those with the same prefix share. It holds no tensors."""

import hashlib
from array import array
from collections import OrderedDict

from oslo.inference.request import BLOCK_TOKENS, Request


class Sequence:
    """A request as the scheduler tracks it."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.tokens = list(request.prompt)  # and the answer so far
        self.blocks: list[int] = []
        self.cached = 0  # tokens that are in those blocks, or will be before any later step reads them
        self.has_started = False  # the engine knows of it
        self.awaits_token = False  # from a step that is under way
        self.times_passed = 0  # steps for which the cache has had no room for it
        self._digests: list[bytes] = []

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.cached

    @property
    def has_answer(self) -> bool:
        return len(self.tokens) > len(self.request.prompt)

    @property
    def scores_prompt(self) -> bool:
        """Whether its prompt's log-probabilities are still to come."""
        return self.request.scores_prompt and not self.has_answer

    @property
    def reusable_blocks(self) -> int:
        """How many blocks it may take from others. It must itself read each token whose logits it needs."""
        return 0 if self.scores_prompt else (len(self.tokens) - 1) // BLOCK_TOKENS

    def digest(self, index: int) -> bytes:
        """Identifies a full block's keys and values: by its tokens, all tokens before them, and its owner."""
        while len(self._digests) <= index:
            start = len(self._digests) * BLOCK_TOKENS
            before = self._digests[-1] if self._digests else self._owner()
            tokens = array("q", self.tokens[start : start + BLOCK_TOKENS])
            self._digests.append(hashlib.sha256(before + tokens.tobytes()).digest())
        return self._digests[index]

    def _owner(self) -> bytes:
        return hashlib.sha256(repr((self.request.adapter, self.request.cache_key)).encode()).digest()


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class BlockManager:
    """Only full blocks are shared, and those are never written again, so none is ever copied.

    A full block that nobody uses keeps its contents until its room is needed, the least recently used first.
    """

    def __init__(self, count: int, shares_prefixes: bool) -> None:
        self.count = count
        self._shares_prefixes = shares_prefixes
        self._users = [0] * count
        self._empty = list(reversed(range(count)))
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._by_digest: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._evictable)

    def cached_prefix(self, sequence: Sequence) -> list[int]:
        """The blocks that already hold the start of a sequence."""
        blocks = []
        for index in range(sequence.reusable_blocks if self._shares_prefixes else 0):
            block = self._by_digest.get(sequence.digest(index))
            if block is None:
                break
            blocks.append(block)
        return blocks

    def will_share(self, reader: Sequence, sequence: Sequence, index: int) -> bool:
        """Whether `reader` has yet to fill a block that `sequence` could then take as its block `index`."""
        if not self._shares_prefixes or index >= sequence.reusable_blocks:
            return False
        is_ahead_of_reader = reader.cached < (index + 1) * BLOCK_TOKENS <= len(reader.tokens)
        return is_ahead_of_reader and reader.digest(index) == sequence.digest(index)

    def cost(self, sequence: Sequence, prefix: list[int]) -> int:
        """The free blocks that `allocate` would use up."""
        return blocks_for(len(sequence.tokens)) - sum(self._users[block] > 0 for block in prefix)

    def allocate(self, sequence: Sequence, prefix: list[int]) -> None:
        """Gives a sequence its cached prefix, and empty blocks for the rest of its tokens."""
        for block in prefix:
            self._evictable.pop(block, None)
            self._users[block] += 1
        sequence.blocks = list(prefix)
        sequence.cached = len(prefix) * BLOCK_TOKENS
        self.grow(sequence)

    def grow(self, sequence: Sequence) -> bool:
        """Makes room for all of a sequence's tokens, or returns False."""
        missing = blocks_for(len(sequence.tokens)) - len(sequence.blocks)
        if missing > self.free:
            return False
        for _ in range(missing):
            block = self._empty.pop() if self._empty else self._evictable.popitem(last=False)[0]
            self._forget(block)
            self._users[block] = 1
            sequence.blocks.append(block)
        return True

    def publish(self, sequence: Sequence, start: int) -> None:
        """Offers to others the blocks that the sequence's tokens from `start` on have filled."""
        if not self._shares_prefixes:
            return
        for index in range(start // BLOCK_TOKENS, sequence.cached // BLOCK_TOKENS):
            digest = sequence.digest(index)
            if digest not in self._by_digest:
                self._by_digest[digest] = sequence.blocks[index]
                self._digest_of[sequence.blocks[index]] = digest

    def release(self, sequence: Sequence, keeps_contents: bool = True) -> None:
        for block in reversed(sequence.blocks):  # a block is of no use without those before it, so it is evicted first
            if not keeps_contents:
                self._forget(block)
            self._users[block] -= 1
            if self._users[block]:
                continue
            if block in self._digest_of:
                self._evictable[block] = None
            else:
                self._empty.append(block)
        sequence.blocks = []
        sequence.cached = 0

    def _forget(self, block: int) -> None:
        if block in self._digest_of:
            del self._by_digest[self._digest_of.pop(block)]
