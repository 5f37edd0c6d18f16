"""Tokenises records once on a machine, into a file that every rank and every later run maps.

An entry is named by a digest of all that decides its content, so none is ever stale. It is written under a lock and
renamed into place, and its checksum is tested before each use, so a damaged one is simply made again.
"""

import datetime
import errno
import hashlib
import itertools
import json
import os
import pickle
import tempfile
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import tokenizers
import transformers
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase

from oslo.cache import cache_folder, make_private_folder
from oslo.data.forms import FORMS, KEYS
from oslo.data.partial_files import remove_if_abandoned, writers_lock
from oslo.data.records import Record, RecordReader
from oslo.training.data.chunks import CHUNK_BYTES, read_chunks, tokenize_chunks
from oslo.training.data.token_store import VERSION, RecordFindings, TokenStore, is_whole, map_store, write_store
from oslo.training.data.tokenizing import ExampleTokenizer, plain_backend


class RecordFiles:
    """The records of files or hub datasets. Files are known by their bytes, so a cached one is not even parsed."""

    def __init__(self, names: Sequence[str], format: str | None = None, encoding: str | None = None) -> None:
        self._reader = RecordReader(KEYS, format, encoding, forms=FORMS, keeps_others=True)
        self._names = names

    def __iter__(self) -> Iterator[Record]:
        return self._reader.read(self._names)

    @property
    def has_pipe(self) -> bool:
        return any(isinstance(source, Path) and not source.is_file() for source in self._reader.sources(self._names))

    def identity(self) -> list[Any] | None:
        """None if a source can be read only once, as a pipe or a hub dataset can."""
        identity: list[Any] = [self._reader.format, self._reader.encoding]
        for source in self._reader.sources(self._names):
            if not isinstance(source, Path) or not source.is_file():
                return None
            with source.open("rb") as file:
                identity.append([str(source), hashlib.file_digest(file, "sha256").hexdigest()])
        return identity


def prepare(
    records: Iterable[Any],
    tokenizer: PreTrainedTokenizerBase | None,
    limit: int | None,
    ignore_fields: Collection[str],
    date: datetime.date,
) -> TokenStore:
    """The records' tokens: from the cache, or into it. Less than a chunk of records from Python stays in memory."""
    report = RecordFindings()
    chunks = read_chunks(records, ignore_fields, report)

    def parts_of(chunks: Iterable[bytes]) -> Iterator[TokenStore]:
        with tqdm(desc="Tokenising", unit=" records", delay=2, leave=False) as bar:
            for part in tokenize_chunks(chunks, ExampleTokenizer(tokenizer, limit, date), report):
                bar.update(len(part.rows))
                yield part

    if isinstance(records, RecordFiles) and (identity := records.identity()) is not None:
        name = _entry_name(identity, tokenizer, limit, ignore_fields)
        return _cached(name, date, lambda: parts_of(_of_unchanged(chunks, records, identity)), report)

    first = next(chunks, b"")
    if len(first) < CHUNK_BYTES:
        return TokenStore.joined(parts_of([first] if first else []), report)
    with tempfile.TemporaryFile() as waiting:
        digest = hashlib.sha256()
        sizes = []
        for chunk in itertools.chain([first], chunks):
            digest.update(chunk)
            sizes.append(waiting.write(chunk))
        waiting.seek(0)
        name = _entry_name([digest.hexdigest(), report.sources, report.unused], tokenizer, limit, ignore_fields)
        return _cached(name, date, lambda: parts_of(map(waiting.read, sizes)), report)


def _of_unchanged(chunks: Iterator[bytes], files: RecordFiles, identity: list[Any]) -> Iterator[bytes]:
    yield from chunks
    if files.identity() != identity:
        raise ValueError("A data file changed while it was being read. Start again when it is complete.")


def _entry_name(
    data: list[Any], tokenizer: PreTrainedTokenizerBase | None, limit: int | None, ignore_fields: Collection[str]
) -> str:
    settings = [data, limit, sorted(ignore_fields), transformers.__version__, tokenizers.__version__]
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    backend = plain_backend(tokenizer)
    if tokenizer is None or backend is None:
        digest.update(pickle.dumps(tokenizer))
    else:
        own = [tokenizer.chat_template, tokenizer.special_tokens_map, tokenizer.split_special_tokens]
        digest.update(json.dumps(own, sort_keys=True, default=str).encode())
        digest.update(backend.to_str().encode())
    return f"v{VERSION}-{digest.hexdigest()[:40]}"


def _cached(
    name: str, date: datetime.date, make_parts: Callable[[], Iterator[TokenStore]], report: RecordFindings
) -> TokenStore:
    folder = cache_folder("records")
    # Only tokenising shows whether any record depends on the date.
    undated, dated = folder / f"{name}.tokens", folder / f"{name}.{date}.tokens"
    for left in folder.glob("*.partial"):  # by runs that were killed while tokenising, of any data
        remove_if_abandoned([left], folder / f"{left.name.partition('.')[0]}.lock")
    if path := next(filter(is_whole, (undated, dated)), None):
        return map_store(path)
    partial = folder / f"{name}.partial"
    with ExitStack() as stack:
        try:
            make_private_folder(folder)
            stack.enter_context(writers_lock(folder / f"{name}.lock"))
            partial.touch(0o600)  # the tokens give the records away
        except OSError as error:
            advice = "Set OSLO_CACHE to a folder that can be written"
            warnings.warn(f"The tokens stay in memory, and are not cached: {error}. {advice}.", stacklevel=4)
            return TokenStore.joined(make_parts(), report)
        stack.callback(partial.unlink, missing_ok=True)
        if path := next(filter(is_whole, (undated, dated)), None):  # another rank made it while this one waited
            return map_store(path)
        try:
            write_store(partial, make_parts(), report)
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            raise OSError(f"There is no room for the tokens in {folder}. Empty it, or set OSLO_CACHE.") from None
        path = dated if report.date else undated
        os.replace(partial, path)
        return map_store(path)
