"""The JSON file that makes a folder a trainer's checkpoint, and how such folders are found. See docs/runs.md."""

import datetime
import json
import os
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from oslo.checkpoint.folder import Names, current, sync
from oslo.training.state import TrainerState

FORMAT = "oslo-trainer"
VERSION = 1  # Readers skip keys that they do not know, except in "state". So a new key outside it needs no new version.
STATE_FILE = "oslo_trainer.json"
RANKS_FILE = "ranks.pt"
_FINISHED_FILE = "run_finished"
WHOLE = Names()
TRAINED = Names("trained")  # with an adapter, only what is trained is saved


@dataclass
class Stored:
    """The contents of a state file. Older ones have no `record`, `checksums` or `replaces`."""

    folder: str  # the subfolder with the optimizer's state
    run: dict[str, Any]
    layout: dict[str, Any]
    state: TrainerState
    record: dict[str, Any] = field(default_factory=dict)
    checksums: dict[str, str] = field(default_factory=dict)  # by path within the checkpoint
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
    partial = folder / f".{STATE_FILE}.partial"
    partial.write_text(json.dumps(contents), encoding="utf-8")
    sync(partial)
    os.replace(partial, folder / STATE_FILE)


def read(folder: Path) -> Stored:
    """Raises OSError if the file is damaged, or of a later version."""
    path = path_in(folder) or folder / STATE_FILE
    try:
        contents = json.loads(path.read_bytes())
        if contents["format"] != FORMAT:
            raise ValueError(f"its format is {contents['format']!r}")
        if contents["version"] != VERSION:
            raise OSError(f"{path} has version {contents['version']!r}, and this oslo reads {VERSION}. Upgrade oslo.")
        state = TrainerState(**contents["state"])
        state.history = {name: [(step, value) for step, value in rows] for name, rows in state.history.items()}
        optional: dict[str, Any] = {key: dict(contents.get(key, {})) for key in ("record", "checksums")}
        optional["replaces"] = list(contents.get("replaces", ()))
        stored = Stored(contents["folder"], dict(contents["run"]), dict(contents["layout"]), state, **optional)
        _check_names(stored)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise OSError(f"{path} is damaged or incomplete: {type(error).__name__}: {error}.") from error
    return stored


def _check_names(stored: Stored) -> None:
    """The trainer opens and removes these paths, so none may lead out of the run's folder."""
    for name in (stored.folder, *stored.state.checkpoints, *stored.replaces):
        if not re.fullmatch(r"optimizer-[0-9a-f]{8}|checkpoint-\d+", name):
            raise ValueError(f"{name!r} is not the name of a checkpoint's folder")
    for name in stored.checksums:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise ValueError(f"{name!r} is not a file in the checkpoint")
