"""Checksums of the files from which a run resumes. The ranks share the reading, so call these on every rank."""

import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator

from oslo.distributed.axis import Axis
from oslo.distributed.collectives import all_gather_objects, failing_together
from oslo.distributed.mesh import Mesh

_BLOCK = 1 << 22  # bytes


def _within_folder(name: str) -> str:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise ValueError(f"{name!r} is not a file in the checkpoint")
    return name


Checksums = dict[Annotated[str, AfterValidator(_within_folder)], str]  # SIZE:CRC32, by path within the checkpoint


def _checksum(path: Path) -> str:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            crc = zlib.crc32(block, crc)
        return f"{file.tell()}:{crc:08x}"


def take(folder: Path, list_files: Callable[[], Iterable[Path]], mesh: Mesh) -> Checksums:
    """Reads back the folder's files that rank 0 lists, on the ranks that write checkpoints."""
    with failing_together(mesh.world):
        paths = filter(Path.is_file, list_files() if mesh.world.rank == 0 else ())
        names = sorted(path.relative_to(folder).as_posix() for path in paths)
    names = all_gather_objects(names, mesh.world)[0]
    with failing_together(mesh.world):
        share = names[mesh.holders.rank :: mesh.holders.size] if mesh.expert_gradient.rank == 0 else []
        own = {name: _checksum(folder / name) for name in share}
    return {name: checksum for part in all_gather_objects(own, mesh.world) for name, checksum in part.items()}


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
        if _checksum(path) != checksums[name]:
            raise OSError(f"{path} is damaged: its checksum is not the one that it was saved with.")
