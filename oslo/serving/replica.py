"""One group of workers, and the thread that steps them, passes their results on, and restarts them."""

import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from oslo.inference.embedding import Embedding
from oslo.inference.remote import RemoteEngine
from oslo.inference.request import Output, Request
from oslo.inference.scheduler import Scheduler
from oslo.serving.answer import AnswerWriter, Delta
from oslo.serving.errors import ApiError
from oslo.workers.group import WorkerError

Result = Delta | np.ndarray | ApiError

_RETRY_SECONDS = 5
_log = logging.getLogger("oslo.serving")


@dataclass(eq=False, kw_only=True)
class Ticket:
    """A piece of an HTTP request's work, from the queue to its end."""

    deliver: Callable[[Result], None]  # may be called on any thread
    group: int  # the same for all tickets of that request
    is_cancelled: bool = False


@dataclass(eq=False, kw_only=True)
class GenerationTicket(Ticket):
    request: Request
    answer: AnswerWriter


@dataclass(eq=False, kw_only=True)
class EmbeddingTicket(Ticket):
    embedding: Embedding


class TicketQueue(Protocol):
    """What a replica needs of the dispatcher that feeds it."""

    closed: threading.Event

    def take(self, replica: "Replica", may_wait: bool) -> list[Ticket]: ...

    def put_back(self, tickets: Sequence[Ticket]) -> None: ...

    def fail_if_hopeless(self) -> None: ...


class Replica:
    def __init__(self, dispatcher: TicketQueue, engine: RemoteEngine) -> None:
        self._dispatcher = dispatcher
        self.engine = engine
        self.group = engine.group
        self.active: dict[Ticket, None] = {}  # what it has taken from the queue, in order
        self.is_ready = False
        self.has_failed = False  # to start again
        self._generating: dict[int, GenerationTicket] = {}  # by request

    @property
    def scheduler(self) -> Scheduler:
        return self.engine.scheduler

    def serve(self) -> None:
        while not self._dispatcher.closed.is_set():
            try:
                if self.active or self.group.is_running:
                    self._step(self._dispatcher.take(self, may_wait=not (self.active or self.scheduler.has_work)))
                else:
                    self._restart()
            except Exception as error:
                self._abandon(error)

    def _step(self, new: list[Ticket]) -> None:
        for ticket in new:
            if isinstance(ticket, GenerationTicket):
                self._generating[ticket.request.id] = ticket
                self.scheduler.add(ticket.request)
        if len(self.active) > len(self._generating):  # one call of embeddings a step, so that the answers go on
            self._embed(next(ticket for ticket in self.active if isinstance(ticket, EmbeddingTicket)))
        for ticket in [ticket for ticket in self._generating.values() if ticket.is_cancelled]:
            self._finish(ticket)
        if not self.scheduler.has_work:
            return
        for output in self.engine.step():
            if output.request_id in self._generating:
                self._pass_on(self._generating[output.request_id], output)

    def _pass_on(self, ticket: GenerationTicket, output: Output) -> None:
        if output.error is not None:
            self._finish(ticket, has_failed=not output.is_fault_of_request)
            failure = ApiError(f"The model failed on this prompt. {output.error}", status=500)
            ticket.deliver(ApiError(output.error) if output.is_fault_of_request else failure)
            return
        try:
            delta = ticket.answer.add(output)
        except Exception as error:  # which is no reason for the other answers to fail
            self._finish(ticket)
            self._fail(error, [ticket])
            return
        if delta.finish_reason:
            self._finish(ticket)
        else:
            self.scheduler.update(output)
        if not delta.is_empty:
            ticket.deliver(delta)

    def _finish(self, ticket: GenerationTicket, has_failed: bool = False) -> None:
        self.scheduler.remove(ticket.request.id, has_failed)
        del self._generating[ticket.request.id], self.active[ticket]

    def _embed(self, ticket: EmbeddingTicket) -> None:
        if not ticket.is_cancelled:
            try:
                vectors = self.engine.embed(ticket.embedding)
            except Exception as error:
                if not self.group.is_running:
                    raise
                self._fail(error, [ticket])
            else:
                ticket.deliver(vectors)
        del self.active[ticket]

    def _abandon(self, error: Exception) -> None:
        """After a step has failed: the work under way fails, and what has not started goes back to the queue."""
        unstarted: list[Ticket] = [
            ticket for key, ticket in self._generating.items() if not self.scheduler.sequence(key).has_started
        ]
        failed = [ticket for ticket in self.active if ticket not in unstarted]
        for ticket in list(self._generating.values()):
            self._finish(ticket)
        self.active.clear()
        self.scheduler.reset()  # the step may have written anything
        self._dispatcher.put_back(unstarted)
        self._fail(error, failed)

    def _fail(self, error: Exception, tickets: list[Ticket]) -> None:
        is_workers = isinstance(error, WorkerError)
        if not self._dispatcher.closed.is_set():
            _log.error("%d answers failed: %s", len(tickets), error, exc_info=not is_workers)
        message = f"{error} Send the request again." if is_workers else f"The model raised {type(error).__name__}."
        for ticket in tickets:
            ticket.deliver(ApiError(message, status=503 if is_workers else 500, code="worker_failed"))

    def _restart(self) -> None:
        self.is_ready = False
        _log.warning("A worker has ended. Starting its replica again.")
        try:
            self.engine.start()
        except Exception:
            if not self._dispatcher.closed.is_set():
                _log.exception("The workers could not start.")
            self.has_failed = True
            self._dispatcher.fail_if_hopeless()
            self._dispatcher.closed.wait(_RETRY_SECONDS)
        else:
            self.is_ready = True
            self.has_failed = False
