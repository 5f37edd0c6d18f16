"""The one reader of users' data: files of any supported format, globs and hub datasets, as a stream of records."""

import codecs
import functools
import glob
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from oslo.compat.fields import overriding
from oslo.data.json_records import json_values
from oslo.data.lines import RECORD_LIMIT, DataError, FileText, open_text, too_long
from oslo.data.table_records import table_rows

FORMATS = {"txt": "text", "text": "text", "md": "text", "json": "json", "jsonl": "json", "ndjson": "json"}
FORMATS |= {"csv": "csv", "tsv": "csv", "tab": "csv", "parquet": "parquet"}
DOCUMENTS = ("line", "paragraph", "file")
_COMPRESSED = (".gz", ".zst", ".zstd")


class Record(NamedTuple):
    source: object
    place: int | str  # a line's number, or words such as "row 3"
    fields: dict[str, Any]  # those of the wanted keys that it has, and the others if the reader keeps them

    def error(self, cause: str) -> DataError:
        return DataError(self.source, self.place, cause)


def _folded(key: object) -> str:
    return str(key).strip().casefold()


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object of a column the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_nulls(item) for item in value]
    return value


def rows_of(dataset: Iterable[Any]) -> Iterable[Any]:
    """Rids the rows of a `datasets` dataset of those nulls, except in columns of JSON, whose nulls are the data's."""
    features = getattr(dataset, "features", None)
    if not isinstance(features, Mapping) or not type(features).__module__.startswith("datasets."):
        return dataset
    filled = {name for name, feature in features.items() if "Json(" not in repr(feature)}
    return (
        {name: _without_nulls(value) if name in filled else value for name, value in row.items()} for row in dataset
    )


def _streamed(name: str, subset: str | None, split: str) -> Iterable[Any]:
    """A hub dataset. Left alone, `datasets` reports each load to a counter on another host."""
    import datasets

    is_reported = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS and "HF_UPDATE_DOWNLOAD_COUNTS" in os.environ
    with overriding(datasets.config, HF_UPDATE_DOWNLOAD_COUNTS=is_reported):
        return datasets.load_dataset(name, subset, split=split, streaming=True)


def format_of(path: Path) -> str | None:
    name = path.name.lower()
    return FORMATS.get(Path(name.rpartition(".")[0] if name.endswith(_COMPRESSED) else name).suffix[1:])


