"""Reads records into chunks of examples, and tokenises those on all the cores.

A chunk is JSON, an example on each line. The same bytes go to a worker, wait in a file, and name an entry of the cache.
"""

import itertools
import json
import multiprocessing
import os
import re
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, NamedTuple, TypeVar

import numpy as np

from oslo.data.fields import FieldAccount
from oslo.data.forms import IGNORED, Completion, Tokens, read_example
from oslo.data.lines import DataError, location
from oslo.data.messages import Chat
from oslo.data.records import Record, rows_of
from oslo.training.data.token_store import ROW, TOKEN, RecordFindings, TokenStore, digest_of
from oslo.training.data.tokenizing import BadExample, ExampleTokenizer, Tokenized

Reading = TypeVar("Reading")

CHUNK_BYTES = 2**18
_KINDS: dict[str, Any] = {kind.__name__: kind for kind in (Chat, Completion, Tokens)}
_NUMBER = re.compile(r"\d+")


def _plain(value: Any) -> Any:
    """What JSON holds in place of a value that it has no type for."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return dict(value) if isinstance(value, Mapping) else str(value)


_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_plain)


class RecordPlace(NamedTuple):
    """A record's number, with the words that go before and after it."""

    before: str
    number: int
    after: str

    def error(self, cause: object) -> DataError:
        return DataError(f"{self.before}{self.number}{self.after}", None, str(cause))


def read_records(
    records: Iterable[Any], account: FieldAccount, report: RecordFindings, read: Callable[[Any, Any], Reading]
) -> Iterator[tuple[RecordPlace, int, Reading]]:
    """Adds the records' sources and unused fields to the report. A bad record raises, with its place.

    Args:
        read: takes a record's fields and its source, which is None for one that came from Python.

    Yields:
        Each record's place, the index of its source in the report, and what `read` made of it.
    """
    sources: dict[tuple[str, str], int] = {}
    for index, record in enumerate(rows_of(records)):
        place = _place_of(record, index)
        account.unused.clear()
        try:
            result = read(record.fields, record.source) if isinstance(record, Record) else read(record, None)
        except ValueError as error:
            raise place.error(error) from None
        if (place.before, place.after) not in sources:
            sources[place.before, place.after] = len(report.sources)
            report.sources.append([place.before, place.after])
        report.unused.update(account.unused)
        yield place, sources[place.before, place.after], result


def read_chunks(records: Iterable[Any], ignore_fields: Collection[str], report: RecordFindings) -> Iterator[bytes]:
    account = FieldAccount(ignore_fields)
    lines: list[bytes] = []
    size = 0
    for place, source, example in read_records(records, account, report, lambda one, _: read_example(one, account)):
        try:
            lines.append(_ENCODER.encode([source, place.number, type(example).__name__, example]).encode())
        except UnicodeEncodeError:
            raise place.error("its text has half of a surrogate pair, which is no character.") from None
        except ValueError as error:
            raise place.error(error) from None
        size += len(lines[-1])
        if size >= CHUNK_BYTES:
            yield b"\n".join(lines)
            lines = []
            size = 0
    if lines:
        yield b"\n".join(lines)


def _place_of(record: object, index: int) -> RecordPlace:
    if not isinstance(record, Record):
        return RecordPlace("Record ", index, "")
    if isinstance(record.place, int):
        return RecordPlace(location(record.source, "line "), record.place, "")
    number = _NUMBER.search(record.place)
    assert number, "a record's place has its number"
    before = location(record.source, record.place[: number.start()])
    return RecordPlace(before, int(number[0]), record.place[number.end() :])


class _BadLine(Exception):
    """A bad record's source and number, and the cause. Unlike a DataError, it can be pickled."""


def _tokenize_chunk(tokenize: ExampleTokenizer, chunk: bytes) -> TokenStore:
    lines = [json.loads(line) for line in chunk.split(b"\n")]
    try:
        results = tokenize([_KINDS[kind](*values) for _, _, kind, values in lines])
    except BadExample as error:
        raise _BadLine(*lines[error.index][:2], str(error)) from None

    store = StoreBuilder(tokenize.limit)
    for (source, number, *_), sequences in zip(lines, results, strict=True):
        store.add(sequences, source, number)
    return store.finish()


