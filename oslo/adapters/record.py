"""`oslo_adapter.json`: how the base was loaded when an adapter was trained. See docs/checkpoints.md."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from oslo.checkpoint.versioned import read_versioned

FILE = "oslo_adapter.json"
FORMAT = "oslo-adapter"
VERSION = 1
LOCATION = ("revision", "subfolder", "variant")


@dataclass(frozen=True)
class BaseRecord:
    """
    Attributes:
        location: the base's `revision`, `subfolder` and `variant`, where they were given.
        config: the fields in which the trained model's config differed from the base's, by dotted name.
        changed_base: the base's name, if another adapter had been merged into it. It then cannot serve as the base.
    """

    location: dict[str, str] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    changed_base: str | None = None

    def write(self, folder: Path) -> None:
        text = json.dumps({"format": FORMAT, "version": VERSION, **asdict(self)}, indent=1)
        (folder / FILE).write_text(text + "\n", encoding="utf-8")

    @classmethod
    def read(cls, path: Path) -> "BaseRecord":
        try:
            stored = read_versioned(path, FORMAT, VERSION)
            if unknown := stored["location"].keys() - set(LOCATION):
                raise ValueError(f"its location has {min(unknown)!r}")
            return cls(stored["location"], {**stored["config"]}, stored["changed_base"])
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise OSError(f"{path} is damaged or incomplete: {error!r}.") from error
