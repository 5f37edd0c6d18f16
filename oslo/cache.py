"""Where oslo keeps what it can compute again. Anything there may be deleted between runs."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path:
    """The folder for one kind of entry, under `OSLO_CACHE` or else the user's cache. It may not exist yet."""
    if chosen := os.environ.get("OSLO_CACHE"):
        return Path(chosen, name).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "oslo", name).expanduser()


def make_private_folder(folder: Path) -> None:
    """Makes the folder and any missing parents, for this user alone. One that exists keeps its mode."""
    for path in (*reversed(folder.parents), folder):
        if not path.is_dir():
            path.mkdir(0o700, exist_ok=True)
