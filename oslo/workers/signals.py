"""The signals that ask a job to end: SIGTERM from a scheduler, and SIGINT from Ctrl-C."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

# The exit statuses that a shell would report.
TERMINATED = 128 + signal.SIGTERM
INTERRUPTED = 128 + signal.SIGINT

# Wrappers such as `timeout` and `uv run` pass on a signal that the terminal has already sent to the whole group.
_SAME_KEYPRESS_SECONDS = 1.0


class Interrupted(SystemExit, KeyboardInterrupt):
    """Ctrl-C, once the work is saved. `except KeyboardInterrupt` catches it; uncaught, it prints no traceback."""


def exit_for(number: int) -> SystemExit:
    """The exception that ends the process with that signal's status."""
    return Interrupted(INTERRUPTED) if number == signal.SIGINT else SystemExit(TERMINATED)


def strongest(received: list[int]) -> int:
    """The signal to report, or 0 if none came. Launchers follow Ctrl-C with a SIGTERM of their own."""
    if signal.SIGINT in received:
        return signal.SIGINT
    return signal.SIGTERM if received else 0


@contextmanager
def _handling(number: int, handler: Callable[[int, object], None]) -> Iterator[None]:
    """Only the main thread can catch a signal, so on another this does nothing."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, signal.SIG_DFL if previous is None else previous)


@contextmanager
def on_sigterm() -> Iterator[list[int]]:
    """Catches SIGTERM. Yields a list, which is empty until the signal comes."""
    received: list[int] = []
    with _handling(signal.SIGTERM, lambda number, frame: received.append(number)):
        yield received


@contextmanager
def on_stop_request(action: Callable[[], object] | None = None) -> Iterator[list[int]]:
    """Catches SIGTERM and Ctrl-C, and calls `action` for each. Yields the list of the signals that have come.

    A second Ctrl-C raises KeyboardInterrupt at once, so that a job which hangs can still be ended.
    """
    received: list[int] = []
    interrupted_at: float | None = None

    def handle(number: int, frame: object) -> None:
        nonlocal interrupted_at
        if number == signal.SIGINT:
            if interrupted_at is None:
                interrupted_at = time.monotonic()
            elif time.monotonic() - interrupted_at > _SAME_KEYPRESS_SECONDS:
                raise KeyboardInterrupt
        received.append(number)
        if action:
            action()

    with ExitStack() as stack:
        stack.enter_context(_handling(signal.SIGTERM, handle))
        if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:  # as it is in a script's background job
            stack.enter_context(_handling(signal.SIGINT, handle))
        yield received


@contextmanager
def postponing_stop_requests() -> Iterator[None]:
    """Lets the body finish before SIGTERM or Ctrl-C has its usual effect."""
    with on_stop_request() as received:
        yield
    if received:
        signal.raise_signal(strongest(received))
