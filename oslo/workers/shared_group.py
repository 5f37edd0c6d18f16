"""Lets many threads use one `Group`, in turn, and starts its ranks again when they have ended."""

import os
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from oslo import call_context
from oslo.workers.group import Group

_WATCH_SECONDS = 0.2


@dataclass
class WorkItem:
    """One caller's use of the group.

    `work` runs on the group's thread, where an interrupt cannot cut a message in two. The caller's thread sits in
    `wait`, and runs the callbacks that `work` hands it, such as a streamer's.
    """

    work: Callable[["WorkItem"], Any]
    is_abandoned: bool = False  # the caller has stopped waiting
    _for_caller: queue.SimpleQueue[Any] = field(default_factory=queue.SimpleQueue)
    _answers: queue.SimpleQueue[Any] = field(default_factory=queue.SimpleQueue)

    def tell(self, action: Callable[[], Any]) -> None:
        """Has the caller's thread run `action`, and does not wait for it."""
        self._for_caller.put(action)

    def ask(self, action: Callable[[], Any]) -> Any:
        """Has the caller's thread run `action`, and returns its result, or None if the caller has left."""
        self.tell(lambda: self._answers.put(action()))
        return None if self.is_abandoned else self._answers.get()

    def finish(self, result: Any, error: BaseException | None = None) -> None:
        self._for_caller.put((result, error))

    def wait(self) -> Any:
        """On the caller's thread: runs callbacks until `finish`, and then returns the result or raises the error."""
        try:
            while callable(event := self._for_caller.get()):
                event()
        except BaseException:
            self.is_abandoned = True
            self._answers.put(None)
            raise
        result, error = event
        if error is not None:
            raise error
        return result


class SharedGroup:
    """Owns the one thread that uses the group."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self._pid = os.getpid()
        self._work_items: queue.SimpleQueue[WorkItem | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._is_closed = False
        threading.Thread(target=self._serve, name="oslo-group", daemon=True).start()

    def run(self, work: Callable[[WorkItem], Any]) -> Any:
        """Runs `work` on the group's thread when its turn comes, and returns its result."""
        if os.getpid() != self._pid:
            raise RuntimeError("The workers belong to the process that loaded the model. Load it after the fork.")
        if self in call_context.current.awaited_groups:
            raise RuntimeError("A streamer or a stopping criterion cannot call the model that is waiting for it.")
        item = WorkItem(work)
        with self._lock:
            if self._is_closed:
                raise RuntimeError("This model has been closed.")
            self._work_items.put(item)
        with call_context.using(awaited_groups=(*call_context.current.awaited_groups, self)):
            return item.wait()

    def call(self, call: bytes, is_setup: bool = False) -> Any:
        """Runs a packed call in its turn, and returns the first rank's result. `is_setup` repeats it at a restart."""

        def work(item: WorkItem) -> Any:
            result = self.group.run(call)[0]
            if is_setup:
                self.group.setup.append(call)
            return result

        return self.run(work)

    def _serve(self) -> None:
        may_restart = True  # by itself; after a failed start, only the next call tries again
        while True:
            try:
                item = self._work_items.get(timeout=_WATCH_SECONDS)
            except queue.Empty:
                if may_restart and not self.group.is_running:
                    with suppress(Exception):
                        self.group.start()
                    may_restart = self.group.is_running
                continue
            if item is None:  # from `close`
                return self.group.stop()
            try:
                if not self.group.is_running:
                    may_restart = False
                    self.group.start()
                may_restart = True
                item.finish(None if item.is_abandoned else item.work(item))
            except BaseException as error:
                item.finish(None, RuntimeError("This model has been closed.") if self._is_closed else error)
            del item  # or it would keep the caller's model, and so the workers, alive

    def close(self) -> None:
        if os.getpid() == self._pid:
            with self._lock:
                self._is_closed = True
                self._work_items.put(None)
            self.group.close()
