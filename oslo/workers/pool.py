"""Rank processes on this machine that stay alive from one call to the next."""

import multiprocessing
import pickle
import tempfile
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any, Self

from oslo.workers.launch import join

# Where they can, ranks fork from one process that has done the slow imports.
CONTEXT: Any = multiprocessing.get_context(
    "forkserver" if "forkserver" in multiprocessing.get_all_start_methods() else "spawn"
)
CONTEXT.set_forkserver_preload(["oslo.modeling.classes"])


class RankError(ChildProcessError):
    """A rank raised, ended or hung. `summary` is its exception in one line, without the traceback."""

    def __init__(self, rank: int, summary: str, details: str = "") -> None:
        super().__init__(f"Rank {rank} failed:\n{details or summary}")
        self.summary = summary


def _serve(rank: int, size: int, folder: str, connection: Connection) -> None:
    """A rank's loop. It answers each call with (True, result) or (False, (summary, traceback))."""
    join(rank, size, folder)
    while True:
        try:
            message = connection.recv_bytes()
        except EOFError:
            return
        try:
            function, args, kwargs = pickle.loads(message)
            reply = pickle.dumps((True, function(*args, **kwargs)))
        except BaseException as error:
            reply = pickle.dumps((False, (f"{type(error).__name__}: {error}", traceback.format_exc())))
        connection.send_bytes(reply)


class Pool:
    """`size` ranks in one process group, which start on the first call. A call may take `timeout` seconds.

    After a failure the other ranks may be inside a collective, so all are ended. The next call starts new ones.
    """

    def __init__(self, size: int, timeout: float = 600) -> None:
        self.size = size
        self.timeout = timeout
        self._ranks: dict[Connection, Any] = {}  # the process at the other end of each

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Any]:
        """Calls a module-level function on every rank, and returns each rank's result."""
        try:
            if not self._ranks:
                self._start()
            for connection in self._ranks:
                connection.send_bytes(pickle.dumps((function, args, kwargs)))
            return self._results()
        except BaseException:
            self.close()
            raise

    def _start(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="oslo-")
        for rank in range(self.size):
            ours, theirs = CONTEXT.Pipe()
            process = CONTEXT.Process(target=_serve, args=(rank, self.size, self._folder.name, theirs), daemon=True)
            process.start()
            theirs.close()
            self._ranks[ours] = process

    def _results(self) -> list[Any]:
        connections: list[Any] = list(self._ranks)
        results = {}
        deadline = time.monotonic() + self.timeout
        while waiting := [connection for connection in connections if connection not in results]:
            ready: list[Any] = wait(waiting, max(0, deadline - time.monotonic()))
            if not ready:
                raise RankError(connections.index(waiting[0]), f"no answer in {self.timeout:g} seconds")
            for connection in ready:
                try:
                    succeeded, reply = pickle.loads(connection.recv_bytes())
                except (EOFError, ConnectionError):
                    raise RankError(connections.index(connection), "its process ended") from None
                if not succeeded:
                    raise RankError(connections.index(connection), *reply)
                results[connection] = reply
        return [results[connection] for connection in connections]

    def close(self) -> None:
        ranks = self._ranks
        self._ranks = {}
        for process in ranks.values():
            process.kill()
        for connection, process in ranks.items():
            process.join()
            connection.close()
        if ranks:
            self._folder.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
