"""One queue, and the replicas that each take their share of it."""

import logging
import math
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import torch

from oslo.inference.embedding import Embedding
from oslo.inference.remote import GenerationConfigs, RemoteEngine
from oslo.inference.request import Output, Request
from oslo.inference.scheduler import Scheduler, outnumbers
from oslo.serving.answer import AnswerWriter, Delta
from oslo.serving.errors import ApiError
from oslo.workers.group import WorkerError

JobResult = list[Delta] | np.ndarray | ApiError

_RETRY_SECONDS = 5
_WATCH_SECONDS = 0.2  # how often an idle replica looks at whether its workers still run
# Text goes out at most this often while only answers grow. Waking the HTTP thread and the client for every token would
# take a tenth of a small model's time from the cores that it runs on.
_WRITE_SECONDS = 0.02
_log = logging.getLogger("oslo.serving")


@dataclass(eq=False)
class Ticket:
    """A piece of an HTTP request's work, from the queue to its end."""

    deliver: Callable[[JobResult], None]  # may be called on any thread
    group: int  # the same for all tickets of that request
    is_cancelled: bool = field(default=False, init=False)  # by its client, or by a stop in its text


@dataclass(eq=False)
class GenerationTicket(Ticket):
    request: Request
    answer: AnswerWriter
    cached_tokens: int = 0  # of its prompt, which the model did not have to read


@dataclass(eq=False)
class EmbeddingTicket(Ticket):
    embedding: Embedding


def _pass_on(ticket: GenerationTicket, outputs: list[Output]) -> None:
    """Delivers the outputs' text. Those after a stop in it, which the workers knew nothing of, are dropped."""
    deltas = []
    failure = None
    for output in outputs:
        if ticket.is_cancelled:
            break
        if output.error is None:
            deltas.append(ticket.answer.add(output))
            if deltas[-1].finish_reason:
                ticket.is_cancelled = True
        elif output.is_fault_of_request:
            failure = ApiError(output.error)
        else:
            failure = ApiError(f"The model failed on this prompt. {output.error}", status=500)
    if deltas := [delta for delta in deltas if delta != Delta()]:
        ticket.deliver(deltas)
    if failure is not None:
        ticket.deliver(failure)


class Replica:
    """One group of workers, and the thread that steps them, passes their results on, and restarts them.

    The next step needs only the tokens, so their text is made while the workers run it.
    """

    def __init__(self, dispatcher: "Dispatcher", engine: RemoteEngine) -> None:
        self._dispatcher = dispatcher
        self.engine = engine
        self.group = engine.group
        self.active: dict[Ticket, None] = {}  # what it has taken from the queue, in order
        self.is_ready = False
        self.has_failed = False  # to start again
        self._generating: dict[int, GenerationTicket] = {}  # by request
        self._unwritten: defaultdict[GenerationTicket, list[Output]] = defaultdict(list)
        self._written_at = 0.0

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
            self._write()
            self._embed(next(ticket for ticket in self.active if isinstance(ticket, EmbeddingTicket)))
        for ticket in [ticket for ticket in self._generating.values() if ticket.is_cancelled]:
            self._finish(ticket)
        if not self.scheduler.has_work:
            return
        is_urgent = False
        for output in self.engine.step(meanwhile=self._write_if_due):
            if output.request_id in self._generating:
                is_urgent |= self._take(self._generating[output.request_id], output)
        if is_urgent:
            self._write()

    def _take(self, ticket: GenerationTicket, output: Output) -> bool:
        """Returns whether this is the answer's first or last output, for which its client should not wait."""
        self._unwritten[ticket].append(output)
        sequence = self.scheduler.sequence(output.request_id)
        ticket.cached_tokens = sequence.reused
        is_first = not sequence.has_answer
        if output.error is not None or output.finish_reason:
            self._finish(ticket, has_failed=output.error is not None and not output.is_fault_of_request)
            return True
        self.scheduler.update(output)
        return is_first

    def _write_if_due(self) -> None:
        may_be_long = len(self._unwritten) < len(self._generating)  # the step, since it may read a prompt
        if may_be_long or time.monotonic() - self._written_at >= _WRITE_SECONDS:
            self._write()

    def _write(self) -> None:
        unwritten, self._unwritten = self._unwritten, defaultdict(list)
        self._written_at = time.monotonic()
        for ticket, outputs in unwritten.items():
            try:
                _pass_on(ticket, outputs)
            except Exception as error:  # which is no reason for the other answers to fail
                self._fail(error, [ticket])
                ticket.is_cancelled = True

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
        self._write()
        unstarted: list[Ticket] = [
            ticket for key, ticket in self._generating.items() if not self.scheduler.sequence(key).has_started
        ]
        failed = [ticket for ticket in self.active if ticket not in unstarted and not ticket.is_cancelled]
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


