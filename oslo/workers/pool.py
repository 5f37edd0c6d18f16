"""A `Group` for checks, which start ranks often and expect some calls to fail."""

import multiprocessing
import pickle
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, Self

from oslo.workers.group import Group, Process, WorkerError
from oslo.workers.rank import serve

# Where they can, ranks fork from one process that has done the slow imports.
CONTEXT: Any = multiprocessing.get_context(
    "forkserver" if "forkserver" in multiprocessing.get_all_start_methods() else "spawn"
)
CONTEXT.set_forkserver_preload(["oslo.modeling.classes"])


class RankError(ChildProcessError):
    """A rank raised, ended or hung. `summary` is the cause in one line, without the traceback."""

    def __init__(self, cause: BaseException) -> None:
        self.summary = str(cause) if isinstance(cause, WorkerError) else f"{type(cause).__name__}: {cause}"
        super().__init__("\n".join([self.summary, *getattr(cause, "__notes__", ())]))


class _Forked:
    """A process of `multiprocessing`, with the methods of a `Popen`."""

    def __init__(self, *arguments: object) -> None:
        self._process = CONTEXT.Process(target=serve, args=arguments, daemon=True)
        self._process.start()
        self.pid = self._process.pid
        self.kill = self._process.kill
        self.wait = self._process.join

    def poll(self) -> int | None:
        return self._process.exitcode


def _fork(rank: int, size: int, folder: str) -> tuple[Connection, Process]:
    ours, theirs = CONTEXT.Pipe()
    with theirs:
        return ours, _Forked(theirs, rank, size, folder)


class Pool:
    """`size` ranks, which start on the first call. A call may take `timeout` seconds.

    After a failure the other ranks may be inside a collective, so all are ended at once. The next call starts new ones.
    """

    def __init__(self, size: int, timeout: float = 600) -> None:
        self.group = Group(size, _fork, outlives_failures=False)
        self._timeout = timeout

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Any]:
        """Calls a module-level function on every rank, and returns each rank's result."""
        call = pickle.dumps((partial(function, **kwargs), args))
        if not self.group.is_running:
            self.group.start()
        try:
            return self.group.run(call, timeout=self._timeout)
        except Exception as error:
            raise RankError(error) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.group.close()
