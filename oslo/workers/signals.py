"""SIGTERM, by which a scheduler asks a job to end."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

TERMINATED = 128 + signal.SIGTERM  # the exit status that a shell would report


@contextmanager
def on_sigterm(action: Callable[[], object] | None = None) -> Iterator[list[int]]:
    """Yields a list, which is empty until the signal comes. Only the main thread can catch one."""
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield received
        return

    def handle(number: int, frame: object) -> None:
        received.append(number)
        if action:
            action()

    previous = signal.signal(signal.SIGTERM, handle)
    try:
        yield received
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL if previous is None else previous)
