"""Rank processes on this machine that stay alive from one call to the next.

Work reaches them through sockets that have no address, as bytes: there is no port, and no shared memory.
"""

import os
import pickle
import select
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any, Protocol

import cloudpickle

from oslo.workers.rank import BROKEN, DONE, QUESTION

_PATIENCE = 5.0  # seconds that the other ranks have, at least, to fail as one has


class WorkerError(ChildProcessError):
    """A worker ended or hung. The call was not at fault, and may be made again."""


def packed(function: Callable[..., Any], *arguments: Any) -> bytes:
    """A call for `Group.run`. Functions and classes from a script or a notebook go by value."""
    try:
        return cloudpickle.dumps((function, arguments))
    except Exception as error:
        raise TypeError(f"The arguments cannot be sent to the workers: {error}") from error


def packed_by_name(function: Callable[..., Any], *arguments: Any) -> bytes:
    """As `packed`, and sooner, if the ranks can import every function and class in it."""
    return pickle.dumps((function, arguments))


def _readable(connections: list[Connection], seconds: float | None) -> list[Connection]:
    """As multiprocessing's `wait`, whose selector costs too much to build for every token of a small model."""
    poller = select.poll()
    for connection in connections:
        poller.register(connection, select.POLLIN)
    ready = dict(poller.poll(None if seconds is None else 1000 * seconds))
    return [connection for connection in connections if connection.fileno() in ready]


class Process(Protocol):
    """What a group needs of a `Popen`."""

    pid: int

    def poll(self) -> int | None: ...

    def kill(self) -> None: ...

    def wait(self) -> object: ...


# Takes a rank, the number of ranks and the folder in which they meet. Starts `rank.serve` in a new process.
Starter = Callable[[int, int, str], tuple[Connection, Process]]


def interpreters(variables: Mapping[str, str] | None = None) -> Starter:
    """Starts ranks as new interpreters with these variables. They import nothing of the program's main module."""
    if os.name != "posix":
        raise OSError("oslo's background workers need Linux or macOS.")
    environment = {**os.environ, **(variables or {}), "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}

    def start(rank: int, size: int, folder: str) -> tuple[Connection, Process]:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            numbers = map(str, (theirs.fileno(), os.getpid(), rank, size))
            process = subprocess.Popen(
                [sys.executable, "-Pc", "from oslo.workers.rank import main; main()", *numbers, folder],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=environment,
                start_new_session=True,  # so that Ctrl-C is for the parent to act on
            )
            ours.setblocking(True)
            return Connection(ours.detach()), process

    return start


class Group:
    """`size` rank processes, which can be started again. One thread uses it, and any may `close` it.

    Attributes:
        setup: packed calls that are run whenever the ranks start, such as the one that loads a model.
        starts: how many times the ranks have been started.
    """

    def __init__(self, size: int, starter: Starter, outlives_failures: bool = True) -> None:
        """Without `outlives_failures`, the first exception of any rank stops them all."""
        self.size = size
        self.setup: list[bytes] = []
        self.starts = 0
        self._starter = starter
        self._outlives_failures = outlives_failures
        self._ranks: dict[Connection, Process] = {}
        self._lock = threading.Lock()
        self._is_closed = False
        self._folder = ""

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in list(self._ranks.values())]

    @property
    def is_running(self) -> bool:
        processes = list(self._ranks.values())
        return bool(processes) and all(process.poll() is None for process in processes)

    def start(self) -> list[Any]:
        """Ends any ranks that are left, and returns the first new rank's results of the setup."""
        self.stop()
        try:
            with self._lock:
                if self._is_closed:
                    raise WorkerError("The workers have been closed.")
                self._folder = tempfile.mkdtemp(prefix="oslo-")  # where the ranks meet; only this user can enter
                self._ranks = {}
                for rank in range(self.size):
                    connection, process = self._starter(rank, self.size, self._folder)
                    self._ranks[connection] = process
                self.starts += 1
            return [self.run(call)[0] for call in self.setup]
        except BaseException:
            self.stop()
            raise

    def run(
        self,
        call: bytes,
        on_question: Callable[[Any], Any] | None = None,
        timeout: float | None = None,
        meanwhile: Callable[[], None] | None = None,
    ) -> list[Any]:
        """Runs a packed call on every rank, and returns each rank's result.

        `on_question` answers a rank's `ask`. A rank's exception is raised here, and the ranks carry on if all have come
        back. If one ends, or does not answer in `timeout` seconds, all are stopped and `WorkerError` is raised.
        `meanwhile` is called once the ranks have the call.
        """
        connections = list(self._ranks)
        started = time.monotonic()
        if not connections:
            raise WorkerError("The workers are not running.")
        results: dict[Any, Any] = {}
        failures: list[tuple[int, Exception]] = []
        deadline = None if timeout is None else started + timeout
        connection: Any = None
        try:
            for connection in connections:
                connection.send_bytes(call)
            if meanwhile is not None:
                meanwhile()
            while waiting := [connection for connection in connections if connection not in results]:
                if failures and not self._outlives_failures:
                    break
                ready = _readable(waiting, None if deadline is None else max(0, deadline - time.monotonic()))
                if not ready:
                    break
                for connection in ready:
                    kind, value = pickle.loads(connection.recv_bytes())
                    if kind == QUESTION:
                        connection.send_bytes(pickle.dumps(on_question and on_question(value)))
                        continue
                    results[connection] = value
                    if kind != DONE:
                        exception, traceback = value
                        exception.add_note(f"On worker {connections.index(connection)}:\n{traceback}")
                        failures.append((kind, exception))
                        # The others may be waiting for this rank in a collective, and then will never answer.
                        now = time.monotonic()
                        deadline = now + (1 if kind == BROKEN else max(_PATIENCE, now - started))
        except (EOFError, OSError) as error:
            process = self._ranks.get(connection)
            self.stop()
            status = f" with status {process.poll()}" if process else ""
            raise WorkerError(f"Worker {connections.index(connection)} ended{status}. The workers restart.") from error
        except BaseException:
            self.stop()
            raise
        if failures and not self._outlives_failures:
            self.stop()
        elif waiting or any(kind == BROKEN for kind, _ in failures):
            self.stop()
            if not failures or failures[0][0] == BROKEN:
                cause = failures[0][1] if failures else f"no answer in {timeout:g} seconds"
                raise WorkerError(f"The workers failed, and restart: {cause}")
        if failures:
            raise failures[0][1]
        return [results[connection] for connection in connections]

    def stop(self) -> None:
        """Kills the ranks. `start` makes new ones."""
        self._kill()
        ranks = self._ranks
        self._ranks = {}
        for connection in ranks:
            connection.close()

    def close(self) -> None:
        """Kills the ranks, and refuses to start new ones. A `run` on another thread raises."""
        self._is_closed = True
        self._kill()

    def _kill(self) -> None:
        with self._lock:
            processes = list(self._ranks.values())
            for process in processes:
                process.kill()
            for process in processes:
                process.wait()
            shutil.rmtree(self._folder, ignore_errors=True)
