"""The checksums by which a resume finds a damaged file. Those of oslo's own files are taken as they are written."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator

from oslo.checkpoint.pace import Pace
from oslo.distributed.axis import Axis
from oslo.distributed.collectives import all_gather_objects, failing_together
from oslo.distributed.mesh import Mesh

_BLOCK = 1 << 22  # bytes
Written = dict[tuple[str, int, int, int], str]  # checksums by `_identity`
_written: ContextVar[Written | None] = ContextVar("written", default=None)


def _within_folder(name: str) -> str:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise ValueError(f"{name!r} is not a file in the checkpoint")
    return name


Checksums = dict[Annotated[str, AfterValidator(_within_folder)], str]  # SIZE:CRC32, by path within the checkpoint


class Checksum:
    """Of the bytes that it has been given."""

    def __init__(self) -> None:
        self._size = self._crc = 0

    def add(self, data: bytes | memoryview) -> None:
        self._size += len(data)
        self._crc = zlib.crc32(data, self._crc)

    def __str__(self) -> str:
        return f"{self._size}:{self._crc:08x}"


def _identity(path: Path) -> tuple[str, int, int, int]:
    """What stays when a file is moved, and changes when it is written again."""
    status = path.stat()
    return path.name, status.st_ino, status.st_size, status.st_mtime_ns


@contextmanager
def recording() -> Iterator[Written]:
    """Collects the checksums of the tensor files that this thread writes in the body."""
    written: Written = {}
    token = _written.set(written)
    try:
        yield written
    finally:
        _written.reset(token)


@contextmanager
def noting(path: Path) -> Iterator[Callable[[memoryview], None]]:
    """Yields what is to be given all that the body writes to the file, which it must also close."""
    written = _written.get()
    if written is None:
        yield lambda _: None
        return
    checksum = Checksum()
    yield checksum.add
    written[_identity(path)] = str(checksum)


def _read_back(path: Path, pace: Pace | None = None) -> str:
    checksum = Checksum()
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            checksum.add(block)
            if pace is not None:
                pace.advance(len(block))
    return str(checksum)


def take_checksums(folder: Path, list_files: Callable[[], Iterable[Path]], written: Written, mesh: Mesh) -> Checksums:
    """Those of the folder's files that rank 0 lists. Call it on every rank, with its `recording`.

    The ranks of the first replica read back the files that no rank has recorded, such as DeepSpeed's.
    """
    with failing_together(mesh.world):
        paths = filter(Path.is_file, list_files() if mesh.world.rank == 0 else ())
        files = {path.relative_to(folder).as_posix(): _identity(path) for path in sorted(paths)}
    listings, records = zip(*all_gather_objects((files, written), mesh.world), strict=True)
    known = {identity: checksum for record in records for identity, checksum in record.items()}
    found = {name: known[identity] for name, identity in listings[0].items() if identity in known}
    others = [name for name in listings[0] if name not in found]

    pace = Pace(mesh.world)
    with failing_together(mesh.world):
        try:
            share = others[mesh.holders.rank :: mesh.holders.size] if mesh.expert_gradient.rank == 0 else []
            own = {name: _read_back(folder / name, pace) for name in share}
        finally:
            pace.finish()
    found |= {name: checksum for part in all_gather_objects(own, mesh.world) for name, checksum in part.items()}
    return dict(sorted(found.items()))


def check_share(folder: Path, checksums: Mapping[str, str], world: Axis) -> None:
    """Raises OSError if a file in this rank's share is missing or has changed. It does not communicate."""
    for name in sorted(checksums)[world.rank :: world.size]:
        path = folder / name
        if not path.is_file():
            raise OSError(f"{path} is missing.")
        size = path.stat().st_size
        saved_size = checksums[name].partition(":")[0]
        if str(size) != saved_size:
            raise OSError(f"{path} is damaged or truncated: it has {size} bytes, and was saved with {saved_size}.")
        if _read_back(path) != checksums[name]:
            raise OSError(f"{path} is damaged: its checksum is not the one that it was saved with.")
