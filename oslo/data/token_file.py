"""Megatron's pair of `.bin` and `.idx` files: reading it, and replacing it atomically. See docs/data.md.

The `.idx` file says where each document lies in the `.bin` file.

Two files cannot be renamed at once. So a finished pair is first named `*.ready`, the index last. From then on it is the
one that oslo reads, and the old index goes before either takes its final name.
"""

import glob
import hashlib
import os
import re
import secrets
import struct
import tempfile
from contextlib import ExitStack
from pathlib import Path
from types import TracebackType
from typing import Any, BinaryIO, Self

import numpy as np

from oslo.data.partial_files import remove_if_abandoned, writers_lock

READING_MODES = ("mmap", "lazy", "cached")
_PARTIAL = re.compile(r"(\.partial-[0-9a-f]{8})(\.lock)?$")
PathPrefix = str | os.PathLike[str]

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype, sequences, documents + 1
_DTYPES = {code: np.dtype(name) for code, name in {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}.items()}
# oslo's one addition, after all that Megatron reads: a mark, its version, and a digest of the `.bin` file.
_TRAILER = struct.Struct("<4sI8s")
_MARK = b"OSLO"
_TRAILER_VERSION = 1
_SAMPLES, _SAMPLE_BYTES = 32, 4096


def check_reading_mode(mode: str) -> None:
    if mode not in READING_MODES:
        raise ValueError(f"binarization_impl must be one of {READING_MODES}, not {mode!r}.")


def _paths(prefix: PathPrefix, ending: str = "") -> tuple[Path, Path]:
    stem = os.fspath(prefix)
    stem = stem[:-4] if stem.endswith((".bin", ".idx")) else stem
    return Path(f"{stem}.bin{ending}"), Path(f"{stem}.idx{ending}")


def _lock_of(partial: Path) -> Path:
    return partial.with_name(f"{partial.name}.lock")


class TokenFile:
    """Reads a `.bin` and `.idx` pair. It holds the `.bin` open, so replacing the pair meanwhile changes nothing."""

    def __init__(self, prefix: PathPrefix, mode: str = "mmap") -> None:
        check_reading_mode(mode)
        (tokens, index), ready = _paths(prefix), _paths(prefix, ".ready")
        if ready[1].exists():
            tokens = ready[0] if ready[0].exists() else tokens
            index = ready[1]
        for path in (index, tokens):
            if not path.is_file():
                raise FileNotFoundError(f"{path} is missing. `oslo preprocess` makes a .bin file and its .idx file.")
        self.dtype, self.edges = _read_index(index, tokens)
        self._file = tokens.open("rb", buffering=0)
        self._whole: Any = None
        if mode == "cached" or not self.edges[-1]:
            self._whole = np.fromfile(self._file, self.dtype)
        elif mode == "mmap" or not hasattr(os, "pread"):
            self._whole = np.memmap(self._file, self.dtype, "r")

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    def __len__(self) -> int:
        return len(self.edges) - 1

    def read(self, start: int, stop: int) -> np.ndarray:
        if self._whole is not None:
            return self._whole[start:stop]
        # By position, since forked workers share the file's cursor.
        size = self.dtype.itemsize
        return np.frombuffer(
            os.pread(self._file.fileno(), (stop - start) * size, start * size), self.dtype, stop - start
        )


class TokenWriter:
    """The pair takes effect when the `with` block ends without an error."""

    def __init__(self, prefix: PathPrefix, vocabulary: int) -> None:
        self._prefix = prefix
        self.dtype = np.dtype("<u2" if vocabulary < 65_500 else "<i4")
        self._partial = _paths(prefix, f".partial-{secrets.token_hex(4)}")

    def __enter__(self) -> Self:
        folder = self._partial[0].parent
        folder.mkdir(parents=True, exist_ok=True)
        self._complete()
        self._remove_abandoned()
        with ExitStack() as stack:
            lock = _lock_of(self._partial[0])
            stack.callback(lock.unlink, missing_ok=True)
            stack.enter_context(writers_lock(lock))
            for path in self._partial:
                stack.callback(path.unlink, missing_ok=True)
            self._lengths = stack.enter_context(tempfile.TemporaryFile(dir=folder))
            self._tokens = stack.enter_context(self._partial[0].open("xb"))
            self._opened = stack.pop_all()
        return self

    def _remove_abandoned(self) -> None:
        """What writers of this pair have left when they were killed."""
        tokens = _paths(self._prefix)[0]
        names = [path.name for path in tokens.parent.glob(f"{glob.escape(tokens.stem)}.*.partial-*")]
        for ending in {found[1] for name in names if (found := _PARTIAL.search(name))}:
            partials = _paths(self._prefix, ending)
            lock = _lock_of(partials[0])
            remove_if_abandoned([*partials, lock], lock)

    def add(self, tokens: np.ndarray, lengths: np.ndarray) -> None:
        """Documents of these lengths, end to end."""
        self._tokens.write(tokens.astype(self.dtype, copy=False).tobytes())
        self._lengths.write(lengths.astype("<i4", copy=False).tobytes())

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        with self._opened:
            if error is None:
                self._commit()

    def _commit(self) -> None:
        _sync(self._tokens)
        self._tokens.close()
        self._lengths.flush()
        with self._partial[1].open("xb") as index:
            lengths = np.memmap(self._lengths, "<i4", "r") if self._lengths.tell() else np.empty(0)
            write_index(index, self.dtype, lengths, self._partial[0])
            _sync(index)
        for partial, ready in zip(self._partial, _paths(self._prefix, ".ready"), strict=True):
            os.replace(partial, ready)
        self._complete()

    def _complete(self) -> None:
        final, ready = _paths(self._prefix), _paths(self._prefix, ".ready")
        if ready[1].exists():
            final[1].unlink(missing_ok=True)
            for source, target in zip(ready, final, strict=True):
                if source.exists():
                    os.replace(source, target)


