"""oslo's JSON files, each of which begins with the name and the version of its format."""

import json
from pathlib import Path
from typing import Any


def read_versioned(path: Path, name: str, version: int, way_out: str = "Upgrade oslo.") -> dict[str, Any]:
    """The fields of a file of that version or an earlier one.

    Another version is an OSError. Any other fault is for the caller to report as damage.
    """
    stored = json.loads(path.read_bytes())
    if stored["format"] != name:
        raise ValueError(f"its format is {stored['format']!r}")
    if stored["version"] not in range(1, version + 1):
        found = stored["version"]
        raise OSError(f"{path} has format version {found!r}, and this oslo reads up to {version}. {way_out}")
    return stored