class Dispatcher:
    def __init__(self, engines: Sequence[RemoteEngine], max_batch_size: int, max_queue: int) -> None:
        self._max_batch_size = max_batch_size
        self._max_queue = max_queue
        self._queue: list[Ticket] = []
        self._changed = threading.Condition()
        self.replicas = [Replica(self, engine) for engine in engines]
        self.closed = threading.Event()

    @property
    def running(self) -> int:
        return sum(len(replica.active) - len(replica.scheduler.waiting) for replica in self.replicas)

    @property
    def waiting(self) -> int:
        """In the queue, or on a replica that has no room for them yet."""
        return len(self._queue) + sum(len(replica.scheduler.waiting) for replica in self.replicas)

    def load(self) -> tuple[torch.dtype, GenerationConfigs]:
        """Returns when all replicas have loaded the model, with what the first has found of it."""
        with ThreadPoolExecutor(len(self.replicas)) as threads:
            try:
                results = list(threads.map(lambda replica: replica.engine.start(), self.replicas))
            except BaseException:
                self.close()
                raise
        return results[0]

    def start(self) -> None:
        for replica in self.replicas:
            replica.is_ready = True
            threading.Thread(target=replica.serve, name="oslo-replica", daemon=True).start()

    def submit(self, tickets: Sequence[Ticket]) -> None:
        with self._changed:
            if all(replica.has_failed for replica in self.replicas):
                raise ApiError("The workers cannot start. The server's log says why.", status=503)
            free = sum(self._max_batch_size - len(replica.active) for replica in self.replicas if replica.is_ready)
            if len(self._queue) + len(tickets) > self._max_queue + free:
                message = f"The queue of {self._max_queue} is full. Try again soon."
                raise ApiError(message, status=429, code="queue_full")
            self._queue += tickets
            self._changed.notify_all()

    def put_back(self, tickets: Sequence[Ticket]) -> None:
        with self._changed:
            self._queue[:0] = [ticket for ticket in tickets if not ticket.is_cancelled]
            self._changed.notify_all()

    def cancel(self, tickets: Sequence[Ticket]) -> None:
        with self._changed:
            for ticket in tickets:
                ticket.is_cancelled = True
            self._queue = [ticket for ticket in self._queue if not ticket.is_cancelled]

    def take(self, replica: Replica, may_wait: bool) -> list[Ticket]:
        """The replica's share, oldest first: it leaves work to one that has less.

        Beyond its share, it takes work for which its scheduler will displace some of a request with many answers.
        """
        with self._changed:
            if may_wait and not self._queue:
                self._changed.wait(_WATCH_SECONDS)
            if not self._queue or not replica.group.is_running:
                return []
            ready = [one for one in self.replicas if one.is_ready]
            total = len(self._queue) + sum(len(one.active) for one in ready)
            share = min(self._max_batch_size, math.ceil(total / len(ready)))
            places = Counter(ticket.group for ticket in replica.active)
            taken = []
            for ticket in self._queue:
                is_full = len(replica.active) >= self._max_batch_size
                displaces = is_full and outnumbers(max(places.values()), places[ticket.group])
                if len(replica.active) < share or displaces:
                    replica.active[ticket] = None
                    places[ticket.group] += 1
                    taken.append(ticket)
            self._queue = [ticket for ticket in self._queue if ticket not in replica.active]
            return taken

    def fail_if_hopeless(self) -> None:
        with self._changed:
            while self._queue and all(replica.has_failed for replica in self.replicas):
                self._queue.pop(0).deliver(ApiError("The workers cannot start again.", status=503))

    def close(self) -> None:
        self.closed.set()
        for replica in self.replicas:
            replica.group.close()
