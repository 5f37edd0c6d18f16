"""Files that are written under another name until they are whole, and the removal of those that a kill has left."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock


def writers_lock(path: Path) -> FileLock:
    """Held from before a partial file is made until it is gone. The system frees it when its holder is killed."""
    return FileLock(path, mode=0o600)


def remove_if_abandoned(partials: Iterable[Path], lock: Path) -> None:
    """Leaves them alone if a writer holds the lock, or if they are another user's."""
    with suppress(OSError), writers_lock(lock).acquire(blocking=False):  # its Timeout is an OSError
        for path in partials:
            path.unlink(missing_ok=True)