@dataclass(frozen=True)
class RecordReader:
    """Keys match in any letter case. A source in which no record has one of the keys is an error."""

    keys: Sequence[str] = ("text",)
    format: str | None = None  # by default, each file's suffix says
    encoding: str | None = None
    documents: str = "line"  # what a record of a text file is
    limit: int = RECORD_LIMIT
    subset: str | None = None  # of a hub dataset
    split: str = "train"
    forms: Sequence[Sequence[str]] = ()  # the sets of keys of which a source needs one; by default, all of them
    keeps_others: bool = False  # whether a record has its other fields too

    def __post_init__(self) -> None:
        if self.format not in (None, *FORMATS) or self.documents not in DOCUMENTS:
            raise ValueError(
                f"format must be one of {', '.join(FORMATS)}, and documents one of {', '.join(DOCUMENTS)}."
            )
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise ValueError(f"There is no encoding called {self.encoding!r}.") from None

    def read(self, names: Iterable[str | os.PathLike[str]]) -> Iterator[Record]:
        """Every name is found before the first record is read."""
        return itertools.chain.from_iterable(map(self._from_source, self.sources(names)))

    def sources(self, names: Iterable[str | os.PathLike[str]]) -> list[Path | str]:
        """The files that the names stand for, and the names of hub datasets."""
        return [source for name in names for source in self._find(os.fspath(name))]

    def from_rows(self, source: object, rows: Iterable[Any]) -> Iterator[Record]:
        return self._matched(source, ((f"row {number}", row) for number, row in enumerate(rows, 1)))

    def _find(self, name: str) -> Sequence[Path | str]:
        """Files, or the name of a hub dataset."""
        if os.path.isdir(name):
            found = sorted(path for path in Path(name).iterdir() if format_of(path) and path.name[0] != ".")
            found = [path for path in found if path.stem.lower() != "readme"]
        elif os.path.exists(name):
            found = [Path(name)]
        else:
            found = [Path(path) for path in sorted(glob.glob(name, recursive=True)) if os.path.isfile(path)]
            if (
                re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)
                and not format_of(Path(name))
                and not Path(name).parent.exists()
            ):
                return [name]
        if not found:
            raise FileNotFoundError(f"There is no data file at {name}.")
        for path in found:
            if not (self.format or format_of(path)):
                raise DataError(path, None, f"its suffix names no format. Give one of: {', '.join(FORMATS)}.")
        return found

    def _from_source(self, source: Path | str) -> Iterator[Record]:
        if isinstance(source, str):
            yield from self.from_rows(source, rows_of(_streamed(source, self.subset, self.split)))
            return
        kind = FORMATS[self.format] if self.format else format_of(source)
        if kind == "parquet":
            yield from self.from_rows(source, self._parquet_rows(source))
            return
        with open_text(source, self.encoding, self.limit) as text:
            if kind == "csv":
                yield from self._matched(source, table_rows(text, self._has_a_form))
            else:
                yield from self._matched(source, self._unwrapped(text) if kind == "json" else self._documents(text))

    def _has_a_form(self, names: Iterable[str]) -> bool:
        present = {*map(_folded, names)}
        return any(present.issuperset(map(_folded, form)) for form in self.forms or [self.keys])

    def _documents(self, text: FileText) -> Iterator[tuple[int, str]]:
        if self.documents == "line":
            yield from text.lines()
            return
        whole_file = self.documents == "file"
        groups = itertools.groupby(text.lines(), lambda item: whole_file or bool(item[1].strip()))
        for lines in (lines for has_text, lines in groups if has_text):
            held = []
            size = 0
            for number, line in lines:
                held.append(line)
                if (size := size + len(line) + 1) > self.limit:
                    raise too_long(text.path, number + 1 - len(held), self.limit)
            yield number + 1 - len(held), "\n".join(held).strip("\n")

    def _unwrapped(self, text: FileText) -> Iterator[tuple[int | str, Any]]:
        """A file that is one object, with the records in its one list, gives those."""
        values = json_values(text)
        first = list(itertools.islice(values, 2))
        if len(first) == 1 and isinstance(whole := first[0][1], dict):
            lists = {key: value for key, value in whole.items() if value and isinstance(value, list)}
            if len(lists) == 1:
                ((key, rows),) = lists.items()
                if not self._has_a_key(whole) or self._is_record_with_list(rows[0]):
                    return ((f"item {number} of {key!r}", row) for number, row in enumerate(rows, 1))
        return itertools.chain(first, values)

    def _has_a_key(self, names: Iterable[str]) -> bool:
        wanted = {_folded(key) for form in self.forms or [self.keys] for key in form}
        return not wanted.isdisjoint(map(_folded, names))

    def _is_record_with_list(self, row: Any) -> bool:
        """As in `{"conversations": [{"messages": [...]}]}`, where the outer key is a record's too."""
        return isinstance(row, dict) and self._has_a_key(key for key, value in row.items() if isinstance(value, list))

    def _parquet_rows(self, path: Path) -> Iterator[dict[str, Any]]:
        import pyarrow.parquet

        try:
            with pyarrow.parquet.ParquetFile(path) as file:
                names = file.schema_arrow.names
                wanted = [name for name in names if self.keeps_others or _folded(name) in self._by_folded]
                for batch in file.iter_batches(256, columns=wanted or names):
                    for row in batch.to_pylist():
                        yield {name: _without_nulls(value) for name, value in row.items()}
        except (pyarrow.ArrowException, OSError) as error:
            raise DataError(path, None, f"it is not a whole Parquet file ({error}).") from error

    @functools.cached_property
    def _by_folded(self) -> dict[str, list[str]]:
        keys: dict[str, list[str]] = {}
        for key in self.keys:
            keys.setdefault(_folded(key), []).append(key)
        return keys

    def _fields(self, pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        candidates: dict[str, list[tuple[Any, Any]]] = {}
        for name, value in pairs:
            keys = self._by_folded.get(_folded(name), [])
            for key in keys:
                candidates.setdefault(key, []).append((name, value))
            if self.keeps_others and not keys:
                fields[name] = value
        for key, found in candidates.items():
            values = [value for name, value in found if name == key] or [value for _, value in found]
            if len(values) > 1:
                raise ValueError(f"it has {key!r} {len(values)} times. Rename all but one.")
            if self.keeps_others and len(found) > 1:
                fields.update(found)
            fields[key] = values[0]
        return fields

    def _matched(self, source: object, rows: Iterable[tuple[int | str, Any]]) -> Iterator[Record]:
        unseen = {*self.keys}
        example = None
        for place, row in rows:
            is_pairs = isinstance(row, list) and row and isinstance(row[0], tuple)
            if isinstance(row, str | None) and self._has_a_form(self.keys[:1]):
                row = {self.keys[0]: row}
            elif not (is_pairs or isinstance(row, Mapping)):
                wanted = " or ".join(", ".join(form) for form in self.forms or [self.keys])
                raise DataError(source, place, f"a record must have {wanted}, but is a {type(row).__name__}.")
            try:
                record = Record(source, place, self._fields(row if is_pairs else row.items()))
            except ValueError as error:
                raise DataError(source, place, str(error)) from None
            unseen -= record.fields.keys()
            example = example or record._replace(fields=dict(row))
            yield record
        if example and not self._has_a_form({*self.keys} - unseen):
            known = ", ".join(map(repr, itertools.islice(example.fields, 20))) or "no keys"
            wanted = "; or ".join(", ".join(map(repr, form)) for form in self.forms or [sorted(unseen)])
            raise example.error(f"no record has {wanted}. This one has {known}.")
