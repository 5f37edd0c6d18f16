"""One HTTP request's tickets, from the queue to their end or the client's, and the figures of them at /metrics."""

import asyncio
import dataclasses
import itertools
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

import fastapi
import numpy as np
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from oslo.inference.embedding import Embedding
from oslo.serving.answer import Delta
from oslo.serving.dispatcher import Dispatcher, EmbeddingTicket, GenerationTicket, JobResult, Replica, Ticket
from oslo.serving.errors import ApiError
from oslo.serving.guards import GONE
from oslo.serving.inputs import Generation
from oslo.serving.replies import Usage

AnswerPiece = tuple[int, list[Delta]]  # an answer's index, and its latest deltas

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_ids = itertools.count()


class Metrics:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self.registry = registry = CollectorRegistry()
        self.requests = Counter("oslo_requests", "Requests that have ended", ["route", "status"], registry=registry)
        self.tokens = Counter("oslo_tokens", "Tokens of requests that have ended", ["kind"], registry=registry)
        self.seconds = Histogram(
            "oslo_request_seconds", "Until the end", ["route"], registry=registry, buckets=_SECONDS
        )
        self.first_token = Histogram(
            "oslo_first_token_seconds", "Until the first text", registry=registry, buckets=_SECONDS
        )

        def gauge(name: str, meaning: str, read: Callable[[], float]) -> None:
            Gauge(name, meaning, registry=registry).set_function(read)

        def total(name: str, meaning: str, read: Callable[[Replica], float]) -> None:
            gauge(name, meaning, lambda: sum(map(read, dispatcher.replicas)))

        gauge("oslo_waiting", "Answers that wait for a place", lambda: dispatcher.waiting)
        gauge("oslo_running", "Answers under way", lambda: dispatcher.running)
        total("oslo_replicas_ready", "Replicas that can answer", lambda one: one.is_ready)
        total("oslo_worker_restarts", "Since the server began", lambda one: one.group.starts - 1)
        total("oslo_cache_tokens", "That the caches can hold", lambda one: one.scheduler.total_tokens)
        total("oslo_cache_free_tokens", "That no answer holds", lambda one: one.scheduler.free_tokens)
        total("oslo_reused_tokens", "Found in a cache, and so not read", lambda one: one.scheduler.reused_tokens)
        total("oslo_preemptions", "Answers that have made way for others", lambda one: one.scheduler.preemptions)


class HttpExchange:
    def __init__(self, http: fastapi.Request, route: str, dispatcher: Dispatcher, metrics: Metrics) -> None:
        self._http = http
        self._route = route
        self._dispatcher = dispatcher
        self._metrics = metrics
        self._group = next(_ids)
        self._tickets: list[Ticket] = []
        self._results: asyncio.Queue[tuple[int, JobResult]] = asyncio.Queue()
        self._started = time.monotonic()
        self._loop = asyncio.get_running_loop()
        self._watcher: asyncio.Task[None] | None = None
        self._has_ended = False
        self._prompt_tokens = 0
        self._first_answers: list[GenerationTicket] = []  # to each prompt, which counts once

    @property
    def usage(self) -> Usage:
        answers = [ticket.answer for ticket in self._tickets if isinstance(ticket, GenerationTicket)]
        return Usage(
            self._prompt_tokens,
            sum(answer.tokens for answer in answers),
            sum(ticket.cached_tokens for ticket in self._first_answers),
            sum(answer.reasoning_tokens for answer in answers),
        )

    async def generate(self, generation: Generation) -> AsyncIterator[AnswerPiece]:
        """Queues the answers, and yields their pieces as they come."""
        for index, (request, answer) in enumerate(generation.choices):
            request = dataclasses.replace(request, id=next(_ids), group=self._group)
            ticket = GenerationTicket(self._deliverer(), self._group, request, answer)
            self._tickets.append(ticket)
            if index % generation.answers_per_prompt == 0:
                self._first_answers.append(ticket)
        self._submit(sum(len(ticket.request.prompt) for ticket in self._first_answers))
        unfinished = len(self._tickets)
        is_first = True
        while unfinished:
            index, deltas = await self._next_result()
            assert isinstance(deltas, list)
            if is_first:
                self._metrics.first_token.observe(time.monotonic() - self._started)
                is_first = False
            if deltas[-1].finish_reason:
                unfinished -= 1
            yield index, deltas

    async def embed(self, calls: list[tuple[list[int], Embedding]]) -> np.ndarray:
        """Queues the calls of `inputs.embeddings`, and returns their vectors in the order of the input."""
        for _, work in calls:
            self._tickets.append(EmbeddingTicket(self._deliverer(), self._group, work))
        self._submit(sum(len(row) for _, work in calls for row in work.rows))
        found: dict[int, np.ndarray] = {}
        for _ in calls:
            index, vectors = await self._next_result()
            assert isinstance(vectors, np.ndarray)
            places, _ = calls[index]
            found |= zip(places, vectors, strict=True)
        return np.stack([found[place] for place in range(len(found))])

    def end(self, status: int) -> None:
        """Frees the tickets' places. The first call counts."""
        if self._has_ended:
            return
        self._has_ended = True
        self._dispatcher.cancel(self._tickets)
        self._metrics.requests.labels(self._route, status).inc()
        if self._watcher:
            self._watcher.cancel()
            self._metrics.seconds.labels(self._route).observe(time.monotonic() - self._started)
            self._metrics.tokens.labels("prompt").inc(self._prompt_tokens)
            self._metrics.tokens.labels("completion").inc(self.usage.completion)

    def _submit(self, prompt_tokens: int) -> None:
        self._prompt_tokens = prompt_tokens
        self._dispatcher.submit(self._tickets)
        self._watcher = asyncio.create_task(self._watch())

    def _deliverer(self) -> Callable[[JobResult], None]:
        """For the next ticket."""
        index = len(self._tickets)

        def deliver(result: JobResult) -> None:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._results.put_nowait, (index, result))

        return deliver

    async def _next_result(self) -> tuple[int, JobResult]:
        index, result = await self._results.get()
        if isinstance(result, ApiError):
            raise result
        return index, result

    async def _watch(self) -> None:
        while (await self._http.receive())["type"] != "http.disconnect":
            pass
        self._results.put_nowait((0, ApiError("The client has left.", status=GONE)))
        self.end(GONE)
