"""Megatron's `.idx` file, which says where each document lies in its `.bin` file: docs/data.md."""

import hashlib
import os
import struct
from pathlib import Path
from typing import BinaryIO

import numpy as np

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype, sequences, documents + 1
_DTYPES = {code: np.dtype(name) for code, name in {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}.items()}
# oslo's one addition, after all that Megatron reads: a mark, its version, and a digest of the `.bin` file.
_TRAILER = struct.Struct("<4sI8s")
_MARK = b"OSLO"
_TRAILER_VERSION = 1
_SAMPLES, _SAMPLE_BYTES = 32, 4096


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


def read_index(path: Path, tokens: Path) -> tuple[np.dtype, np.ndarray]:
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
