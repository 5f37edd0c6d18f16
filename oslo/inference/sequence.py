"""A request as the scheduler tracks it."""

import hashlib
from array import array

from oslo.inference.request import BLOCK_TOKENS, Request


class Sequence:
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
