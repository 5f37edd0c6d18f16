"""One queue, and a thread for each replica that takes from it, steps its workers and passes their results on."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from oslo.serving import worker
from oslo.serving.errors import ApiError
from oslo.serving.sampling import Order
from oslo.serving.text import TextStream
from oslo.workers.group import Group, WorkerError, packed

_WATCH_SECONDS, _STEP_SECONDS, _RETRY_SECONDS = 0.2, 600, 5
_log = logging.getLogger("oslo.serving")


@dataclass(eq=False)
class Job:
    """An answer to generate, or rows to embed. `deliver` gets pieces or vectors, or an `ApiError`, on any thread."""

    deliver: Callable[[Any], None]
    order: Order | None = None
    text: TextStream | None = None
    embedding: tuple[list[list[int]], str] | None = None  # the rows and the pooling
    tokens: int = 0  # generated so far
    is_cancelled: bool = False


class Scheduler:
    def __init__(self, groups: Sequence[Group], max_batch_size: int, max_queue: int) -> None:
        self._max_batch_size, self._max_queue = max_batch_size, max_queue
        self.replicas = [Replica(self, group) for group in groups]
        self.waiting: deque[Job] = deque()
        self._changed, self.closed = threading.Condition(), threading.Event()

    def start(self) -> dict[str, Any]:
        """Returns when all replicas have loaded the model, with what the first says of it."""
        with ThreadPoolExecutor(len(self.replicas)) as threads:
            try:
                facts = [*threads.map(lambda replica: replica.group.start()[0], self.replicas)]
            except BaseException:
                self.close()
                raise
        for replica in self.replicas:
            replica.is_ready = True
            threading.Thread(target=replica.serve, name="oslo-replica", daemon=True).start()
        return facts[0]

    def submit(self, jobs: Sequence[Job]) -> None:
        with self._changed:
            if all(replica.has_failed for replica in self.replicas):
                raise ApiError("The workers cannot start. The server's log says why.", status=503)
            free = sum(self._max_batch_size - len(one.active) for one in self.replicas if one.is_ready)
            if len(self.waiting) + len(jobs) > self._max_queue + free:
                raise ApiError(
                    f"The queue of {self._max_queue} is full. Try again soon.", status=429, code="queue_full"
                )
            self.waiting += jobs
            self._changed.notify_all()

    def cancel(self, jobs: Sequence[Job]) -> None:
        with self._changed:
            for job in jobs:
                job.is_cancelled = True
            if self.waiting:
                self.waiting = deque(job for job in self.waiting if not job.is_cancelled)

    def take(self, replica: "Replica", may_wait: bool) -> list[Job]:
        """Its share: a replica leaves the work to one that has less."""
        with self._changed:
            if may_wait and not self.waiting:
                self._changed.wait(_WATCH_SECONDS)
            ready = [one for one in self.replicas if one.is_ready] if replica.group.is_running else []
            total = len(self.waiting) + sum(len(one.active) for one in ready)
            share = min(self._max_batch_size, -(-total // len(ready))) if ready else 0
            taken = [self.waiting.popleft() for _ in range(min(len(self.waiting), share - len(replica.active)))]
            replica.active |= dict.fromkeys(taken)
            return taken

    def fail_if_hopeless(self) -> None:
        with self._changed:
            while self.waiting and all(replica.has_failed for replica in self.replicas):
                self.waiting.popleft().deliver(ApiError("The workers cannot start again.", status=503))

    def close(self) -> None:
        self.closed.set()
        for replica in self.replicas:
            replica.group.close()


class Replica:
    def __init__(self, scheduler: Scheduler, group: Group) -> None:
        self._scheduler, self.group = scheduler, group
        self.active: dict[Job, None] = {}
        self.is_ready = self.has_failed = False
        self._dropped: list[int] = []  # orders that the workers have yet to be told to drop

    def serve(self) -> None:
        while not self._scheduler.closed.is_set():
            try:
                if self.active or self.group.is_running:
                    self._step(self._scheduler.take(self, may_wait=not (self.active or self._dropped)))
                else:
                    self._restart()
            except Exception as error:
                self._fail(error, list(self.active))

    def _restart(self) -> None:
        self.is_ready, self._dropped = False, []
        _log.warning("A worker has ended. Starting its replica again.")
        try:
            self.group.start()
            self.is_ready, self.has_failed = True, False
        except Exception:
            if not self._scheduler.closed.is_set():
                _log.exception("The workers could not start.")
            self.has_failed = True
            self._scheduler.fail_if_hopeless()
            self._scheduler.closed.wait(_RETRY_SECONDS)

    def _fail(self, error: Exception, jobs: Sequence[Job]) -> None:
        is_workers = isinstance(error, WorkerError)
        if not self._scheduler.closed.is_set():
            _log.error("%d answers failed: %s", len(jobs), error, exc_info=not is_workers)
        for job in jobs:
            self._drop(job)
            message = f"{error} Send the request again." if is_workers else f"The model raised {type(error).__name__}."
            job.deliver(ApiError(message, status=503 if is_workers else 500, code="worker_failed"))

    def _drop(self, job: Job) -> None:
        self.active.pop(job, None)
        self._dropped += [job.order.id] if job.order else []

    def _step(self, new: Sequence[Job]) -> None:
        for job in [job for job in self.active if job.is_cancelled]:
            self._drop(job)
        for job in new:
            if job.embedding and not job.is_cancelled:
                self._embed(job)
        if not (self.active or self._dropped):
            return
        call = packed(worker.step, [job.order for job in new if job.order and job in self.active], self._dropped)
        self._dropped, jobs = [], {job.order.id: job for job in self.active if job.order}
        for key, token, reason in self.group.run(call, timeout=_STEP_SECONDS)[0]:
            job = jobs[key]
            if isinstance(token, str):
                del self.active[job]
                job.deliver(ApiError(f"The model failed on this prompt. {token}", status=500))
                continue
            assert job.text is not None
            job.tokens += 1
            piece = job.text.add(token, bool(reason))
            if job.text.has_stopped:
                self._drop(job)
                reason = "stop"
            elif reason:
                del self.active[job]
            if piece or reason:
                job.deliver((piece, reason))

    def _embed(self, job: Job) -> None:
        try:
            results = self.group.run(packed(worker.embed, *job.embedding or ()), timeout=_STEP_SECONDS)
        except Exception as error:
            if not self.group.is_running:
                raise
            return self._fail(error, [job])
        del self.active[job]
        job.deliver(next(result for result in results if result is not None))