class StoreBuilder:
    """Gathers the sequences of records, each cut to `limit` tokens."""

    def __init__(self, limit: int | None, report: RecordFindings | None = None) -> None:
        self._limit = limit
        self._report = report or RecordFindings()
        self._tokens = [np.empty((0, 2), TOKEN)]
        self._rows: list[tuple[Any, ...]] = []
        self._size = 0

    def add(self, sequences: Sequence[Tokenized], source: int, number: int) -> None:
        """Those of one record."""
        report = self._report
        for part, sequence in enumerate(sequences):
            self._add_sequence(sequence, source, number, part)
            report.stop_tokens = sorted({*report.stop_tokens, *sequence.stop_tokens})
            if sequence.date:
                report.date = sequence.date.isoformat()
        report.unused.update({name for sequence in sequences for name in sequence.unused})
        report.remarks.update({remark for sequence in sequences for remark in sequence.remarks})

    def _add_sequence(self, sequence: Tokenized, source: int, number: int, part: int) -> None:
        ids = sequence.ids[: self._limit]
        pairs = np.empty((len(ids), 2), TOKEN)
        pairs[:, 0] = ids
        if isinstance(sequence.labels, int):  # a classifier's label is kept in the row, so its tokens have none
            pairs[:, 1] = IGNORED
            label = max(sequence.labels, -1)
            first_target = 0 if sequence.labels >= 0 else len(ids)
        else:
            pairs[:, 1] = sequence.labels[: self._limit]
            targets = np.flatnonzero(pairs[1:, 1] != IGNORED)  # nothing predicts a row's first token
            label = -1
            first_target = targets[0] + 1 if len(targets) else len(ids)
        largest = pairs.max(initial=0)
        digest = digest_of(pairs, label)
        is_cut = len(ids) < len(sequence.ids)
        self._rows.append((self._size, len(ids), first_target, label, largest, source, number, part, digest, is_cut))
        self._tokens.append(pairs)
        self._size += len(ids)

    def finish(self) -> TokenStore:
        return TokenStore(np.concatenate(self._tokens), np.array(self._rows, ROW), self._report)


def tokenize_chunks(
    chunks: Iterable[bytes], tokenize: ExampleTokenizer, report: RecordFindings
) -> Iterator[TokenStore]:
    """A part for each chunk, in order. `report` is the one that the chunks were read with."""
    chunks = iter(chunks)
    first = list(itertools.islice(chunks, 4))
    workers = _worker_count() if len(first) == 4 else 1
    try:
        if workers > 1:
            yield from _in_workers(tokenize, itertools.chain(first, chunks), workers)
        else:
            yield from (_tokenize_chunk(tokenize, chunk) for chunk in itertools.chain(first, chunks))
    except _BadLine as error:
        source, number, cause = error.args
        before, after = report.sources[source]
        raise RecordPlace(before, number, after).error(cause) from None


def _worker_count() -> int:
    """Templates are Python, so only processes spread them over the cores. Without those, the tokenizer has threads.

    They are forked, since any other way of starting them runs the user's script again.
    """
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return 1
    cores = len(os.sched_getaffinity(0))
    wanted = os.environ.get("RAYON_NUM_THREADS", "")
    return min(int(wanted) if wanted.isdecimal() and int(wanted) else cores, cores, 32)  # one reader feeds no more


def _in_workers(tokenize: ExampleTokenizer, chunks: Iterator[bytes], workers: int) -> Iterator[TokenStore]:
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (tokenize,))
    pending: deque[Future[TokenStore]] = deque()
    try:
        for chunk in chunks:
            pending.append(pool.submit(_work_on, chunk))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise ChildProcessError("A process that tokenises was killed. Set RAYON_NUM_THREADS to use fewer.") from None
    finally:
        pool.shutdown(cancel_futures=True)


_tokenize: ExampleTokenizer  # in a worker


def _start_worker(tokenize: ExampleTokenizer) -> None:
    global _tokenize
    _tokenize = tokenize
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends them
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """An orphan would wait for work forever, and hold the cache's lock, which it has inherited."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _work_on(chunk: bytes) -> TokenStore:
    return _tokenize_chunk(_tokenize, chunk)
