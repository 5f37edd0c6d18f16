"""oslo's JSON files, each of which begins with the name and the version of its format."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import ValidationError


@contextmanager
def reporting_damage(path: Path) -> Iterator[None]:
    """Turns a fault that the body finds in the file's contents into an OSError that names the file."""
    try:
        yield
    except (ValueError, LookupError, TypeError, RecursionError, OverflowError) as error:
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
        if isinstance(error, ValidationError):
            fault = error.errors()[0]
            cause = f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}"
        raise OSError(f"{path} is damaged or incomplete: {cause}.") from error


def read_versioned(path: Path, name: str, version: int, way_out: str = "Upgrade oslo.") -> dict[str, Any]:
    """The fields of a file of that version or an earlier one.

    Another version is an OSError. Any other fault is for `reporting_damage`.
    """
    stored = json.loads(path.read_bytes())
    if stored["format"] != name:
        raise ValueError(f"its format is {stored['format']!r}")
    if stored["version"] not in range(1, version + 1):
        found = stored["version"]
        raise OSError(f"{path} has format version {found!r}, and this oslo reads up to {version}. {way_out}")
    return stored
