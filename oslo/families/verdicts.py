"""Remembers on disk how a config's check went, so that the same one is not run twice."""

import functools
import hashlib
import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

from oslo.cache import cache_folder

_VERSION = 1


class Verdict(NamedTuple):
    """What went wrong, in words, without and with the fused kernels."""

    unfused_fault: str | None = None
    fused_fault: str | None = None


@functools.cache
def _code_digest() -> str:
    """Of oslo's own files, since another release may pass where this one fails, or the reverse."""
    digest = hashlib.blake2b()
    for path in sorted(Path(__file__).parents[1].rglob("*.py*")):
        if path.parent.name != "__pycache__":
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _path(subject: str) -> Path:
    key = repr((_VERSION, subject, _code_digest(), str(torch.__version__), transformers.__version__))
    return cache_folder("verdicts") / f"{hashlib.blake2b(key.encode(), digest_size=16).hexdigest()}.json"


def recall(subject: str) -> Verdict | None:
    """`subject` says what was checked. A file that is missing or damaged means that it is checked again."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        stored = json.loads(_path(subject).read_bytes())
        return Verdict(stored["unfused_fault"], stored["fused_fault"])
    return None


def remember(subject: str, verdict: Verdict) -> None:
    """A cache that cannot be written costs only the time of the next check."""
    path = _path(subject)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False, encoding="utf-8") as file:
            json.dump({"version": _VERSION, "subject": subject, **verdict._asdict()}, file)
        os.replace(file.name, path)
