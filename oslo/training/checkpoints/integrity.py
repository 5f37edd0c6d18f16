"""Checksums of a checkpoint's files, and the search for an intact checkpoint beside a damaged one."""

import zipfile
import zlib
from pathlib import Path

from oslo.checkpoint.manifest import Manifest
from oslo.checkpoint.split_reader import SplitReader
from oslo.distributed.axis import Axis
from oslo.distributed.collectives import all_gather_objects, failing_together
from oslo.distributed.mesh import Mesh
from oslo.training.checkpoints import state_file
from oslo.training.checkpoints.state_file import RANKS_FILE, WHOLE, Stored

_BLOCK = 1 << 22  # bytes


def _checksum(path: Path) -> str:
    """The file's size and CRC-32, as SIZE:CRC."""
    crc = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            crc = zlib.crc32(block, crc)
        return f"{file.tell()}:{crc:08x}"


def add_checksums(folder: Path, stored: Stored, mesh: Mesh) -> None:
    """Reads back each file that a resume needs, and writes the state file again with their checksums.

    Call it on every rank, once the checkpoint is in place. The ranks that wrote them share the reading.
    """
    names: list[str] = []
    with failing_together(mesh.world):
        if mesh.world.rank == 0:
            inner = filter(Path.is_file, (folder / stored.folder).rglob("*"))
            names = [stored.manifest, *Manifest.read(folder / stored.manifest).file_sizes]
            names += sorted(path.relative_to(folder).as_posix() for path in inner)
    names = all_gather_objects(names, mesh.world)[0]
    with failing_together(mesh.world):
        share = names[mesh.holders.rank :: mesh.holders.size] if mesh.expert_gradient.rank == 0 else []
        mine = {name: _checksum(folder / name) for name in share}
    for checksums in all_gather_objects(mine, mesh.world):
        stored.checksums.update(checksums)
    with failing_together(mesh.world):
        if mesh.world.rank == 0:
            state_file.write(folder, stored)


def check(folder: Path, world: Axis) -> None:
    """Raises OSError on every rank if the checkpoint is damaged, and names the newest intact one before it."""
    damage = damage_in(folder, world)
    if damage is None:
        return
    beside = state_file.periodic(folder.parent)
    older = beside[: beside.index(folder)] if folder in beside else beside
    for name in reversed(all_gather_objects([path.name for path in older], world)[0]):
        other = folder.parent / name
        if damage_in(other, world) is None:
            raise OSError(
                f"{damage} {other} is intact: continue from it with --resume {other}, or give it to train as "
                "resume_from."
            )
    raise OSError(f"{damage} There is no intact older checkpoint beside it. Restore a copy, or start the run again.")


def damage_in(folder: Path, world: Axis) -> str | None:
    """What is wrong with the checkpoint, or None. The ranks share the reading, and all get the same answer."""
    damage = None
    try:
        stored = state_file.read(folder)
        for name in sorted(stored.checksums)[world.rank :: world.size]:
            _compare(folder / name, stored.checksums[name])
        if not stored.checksums and world.rank == 0:
            _check_structure(folder, stored)
    except OSError as error:
        damage = str(error)
    return next(filter(None, all_gather_objects(damage, world)), None)


def _compare(path: Path, expected: str) -> None:
    if not path.is_file():
        raise OSError(f"{path} is missing.")
    size = path.stat().st_size
    saved_size = str(expected).partition(":")[0]
    if str(size) != saved_size:
        raise OSError(f"{path} is damaged or truncated: it has {size} bytes, and was saved with {saved_size}.")
    if _checksum(path) != expected:
        raise OSError(f"{path} is damaged: its checksum is not the one that it was saved with.")


def _check_structure(folder: Path, stored: Stored) -> None:
    """Without checksums, files that are missing or truncated still show."""
    inner = folder / stored.folder
    SplitReader(folder / stored.manifest)
    if (inner / WHOLE.manifest).is_file():
        SplitReader(inner / WHOLE.manifest)
    for path in (inner / RANKS_FILE, *inner.rglob("*.pt")):
        if not zipfile.is_zipfile(path):
            raise OSError(f"{path} is damaged, truncated or missing.")
    if stored.run.get("optimizer_held_by") != "torch" and not any(inner.glob("zero/*model_states.pt")):
        raise OSError(f"DeepSpeed's files are missing from {inner}.")
