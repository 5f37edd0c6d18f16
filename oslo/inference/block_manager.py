"""Hands out the cache's blocks, and lets sequences with the same prefix share them. It holds no tensors."""

from collections import OrderedDict

from oslo.inference.request import BLOCK_TOKENS
from oslo.inference.sequence import Sequence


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
