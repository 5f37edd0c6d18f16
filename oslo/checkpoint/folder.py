"""Replaces the checkpoint in a folder, so that a kill or a full disk at any moment leaves a whole one.

A loader starts from an entry file: `model.safetensors`, else the index of several such files, else a split checkpoint's
manifest. A save writes everything in a hidden folder, and moves its weights in beside the old ones. One rename or
unlink then makes its entry the first that a loader finds. The configs follow, and until they have, oslo reads them from
the hidden folder.

`replace_folder` is for readers that take any folder of a checkpoint's name for a whole one, as transformers' Trainer
does.
"""

import json
import os
import re
import secrets
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_ID = "[0-9a-f]{8}"
_SEAL = ".entry"  # in a hidden folder whose files are complete: the name of its entry file
_REPLACED = "_replaced-checkpoint"  # transformers' Trainer neither resumes from such a name nor uploads it


@dataclass(frozen=True)
class FileNames:
    """The files of a checkpoint. Each `variant` is a checkpoint of its own."""

    variant: str | None = None

    def _stem(self, stem: str) -> str:
        return f"{stem}.{self.variant}" if self.variant else stem

    @property
    def merged(self) -> str:
        return f"{self._stem('model')}.safetensors"

    @property
    def index(self) -> str:
        return f"{self._stem('model.safetensors.index')}.json"

    @property
    def manifest(self) -> str:
        return f"{self._stem('oslo_split')}.json"

    @property
    def entries(self) -> tuple[str, ...]:
        """In the order in which loaders look for them."""
        return self.merged, self.index, self.manifest

    def part(self, save_id: str, rank: int) -> str:
        return f"{self._stem('oslo_split')}-{save_id}-{rank:05}.safetensors"

    def hidden(self, save_id: str) -> str:
        return f"{self._stem('.oslo-saving')}-{save_id}"

    def is_weights(self, name: str) -> bool:
        """Whether it is named like a file that an index or a manifest lists."""
        merged, split = (re.escape(self._stem(stem)) for stem in ("model", "oslo_split"))
        pattern = rf"({merged}-\d{{5}}-of-\d{{5}}(-{_ID})?|{split}-{_ID}-\d{{5}})\.safetensors"
        return re.fullmatch(pattern, name) is not None

    def hidden_folders(self, folder: Path) -> list[Path]:
        pattern = re.compile(re.escape(self.hidden("")) + _ID)
        return [path for path in folder.iterdir() if pattern.fullmatch(path.name)] if folder.is_dir() else []


def live_entry(folder: Path, names: FileNames) -> str | None:
    return next((entry for entry in names.entries if (folder / entry).is_file()), None)


def _took_effect(hidden: Path, names: FileNames) -> bool:
    try:
        entry = (hidden / _SEAL).read_text(encoding="utf-8")
    except OSError:
        return False
    return entry == live_entry(hidden.parent, names) and not (hidden / entry).exists()


def current(folder: Path, names: FileNames, config_file: str) -> Path:
    """Where the config that belongs to the folder's weights is."""
    waiting = (hidden / config_file for hidden in names.hidden_folders(folder) if _took_effect(hidden, names))
    return next((path for path in waiting if path.is_file()), folder / config_file)


@dataclass(frozen=True)
class Save:
    """Any rank may write in `path`. One rank begins the save, and commits or discards it."""

    folder: Path
    names: FileNames
    id: str

    @classmethod
    def begin(cls, folder: Path, names: FileNames) -> "Save":
        if folder.is_file():
            raise NotADirectoryError(f"Cannot save the model in {folder}, which is a file. Give a folder.")
        for hidden in names.hidden_folders(folder):
            cls(folder, names, hidden.name.rpartition("-")[2]).close()  # of a save that was killed
        save = cls(folder, names, secrets.token_hex(4))
        save.path.mkdir(parents=True)
        return save

    @property
    def path(self) -> Path:
        return self.folder / self.names.hidden(self.id)

    def commit(self, entry: str) -> list[str]:
        """Makes what has been written the folder's checkpoint. Returns the names of its files."""
        written = self._files()
        weights = list(filter(self.names.is_weights, written))
        (self.path / _SEAL).write_text(entry, encoding="utf-8")
        sync_tree(self.path)
        if any((self.folder / name).exists() for name in weights):
            self._rename_old_weights()
        for name in weights:
            os.replace(self.path / name, self.folder / name)
        sync(self.folder)

        os.replace(self.path / entry, self.folder / entry)
        for name in reversed(self.names.entries[: self.names.entries.index(entry)]):
            (self.folder / name).unlink(missing_ok=True)
        sync(self.folder)

        self.close()
        remove_stale_weights(self.folder, self.names, written)
        return written

    def close(self) -> None:
        """Completes a save that has taken effect, and discards any other."""
        if _took_effect(self.path, self.names):
            for name in self._files():
                if "/" in name:
                    (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                os.replace(self.path / name, self.folder / name)
            sync(self.folder)
        with suppress(OSError):
            (self.path / _SEAL).unlink()  # first: without its entry, a sealed folder would seem to have taken effect
        shutil.rmtree(self.path, ignore_errors=True)

    def _files(self) -> list[str]:
        """What has been written and not yet moved, by path within the folder."""
        paths = [path.relative_to(self.path) for path in self.path.rglob("[!.]*") if path.is_file()]
        return sorted(path.as_posix() for path in paths)

    def _rename_old_weights(self) -> None:
        """Gives the old index's files second names and points it at those, since the new files need the first."""
        try:
            index = json.loads((self.folder / self.names.index).read_text(encoding="utf-8"))
            old = {name for name in index["weight_map"].values() if self.names.is_weights(name)}
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            return  # no checkpoint needs them
        suffix = f"-{self.id}.safetensors"
        in_the_way = (name for name in old if (self.path / name).exists() and (self.folder / name).exists())
        aliases = {name: name.removesuffix(".safetensors") + suffix for name in in_the_way}
        for name, alias in aliases.items():
            try:
                os.link(self.folder / name, self.folder / alias)
            except OSError:  # a file system without hard links
                shutil.copyfile(self.folder / name, self.path / ".copy")
                sync(self.path / ".copy")
                os.replace(self.path / ".copy", self.folder / alias)
        index["weight_map"] = {key: aliases.get(name, name) for key, name in index["weight_map"].items()}
        replace_text(self.folder / self.names.index, json.dumps(index), self.path / ".index")
        sync(self.folder)


def remove_stale_weights(folder: Path, names: FileNames, kept: list[str]) -> None:
    """Entries first, so that none is left to list a missing file."""
    for name in (*names.entries, *filter(names.is_weights, os.listdir(folder))):
        if name not in kept:
            (folder / name).unlink(missing_ok=True)


def replace_folder(written: Path, folder: Path) -> None:
    """Gives a folder that has been written beside `folder` its name, in place of any folder that has it."""
    sync_tree(written)
    replaced = folder.with_name(_REPLACED)
    shutil.rmtree(replaced, ignore_errors=True)
    if folder.exists():
        folder.rename(replaced)
    written.rename(folder)
    sync(folder.parent)
    shutil.rmtree(replaced, ignore_errors=True)


def replace_text(path: Path, text: str, partial: Path) -> None:
    """Replaces a file atomically, by way of `partial`, a path on the same file system."""
    partial.write_text(text, encoding="utf-8")
    sync(partial)
    os.replace(partial, path)


def sync_tree(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        sync(path)


def sync(path: Path) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    except PermissionError:  # Windows cannot open a folder
        return
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # nor can every file system sync one
            raise
    finally:
        os.close(descriptor)
