"""The tokens of many records: in memory, or mapped from a file of the cache. docs/data.md has the file's format."""

import hashlib
import json
import os
import struct
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any, Self

import numpy as np

VERSION = 2  # of the file. Raise it as well whenever the same records would get other tokens or labels.
TOKEN = np.dtype("<i4")
ROW = np.dtype(
    [
        ("start", "<i8"),  # among all the tokens
        ("length", "<i8"),
        ("first_target", "<i4"),  # the place of its first predicted token, or its length if it has none
        ("label", "<i4"),  # a classifier's, or -1
        ("largest", "<i4"),  # of its tokens and their labels
        ("source", "<i4"),  # in RecordFindings.sources
        ("number", "<i8"),  # of its line or row there
        ("part", "<i4"),  # which of its record's sequences it is, from 0
        ("digest", "<u8"),
        ("is_cut", "?"),
    ]
)
_MAGIC = b"OSLOREC\0"
_TRAILER = struct.Struct("<8sIQQQ")  # the magic, the version, and the numbers of tokens, rows and bytes of the report
_CHECKSUM = struct.Struct("<I")


@dataclass
class RecordFindings:
    """What was found out about the records as they were read. Each counter counts records."""

    sources: list[list[str]] = field(default_factory=list)  # the words before and after a record's number
    unused: Counter[str] = field(default_factory=Counter)  # by the field's name
    remarks: Counter[str] = field(default_factory=Counter)
    stop_tokens: list[int] = field(default_factory=list)
    date: str | None = None  # in ISO form, if a chat template read it

    def add(self, other: "RecordFindings") -> None:
        self.unused.update(other.unused)
        self.remarks.update(other.remarks)
        self.stop_tokens = sorted({*self.stop_tokens, *other.stop_tokens})
        self.date = self.date or other.date


@dataclass
class TokenStore:
    tokens: np.ndarray  # (tokens, 2): each id beside its label
    rows: np.ndarray  # a ROW for each sequence
    report: RecordFindings
    path: Path | None = None  # from which other processes of this machine can map it

    @classmethod
    def joined(cls, parts: Iterable["TokenStore"], report: RecordFindings) -> Self:
        tokens = [np.empty((0, 2), TOKEN)]
        rows = [np.empty(0, ROW)]
        for part in _end_to_end(parts, report):
            tokens.append(part.tokens)
            rows.append(part.rows)
        return cls(np.concatenate(tokens), np.concatenate(rows), report)

    def origin(self, row: Any) -> str:
        """Where the record came from, as in "data.jsonl, line 3"."""
        before, after = self.report.sources[row["source"]]
        return f"{before}{row['number']}{after}"


def digest_of(pairs: np.ndarray, label: int = -1) -> int:
    """Of one record's tokens and labels."""
    digest = hashlib.blake2b(pairs.astype(TOKEN, copy=False).tobytes(), digest_size=8)
    digest.update(struct.pack("<i", label))
    return int.from_bytes(digest.digest(), "little")


def _end_to_end(parts: Iterable[TokenStore], report: RecordFindings) -> Iterator[TokenStore]:
    """Makes each part's rows count from the first part's start, and adds its findings to `report`."""
    count = 0
    for part in parts:
        part.rows["start"] += count
        count += len(part.tokens)
        report.add(part.report)
        yield part


def write_store(path: Path, parts: Iterable[TokenStore], report: RecordFindings) -> None:
    """Holds one part's tokens at a time. `report` is written last, so it may grow while the parts are made."""
    checksum = token_count = 0
    tables = []
    with path.open("wb") as file:

        def write(data: bytes) -> None:
            nonlocal checksum
            checksum = zlib.crc32(data, checksum)
            file.write(data)

        for part in _end_to_end(parts, report):
            write(part.tokens.tobytes())
            tables.append(part.rows)
            token_count += len(part.tokens)
        for table in tables:
            write(table.tobytes())
        text = json.dumps(vars(report)).encode()
        write(text)
        write(_TRAILER.pack(_MAGIC, VERSION, token_count, sum(map(len, tables)), len(text)))
        file.write(_CHECKSUM.pack(checksum))


def is_whole(path: Path) -> bool:
    """Whether the file is there, of this version, and as it was written."""
    try:
        with path.open("rb") as file:
            remaining = os.fstat(file.fileno()).st_size - _CHECKSUM.size
            if remaining < _TRAILER.size:
                return False
            checksum = 0
            while block := file.read(min(remaining, 2**20)):
                checksum = zlib.crc32(block, checksum)
                remaining -= len(block)
            if file.read() != _CHECKSUM.pack(checksum):
                return False
            file.seek(-_TRAILER.size - _CHECKSUM.size, os.SEEK_END)
            return _TRAILER.unpack(file.read(_TRAILER.size))[:2] == (_MAGIC, VERSION)
    except OSError:
        return False


def map_store(path: Path) -> TokenStore:
    """The file must be whole."""
    data = np.asarray(np.memmap(path, np.uint8, "r"))
    trailer = data[-_TRAILER.size - _CHECKSUM.size : -_CHECKSUM.size]
    token_count, row_count, report_size = _TRAILER.unpack(trailer.tobytes())[2:]
    tokens, rows, text, _ = np.split(
        data, np.cumsum([token_count * 2 * TOKEN.itemsize, row_count * ROW.itemsize, report_size])
    )
    stored = json.loads(text.tobytes())
    report = RecordFindings(**stored | {name: Counter(stored[name]) for name in ("unused", "remarks")})
    return TokenStore(tokens.view(TOKEN).reshape(-1, 2), rows.view(ROW), report, path)


def _for_another_process(store: TokenStore) -> tuple[Any, tuple[Any, ...]]:
    """A rank or a loader's worker maps the file, and is not sent the tokens. Plain pickle still takes them along."""
    if store.path is not None and store.path.is_file():
        return map_store, (store.path,)
    return TokenStore, (store.tokens, store.rows, store.report)


ForkingPickler.register(TokenStore, _for_another_process)
