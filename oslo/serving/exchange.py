"""One request's jobs, from the queue to their end or the client's."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Any

from fastapi import Request

from oslo.serving.errors import ApiError
from oslo.serving.guards import GONE
from oslo.serving.metrics import Metrics
from oslo.serving.scheduler import Job, Scheduler


class Exchange:
    def __init__(self, request: Request, route: str, scheduler: Scheduler, metrics: Metrics) -> None:
        self._request, self._route, self._scheduler, self._metrics = request, route, scheduler, metrics
        self._events: asyncio.Queue[tuple[int, Any]] = asyncio.Queue()
        self._started, self._loop = time.monotonic(), asyncio.get_running_loop()
        self._watcher: asyncio.Task[None] | None = None
        self.jobs: list[Job] = []
        self.prompt_tokens, self._has_ended = 0, False

    @property
    def completion_tokens(self) -> int:
        return sum(job.tokens for job in self.jobs)

    def add(self, **fields: Any) -> None:
        self.jobs.append(Job(self._deliverer(len(self.jobs)), **fields))

    def _deliverer(self, index: int) -> Callable[[Any], None]:
        def deliver(value: Any) -> None:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._events.put_nowait, (index, value))

        return deliver

    def submit(self) -> None:
        self._scheduler.submit(self.jobs)
        self._watcher = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        while (await self._request.receive())["type"] != "http.disconnect":
            pass
        self._events.put_nowait((0, ApiError("The client has left.", status=GONE)))
        self.end(GONE)

    async def results(self) -> AsyncIterator[tuple[int, Any]]:
        """Each job's index, with its vectors or with a piece of text and any finish reason."""
        left, is_first = len(self.jobs), True
        while left:
            index, value = await self._events.get()
            if isinstance(value, ApiError):
                raise value
            if is_first and isinstance(value, tuple):
                self._metrics.first_token.observe(time.monotonic() - self._started)
            left, is_first = left - (not isinstance(value, tuple) or value[1] is not None), False
            yield index, value

    def end(self, status: int) -> None:
        """Frees the jobs' places. The first call counts."""
        if self._has_ended:
            return
        self._has_ended = True
        self._scheduler.cancel(self.jobs)
        self._metrics.requests.labels(self._route, status).inc()
        if self._watcher:
            self._watcher.cancel()
            self._metrics.seconds.labels(self._route).observe(time.monotonic() - self._started)
            self._metrics.tokens.labels("prompt").inc(self.prompt_tokens)
            self._metrics.tokens.labels("completion").inc(self.completion_tokens)
