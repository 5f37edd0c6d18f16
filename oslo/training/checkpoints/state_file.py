"""The JSON file that makes a folder a trainer's checkpoint, and how an intact one is found. See docs/training.md."""

import datetime
import json
import re
import shutil
import zipfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from oslo.checkpoint.checksums import Checksums, check_share
from oslo.checkpoint.folder import FileNames, current, replace_text
from oslo.checkpoint.split import SplitReader
from oslo.checkpoint.versioned import read_versioned
from oslo.distributed.axis import Axis
from oslo.distributed.collectives import all_gather_objects, failing_together
from oslo.optim.resume import TRAINED, reporting_damage
from oslo.training.state import TrainerState

FORMAT = "oslo-trainer"
VERSION = 1  # Readers skip keys that they do not know, except in "state". So a new key outside it needs no new version.
STATE_FILE = "oslo_trainer.json"
RANKS_FILE = "ranks.pt"
_FINISHED_FILE = "run_finished"
_WHOLE = FileNames()


@dataclass
class Stored:
    """The contents of a state file. Older ones have no `record`, `checksums` or `replaces`."""

    folder: str  # the subfolder with the optimizer's state
    run: dict[str, Any]
    layout: dict[str, Any]
    state: TrainerState
    record: dict[str, Any] = field(default_factory=dict)
    checksums: Checksums = field(default_factory=dict)
    replaces: list[str] = field(default_factory=list)  # its run's checkpoints that are to go once it is saved

    @property
    def manifest(self) -> str:
        """The name of the file that lists the weights."""
        return (TRAINED if self.run.get("adapter") else _WHOLE).manifest

    @property
    def template_date(self) -> datetime.date | None:
        """The one that its run's chat template wrote, if it wrote any."""
        date = self.record.get("template_date")
        return datetime.date.fromisoformat(date) if date else None


_STORED = TypeAdapter(Stored)


def path_in(folder: Path) -> Path | None:
    """The state file that belongs to the folder's weights. After a kill, it may still be in a hidden subfolder."""
    found = [current(folder, names, STATE_FILE) for names in (_WHOLE, TRAINED)]
    return max(filter(Path.is_file, found), key=lambda path: len(path.parts), default=None)


def step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("checkpoint-"))


def numbered_folders(output_dir: Path) -> list[Path]:
    """Everything there that is named like a periodic checkpoint, whole or not, oldest first."""
    found = [path for path in output_dir.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(found, key=step_of)


def periodic(output_dir: Path) -> list[Path]:
    """The checkpoints that a trainer has saved there, oldest first."""
    return list(filter(path_in, numbered_folders(output_dir)))


def find(folder: Path) -> Path:
    """The folder itself, or the latest checkpoint in it."""
    if path_in(folder):
        return folder
    if found := periodic(folder):
        return found[-1]
    raise FileNotFoundError(f"{folder} is not a trainer's checkpoint, and holds none: it has no {STATE_FILE}.")


def remove(folder: Path) -> None:
    (folder / STATE_FILE).unlink(missing_ok=True)  # first, so that what a kill leaves is not taken for a checkpoint
    shutil.rmtree(folder, ignore_errors=True)


def mark_finished(folder: Path) -> None:
    """Notes in a run's last checkpoint that the run went on to its end."""
    with suppress(OSError):  # at worst, a rerun asks for --resume
        (folder / _FINISHED_FILE).touch()


def is_finished(folder: Path) -> bool:
    return (folder / _FINISHED_FILE).exists()


def write(folder: Path, stored: Stored) -> None:
    """Replaces the folder's state file atomically."""
    contents = {"format": FORMAT, "version": VERSION, **vars(stored), "state": vars(stored.state)}
    replace_text(folder / STATE_FILE, json.dumps(contents), folder / f".{STATE_FILE}.partial")


def read(folder: Path) -> Stored:
    """Raises OSError if the file is damaged, or of a later version."""
    path = path_in(folder) or folder / STATE_FILE
    with reporting_damage(path):
        stored = _STORED.validate_python(read_versioned(path, FORMAT, VERSION))
        # The trainer opens and removes these paths, so none may lead out of the run's folder.
        for name in (stored.folder, *stored.state.checkpoints, *stored.replaces):
            if not re.fullmatch(r"optimizer-[0-9a-f]{8}|checkpoint-\d+", name):
                raise ValueError(f"{name!r} is not the name of a checkpoint's folder")
    return stored


def open_intact(path: Path, world: Axis) -> tuple[Path, Stored]:
    """The checkpoint at `path` or the latest in it, with its state. Call it on every rank.

    Raises:
        OSError: if it is damaged. The message names the newest intact one before it.
    """
    with failing_together(world):
        folder = find(path)
    damage = damage_in(folder, world)
    if damage is None:
        with failing_together(world):
            return folder, read(folder)
    beside = periodic(folder.parent)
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
        stored = read(folder)
        check_share(folder, stored.checksums, world)
        if not stored.checksums and world.rank == 0:
            _check_structure(folder, stored)
    except OSError as error:
        damage = str(error)
    return next(filter(None, all_gather_objects(damage, world)), None)


def _check_structure(folder: Path, stored: Stored) -> None:
    """Without checksums, files that are missing or truncated still show."""
    inner = folder / stored.folder
    SplitReader(folder / stored.manifest)
    if (inner / _WHOLE.manifest).is_file():
        SplitReader(inner / _WHOLE.manifest)
    for path in (inner / RANKS_FILE, *inner.rglob("*.pt")):
        if not zipfile.is_zipfile(path):
            raise OSError(f"{path} is damaged, truncated or missing.")
    if stored.run.get("optimizer_held_by") != "torch" and not any(inner.glob("zero/*model_states.pt")):
        raise OSError(f"DeepSpeed's files are missing from {inner}.")
