"""Tokenizes a stream of documents into token files."""

import copy
import datetime
import decimal
import io
import itertools
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tqdm import tqdm

from oslo.data.lines import RECORD_LIMIT, too_long
from oslo.data.records import Record, RecordReader
from oslo.data.token_file import PathPrefix, TokenWriter, check_reading_mode

_CHUNK_CHARACTERS = 1 << 20  # bounds the memory of a chunk, however long its documents are


@dataclass
class Summary:
    documents: int = 0
    tokens: int = 0
    skipped: Counter[str] = field(default_factory=Counter)  # by reason

    def __str__(self) -> str:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in self.skipped.items())
        return f"{self.documents:,} documents, {self.tokens:,} tokens; skipped: {reasons or 'none'}"


class DatasetPreprocessor:
    """Tokenises text into Megatron's `.bin` and `.idx` files.

    Args:
        tokenizer: a transformers tokenizer. A document is `tokenizer(text).input_ids`, never truncated.
        binarization_impl: "mmap", "lazy" or "cached". All write the same files.
        append_eod: ends each document with the end token, unless the tokenizer has.
        eod_token_id: by default, the tokenizer's `eos_token_id`.
        chunk_size: the most documents that are tokenized at once.
    """

    def __init__(
        self,
        tokenizer: Any,
        binarization_impl: str = "mmap",
        append_eod: bool = True,
        eod_token_id: int | None = None,
        chunk_size: int = 4096,
    ) -> None:
        check_reading_mode(binarization_impl)
        self.tokenizer = tokenizer
        self.chunk_size = chunk_size
        self._vocabulary = max(tokenizer.get_vocab().values()) + 1
        if eod_token_id is None and append_eod:
            eod_token_id = tokenizer.eos_token_id
        self._end = eod_token_id if append_eod else None
        if append_eod and self._end is None:
            raise ValueError("The tokenizer has no end token. Give eod_token_id, or append_eod=False.")
        if self._end is not None and not 0 <= self._end < 2**31:
            raise ValueError(f"eod_token_id must be a token's id, not {self._end}.")
        if chunk_size < 1:
            raise ValueError(f"chunk_size must be at least 1, not {chunk_size}.")
        # A copy, since the tokenizer keeps the truncation and the padding of its last call.
        self._backend = copy.deepcopy(getattr(tokenizer, "backend_tokenizer", None))
        if self._backend is not None:
            self._backend.no_truncation()
            self._backend.no_padding()
            self._backend.encode_special_tokens = tokenizer.split_special_tokens

    @staticmethod
    def open_jsonl(file: PathPrefix, json_key: str = "text") -> Iterator[str]:
        """Reads the texts of a JSON Lines file.

        Args:
            file: its path, whose suffix may be left off.
            json_key: of the text in a record.

        Returns:
            Each record's text, or "" for one without.
        """
        names = (f"{os.fspath(file)}{suffix}" for suffix in ("", ".jsonl", ".json", ".jsonl.gz", ".jsonl.zst"))
        records = RecordReader([json_key], "jsonl").read([next(filter(os.path.isfile, names), file)])
        return (_text(record, json_key) or "" for record in records)

    def preprocess(
        self, iterable: Iterable[Any], save_file_name: PathPrefix, log_interval: int = 1000, key: str = "text"
    ) -> Summary:
        """Writes a pair of token files, atomically.

        Args:
            iterable: strings, an open file with a document on each line, or records such as a `datasets` dataset's.
            save_file_name: the path of the `.bin` and `.idx` files, without the suffix.
            log_interval: the fewest documents between two updates of the progress bar; 0 shows nothing.
            key: of the text in a record.

        Returns:
            The numbers of documents and tokens that were written, and of the records that were skipped.
        """
        if isinstance(iterable, str | bytes | os.PathLike | Mapping):
            raise TypeError(
                f"preprocess takes documents one by one, not a {type(iterable).__name__}. Pass a list of strings, an "
                "open file, open_jsonl(...) or one split of a dataset."
            )
        source = getattr(iterable, "name", "The input")
        if isinstance(iterable, io.TextIOBase):
            iterable = (line.removeprefix("\ufeff").rstrip("\r\n") for line in iterable)
        records = RecordReader([key]).from_rows(source, iterable)
        return self.write(records, {key: save_file_name}, log_interval)[key]

    def write(
        self,
        records: Iterable[Record],
        prefixes: Mapping[str, PathPrefix],
        log_interval: int,
        limit: int = RECORD_LIMIT,
    ) -> dict[str, Summary]:
        """A pair of files for each key."""
        summaries = {key: Summary() for key in prefixes}
        vocabulary = max(self._vocabulary, (self._end or 0) + 1)
        with ExitStack() as stack:
            writers = {key: stack.enter_context(TokenWriter(prefix, vocabulary)) for key, prefix in prefixes.items()}
            shown = stack.enter_context(tqdm(records, unit=" records", miniters=log_interval, disable=not log_interval))
            # The tokenizer's threads work on one chunk while this one writes the last and reads the next.
            pool = stack.enter_context(ThreadPoolExecutor(1))
            working = []
            for key, texts in self._chunks(shown, summaries, limit):
                working.append((key, pool.submit(self._encode, texts)))
                if len(working) > 1:
                    key, done = working.pop(0)
                    self._store(done.result(), writers[key], summaries[key])
            for key, done in working:
                self._store(done.result(), writers[key], summaries[key])
            for key, summary in summaries.items():
                if not summary.documents:
                    raise ValueError(f"There is no text under {key!r}, so nothing was written ({summary}).")
        if log_interval:
            for key, summary in summaries.items():
                print(f"{os.fspath(prefixes[key])}: {summary}")
        return summaries

    def _chunks(
        self, records: Iterable[Record], summaries: dict[str, Summary], limit: int
    ) -> Iterator[tuple[str, list[str]]]:
        held: dict[str, list[str]] = {key: [] for key in summaries}
        sizes = dict.fromkeys(summaries, 0)
        for record in records:
            for key, summary in summaries.items():
                if (text := _text(record, key)) is None or not text.strip():
                    summary.skipped["blank" if key in record.fields else f"without {key!r}"] += 1
                    continue
                if len(text) > limit:
                    raise too_long(record.source, record.place, limit)
                held[key].append(text)
                sizes[key] += len(text)
                if len(held[key]) >= self.chunk_size or sizes[key] >= _CHUNK_CHARACTERS:
                    yield key, held[key]
                    held[key] = []
                    sizes[key] = 0
        yield from ((key, texts) for key, texts in held.items() if texts)

    def _encode(self, texts: list[str]) -> Iterable[list[int]]:
        if self._backend is None:
            return self.tokenizer(texts, return_attention_mask=False, verbose=False)["input_ids"]
        return (encoding.ids for encoding in self._backend.encode_batch_fast(texts))

    def _store(self, encoded: Iterable[list[int]], writer: TokenWriter, summary: Summary) -> None:
        documents = []
        for ids in encoded:
            if not ids:
                summary.skipped["with no tokens"] += 1
                continue
            if self._end is not None and ids[-1] != self._end:
                ids.append(self._end)
            documents.append(ids)
        lengths = np.fromiter(map(len, documents), np.int32)
        writer.add(np.fromiter(itertools.chain.from_iterable(documents), writer.dtype, lengths.sum()), lengths)
        summary.documents += len(documents)
        summary.tokens += int(lengths.sum())


def _text(record: Record, key: str) -> str | None:
    value = record.fields.get(key)
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise record.error(
                f"{key!r} has half of a surrogate pair, {value[error.start]!r}, which is no text."
            ) from None
        return value
    if isinstance(value, int | float | decimal.Decimal | datetime.date) and not isinstance(value, bool):
        return str(value) if value == value else None
    if value is not None:
        raise record.error(f"{key!r} must be text, but is a {type(value).__name__}.")
    return None
