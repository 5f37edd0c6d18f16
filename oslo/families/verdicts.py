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

from oslo.cache import cache_folder, make_private_folder

_VERSION = 1


class Verdict(NamedTuple):
    """How a check went. Each fault says in words what was wrong, or is None if that half passed."""

    unfused_fault: str | None = None
    fused_fault: str | None = None
    tensor_share: float = 0.0  # of the blocks' parameters, on the tensor rank that holds most


@functools.cache
def _code_digest() -> str:
    """A hash of oslo's own files, since another release may pass where this one fails, or the reverse."""
    digest = hashlib.blake2b()
    package = Path(__file__).parents[1]
    for path in sorted(package.rglob("*.py*")):  # an install may have .pyc files in place of .py
        if path.parent.name != "__pycache__":
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _path(subject: str) -> Path:
    key = repr((_VERSION, subject, _code_digest(), str(torch.__version__), transformers.__version__))
    name = hashlib.blake2b(key.encode(), digest_size=16).hexdigest()
    return cache_folder("verdicts") / f"{name}.json"


def recall(subject: str) -> Verdict | None:
    """The stored verdict on `subject`, a text that says what was checked. None if its file is missing or damaged."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        stored = json.loads(_path(subject).read_bytes())
        return Verdict(stored["unfused_fault"], stored["fused_fault"], stored.get("tensor_share", 0.0))
    return None


def remember(subject: str, verdict: Verdict) -> None:
    """Stores the verdict atomically. A cache that cannot be written costs only the time of the next check."""
    path = _path(subject)
    with suppress(OSError):
        make_private_folder(path.parent)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False, encoding="utf-8") as file:
            json.dump({"version": _VERSION, "subject": subject, **verdict._asdict()}, file)
        os.replace(file.name, path)