def _sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def _digest(tokens: Path) -> bytes:
    """Of evenly spaced samples, so that it costs the same for any size."""
    digest = hashlib.blake2b(digest_size=8)
    size = tokens.stat().st_size
    with tokens.open("rb") as file:
        for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
            file.seek(start)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.digest()


def write_index(file: BinaryIO, dtype: np.dtype, lengths: np.ndarray, tokens: Path) -> None:
    """Each document is one sequence. `lengths` may be a memory map, and is read a block at a time."""
    code = next(code for code, known in _DTYPES.items() if known == dtype)
    count = len(lengths)
    block = 1 << 18
    file.write(_HEADER.pack(_MAGIC, 1, code, count, count + 1))
    for start in range(0, count, block):
        file.write(lengths[start : start + block].astype("<i4").tobytes())
    offset = 0
    for start in range(0, count, block):
        sizes = lengths[start : start + block].astype("<i8") * dtype.itemsize
        file.write((offset + sizes.cumsum() - sizes).astype("<i8").tobytes())
        offset += int(sizes.sum())
    for start in range(0, count + 1, block):
        file.write(np.arange(start, min(start + block, count + 1), dtype="<i8").tobytes())
    file.write(_TRAILER.pack(_MARK, _TRAILER_VERSION, _digest(tokens)))


def _read_index(path: Path, tokens: Path) -> tuple[np.dtype, np.ndarray]:
    """Checks all of it, against itself and against the `.bin` file.

    Returns:
        The tokens' dtype, and the edges (documents + 1): where each starts, and the last ends, in tokens.
    """
    with path.open("rb") as file:
        header = file.read(_HEADER.size)
        size = os.fstat(file.fileno()).st_size
        if not _MAGIC.startswith(header[: len(_MAGIC)]):
            raise OSError(f"{path} is not a token index in Megatron's format. Make one with `oslo preprocess`.")
        if len(header) < _HEADER.size:
            raise OSError(f"{path} is truncated: it ends within its header.")
        _, version, code, sequences, boundaries = _HEADER.unpack(header)
        if version != 1 or code not in _DTYPES:
            raise OSError(f"{path} has version {version} and type code {code}. oslo reads integer tokens of version 1.")
        if (extra := size - (_HEADER.size + 12 * sequences + 8 * boundaries)) < 0:
            raise OSError(f"{path} is truncated: it lacks {-extra} bytes.")
        lengths, offsets = np.fromfile(file, "<i4", sequences), np.fromfile(file, "<i8", sequences)
        documents = np.fromfile(file, "<i8", boundaries)
        trailer = file.read(_TRAILER.size + 1)

    is_ours = extra == _TRAILER.size and trailer.startswith(_MARK)
    if not is_ours and (extra not in (0, sequences) or trailer.startswith(_MARK)):  # Megatron may add a byte for each
        raise OSError(f"{path} is damaged or truncated: it has {extra} bytes that belong to nothing.")
    dtype = _DTYPES[code]
    starts = np.zeros(sequences + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=starts[1:])
    if (lengths < 0).any() or not np.array_equal(offsets, starts[:-1] * dtype.itemsize):
        raise OSError(f"{path} is damaged: its offsets do not follow from its lengths.")
    if not boundaries or documents[0] or documents[-1] != sequences or (documents[1:] < documents[:-1]).any():
        raise OSError(f"{path} is damaged: its documents do not cover its sequences in order.")
    if (found := tokens.stat().st_size) != (expected := int(starts[-1]) * dtype.itemsize):
        raise OSError(f"{tokens} is truncated, or is not the pair of {path}: it has {found} bytes, not {expected}.")
    if is_ours:
        _, version, digest = _TRAILER.unpack(trailer)
        if version != _TRAILER_VERSION:
            raise OSError(f"{path} is damaged, or is from a later oslo: its trailer has version {version}.")
        if digest != _digest(tokens):
            raise OSError(f"{tokens} is not the pair of {path}: it has the right size, but other tokens.")
    return dtype, starts[documents]
