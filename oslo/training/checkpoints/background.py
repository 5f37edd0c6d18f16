"""Writes one checkpoint at a time on another thread, for `async_save`."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property

from oslo.distributed.mesh import Mesh, host_mesh


class BackgroundWriter:
    """Every rank makes the same calls on it."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._writing: Future[None] | None = None
        self._afterwards: Callable[[], None] | None = None

    @cached_property
    def host(self) -> Mesh:
        """The groups on which the threads communicate. The model's own are busy with the next steps."""
        return host_mesh(self._mesh)

    @property
    def is_done(self) -> bool:
        """Whether this rank's thread has ended, so that `finish` would not wait."""
        return self._writing is not None and self._writing.done()

    def start(self, write: Callable[[], None], afterwards: Callable[[], None]) -> None:
        """`afterwards` runs on the caller's thread, in the `finish` that finds the checkpoint written."""
        thread = ThreadPoolExecutor(1, "oslo-checkpoint")
        self._writing = thread.submit(write)
        self._afterwards = afterwards
        thread.shutdown(wait=False)

    def finish(self) -> None:
        """Waits for the checkpoint, if one is being written, and raises what writing it raised."""
        writing, afterwards = self._writing, self._afterwards
        if writing is None or afterwards is None:
            return
        self._writing = self._afterwards = None
        writing.result()
        afterwards()

    def wait_quietly(self) -> None:
        """For a run that is ending with an error of its own, which must not cost it the checkpoint."""
        if self._writing is not None:
            self._writing.exception()
        self._writing = self._afterwards = None
