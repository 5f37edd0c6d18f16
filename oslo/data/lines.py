"""Turns a file that may be compressed, in any Unicode encoding and with any line ending, into text."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

RECORD_LIMIT = 16 * 2**20  # characters
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32", codecs.BOM_UTF16_LE: "utf-16"}
_MARKS |= {codecs.BOM_UTF16_BE: "utf-16", codecs.BOM_UTF8: "utf-8-sig"}
_UNDECODED = "\ud800"  # stands for bytes that could not be decoded, so that the error can give their line
_NOT_TEXT = re.compile(f"[\0{_UNDECODED}]")
codecs.register_error("oslo-mark", lambda error: (_UNDECODED, error.end))


def location(source: object, place: int | str | None) -> str:
    """`place` is a line's number, or words such as "row 3"."""
    if isinstance(place, int):
        return f"{source}, line {place}"
    return f"{source}, {place}" if place else str(source)


class DataError(ValueError):
    def __init__(self, source: object, place: int | str | None, cause: str) -> None:
        super().__init__(f"{location(source, place)}: {cause}")


def too_long(path: object, place: int | str, limit: int) -> DataError:
    return DataError(
        path, place, f"this record is over the limit of {limit:,} characters. Split it, or raise the limit."
    )


class FileText:
    """A file's characters, with every line ending as a line feed."""

    def __init__(self, path: Path, file: TextIO, limit: int) -> None:
        self.path = path
        self.limit = limit
        self._file = file
        self._line = 1  # of the next character

    def _checked(self, text: str) -> str:
        if ("\0" in text or not text.isascii()) and (found := _NOT_TEXT.search(text)):
            cause = "has a NUL character" if found[0] == "\0" else f"is not {self._file.encoding}"
            advice = "Save the file as UTF-8, or give its encoding, such as cp1252 or utf-16-le"
            raise DataError(self.path, self._line + text.count("\n", 0, found.start()), f"it {cause}. {advice}.")
        self._line += text.count("\n")
        return text

    def read(self, size: int) -> str:
        return self._checked(self._file.read(size))

    def lines(self) -> Iterator[tuple[int, str]]:
        """Each with its number, and without its ending."""
        while line := self._file.readline(self.limit + 1):
            number = self._line
            line = self._checked(line).removesuffix("\n")
            if len(line) > self.limit:
                raise too_long(self.path, number, self.limit)
            yield number, line.removeprefix("\ufeff")  # files that were joined keep their marks


@contextmanager
def open_text(path: Path, encoding: str | None, limit: int) -> Iterator[FileText]:
    """A byte order mark overrules `encoding`. Without either, the text is UTF-8."""
    with path.open("rb") as raw:
        stream: Any = raw
        if kind := next((kind for magic, kind in _COMPRESSIONS.items() if raw.peek(4).startswith(magic)), None):
            import pyarrow

            stream = io.BufferedReader(pyarrow.CompressedInputStream(raw, kind))
        try:
            marked = next((name for mark, name in _MARKS.items() if stream.peek(4).startswith(mark)), None)
            with io.TextIOWrapper(stream, marked or encoding or "utf-8", "oslo-mark") as file:
                yield FileText(path, file, limit)
        except OSError as error:
            raise DataError(path, None, f"it is damaged or incomplete ({error}).") from error
