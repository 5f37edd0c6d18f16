"""`oslo_adapter.json`: how the base was loaded when an adapter was trained. See docs/checkpoints.md."""

import json
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from oslo.checkpoint.versioned import read_versioned, reporting_damage

FILE = "oslo_adapter.json"
FORMAT = "oslo-adapter"
VERSION = 1
LOCATION = ("revision", "subfolder", "variant")


class BaseRecord(BaseModel, frozen=True):
    """
    Attributes:
        location: the base's `revision`, `subfolder` and `variant`, where they were given.
        config: the fields in which the trained model's config differed from the base's, by dotted name.
        changed_base: the base's name, if another adapter had been merged into it. It then cannot serve as the base.
    """

    location: dict[str, str] = {}
    config: dict[str, Any] = {}
    changed_base: str | None = None

    def write(self, folder: Path) -> None:
        text = json.dumps({"format": FORMAT, "version": VERSION, **self.model_dump()}, indent=1)
        (folder / FILE).write_text(text + "\n", encoding="utf-8")

    @classmethod
    def read(cls, path: Path) -> Self:
        with reporting_damage(path):
            stored = read_versioned(path, FORMAT, VERSION)
            record = cls(**{name: stored[name] for name in cls.model_fields})
            if unknown := record.location.keys() - set(LOCATION):
                raise ValueError(f"its location has {min(unknown)!r}")
        return record
