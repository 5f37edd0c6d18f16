"""Where the work on a request is done before it reaches the queue, so that a costly one holds up no ordinary one."""

import asyncio
import hashlib
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from oslo.serving import grammar
from oslo.serving.errors import ApiError

T = TypeVar("T")

MOST_SECONDS = 10  # of CPU time, to prepare a large request
_KEPT_GRAMMARS = 4096


class _OutOfTime(BaseException):
    """No `except Exception` on its way may stop it."""


class Lane:
    """One thread, for which at most `length` requests wait."""

    def __init__(self, length: int) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="oslo-lane")
        self._length = length
        self._waiting = 0

    async def run(self, function: Callable[..., T], *arguments: Any) -> T:
        if self._waiting > self._length:
            raise ApiError(f"The queue of {self._length} is full. Try again soon.", status=429, code="queue_full")
        self._waiting += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)
        finally:
            self._waiting -= 1


class Lanes:
    def __init__(self, length: int) -> None:
        self._large = Lane(length)
        self._grammars = Lane(length)
        self._passed: dict[bytes, None] = {}  # the digests of grammars, oldest first

    async def prepare(self, is_large: bool, function: Callable[..., T], *arguments: Any) -> T:
        if is_large:
            return await self._large.run(_in_time, function, *arguments)
        return await asyncio.to_thread(function, *arguments)

    async def try_grammar(self, text: str, param: str, cache_key: str | None) -> None:
        """Each key has its own trial, or the delay would tell whether another client has sent the schema."""
        digest = hashlib.sha256(repr((cache_key, text)).encode()).digest()
        if digest not in self._passed:
            await self._grammars.run(self._try_once, digest, text, param)

    def _try_once(self, digest: bytes, text: str, param: str) -> None:
        if digest in self._passed:  # while this request waited
            return
        grammar.try_in_sandbox(text, param)
        self._passed[digest] = None
        if len(self._passed) > _KEPT_GRAMMARS:
            del self._passed[next(iter(self._passed))]


def _in_time(function: Callable[..., T], *arguments: Any) -> T:
    """Some chat templates take a time that is quadratic in the messages, and Jinja has no way to interrupt one."""
    deadline = time.thread_time() + MOST_SECONDS
    calls = 0

    def on_call(*_: Any) -> None:
        nonlocal calls
        calls += 1
        if calls % 1024 == 0 and time.thread_time() > deadline:
            raise _OutOfTime

    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        return function(*arguments)
    except _OutOfTime:
        raise ApiError(f"The request takes too long to prepare: the limit is {MOST_SECONDS} seconds.") from None
    finally:
        sys.settrace(before)
