"""Finds the damage in a checkpoint, and an intact checkpoint beside a damaged one."""

import zipfile
from pathlib import Path

from oslo.checkpoint.split import SplitReader
from oslo.distributed.axis import Axis
from oslo.distributed.collectives import all_gather_objects, failing_together
from oslo.optim import checksums
from oslo.training.checkpoints import saving, state_file
from oslo.training.checkpoints.state_file import RANKS_FILE, WHOLE, Stored


def open_intact(path: Path, world: Axis) -> tuple[Path, Stored]:
    """The checkpoint at `path` or the latest in it, with its state. Call it on every rank.

    Raises:
        OSError: if it is damaged. The message names the newest intact one before it.
    """
    with failing_together(world):
        folder = saving.find(path)
    damage = damage_in(folder, world)
    if damage is None:
        with failing_together(world):
            return folder, state_file.read(folder)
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
        checksums.check_share(folder, stored.checksums, world)
        if not stored.checksums and world.rank == 0:
            _check_structure(folder, stored)
    except OSError as error:
        damage = str(error)
    return next(filter(None, all_gather_objects(damage, world)), None)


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
