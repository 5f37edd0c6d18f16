"""The JSON file that makes a folder a trainer's checkpoint, and how such folders are found. See docs/runs.md."""

import datetime
import json
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from oslo.checkpoint.folder import Names, current, replace_text
from oslo.checkpoint.versioned import read_versioned
from oslo.optim.checksums import Checksums
from oslo.optim.resume import TRAINED, reporting_damage
from oslo.training.state import TrainerState

FORMAT = "oslo-trainer"
VERSION = 1  # Readers skip keys that they do not know, except in "state". So a new key outside it needs no new version.
STATE_FILE = "oslo_trainer.json"
RANKS_FILE = "ranks.pt"
_FINISHED_FILE = "run_finished"
WHOLE = Names()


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
        return (TRAINED if self.run.get("adapter") else WHOLE).manifest

    @property
    def template_date(self) -> datetime.date | None:
        """The one that its run's chat template wrote, if it wrote any."""
        date = self.record.get("template_date")
        return datetime.date.fromisoformat(date) if date else None


_STORED = TypeAdapter(Stored)


def path_in(folder: Path) -> Path | None:
    """The state file that belongs to the folder's weights. After a kill, it may still be in a hidden subfolder."""
    found = [current(folder, names, STATE_FILE) for names in (WHOLE, TRAINED)]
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
