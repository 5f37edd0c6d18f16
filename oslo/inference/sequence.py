"""A request as the scheduler tracks it: its tokens so far, and what it holds of the cache."""

import hashlib
from array import array

from oslo.inference.request import Request
from oslo.kernels.paged_attention import PAGE_TOKENS
from oslo.mixers.flat.storage import SPARE, Copy


class Sequence:
    """`steps_differ` is the storage's."""

    def __init__(self, request: Request, steps_differ: bool = False) -> None:
        self.request = request
        self.tokens = list(request.prompt)  # and the answer so far
        self.cached = 0  # tokens that are in the cache, or will be before any later step reads them
        self.reused = 0  # tokens of its prompt that it found in the cache when it first started
        self.has_started = False  # the engine knows of it
        self.awaits_token = False  # from a step that is under way
        self.times_passed = 0  # steps for which the cache has had no room for it

        self.tables: dict[int, list[int]] = {}  # its pages, by pool. `SPARE` stands for those that a window has left
        self.state = SPARE  # its slot
        self.copies: list[Copy] = []  # that have to come before its next chunk. It holds their sources
        self.snapshots_due: set[int] = set()  # the numbers of its tokens after which others may want its states
        self.snapshots: list[bytes] = []  # the digests of those that it has made

        self._steps_differ = steps_differ
        self._digests = [hashlib.sha256(repr((request.adapter, request.cache_key)).encode()).digest()]  # by page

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
    def reusable(self) -> int:
        """How many tokens it may take from others. It must itself read each one whose logits it needs."""
        return 0 if self.scores_prompt else len(self.tokens) - 1

    def digest(self, length: int) -> bytes:
        """Identifies what the cache holds after so many of its tokens: by those, its adapter and its cache key."""
        pages, rest = divmod(length, PAGE_TOKENS)
        while len(self._digests) <= pages:
            self._digests.append(self._extended(len(self._digests) - 1, PAGE_TOKENS))
        return self._extended(pages, rest) if rest else self._digests[pages]

    def _extended(self, pages: int, count: int) -> bytes:
        start = pages * PAGE_TOKENS
        answered = max(0, start + count - len(self.request.prompt)) if self._steps_differ else 0
        numbers = array("q", [answered, *self.tokens[start : start + count]])
        return hashlib.sha256(self._digests[pages] + numbers.tobytes()).digest()
