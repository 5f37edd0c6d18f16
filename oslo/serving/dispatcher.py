"""One queue, from which each replica takes its share."""

import math
import threading
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from oslo.inference.remote import RemoteEngine
from oslo.inference.scheduler import outnumbers
from oslo.inference.setup import GenerationConfigs
from oslo.serving.errors import ApiError
from oslo.serving.replica import Replica, Ticket

_WATCH_SECONDS = 0.2  # how often an idle replica looks at whether its workers still run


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
