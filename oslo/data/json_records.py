"""Streams the records of a JSON file: an array of them, one on each line, or one after another."""

import json
import re
from collections.abc import Iterator
from typing import Any

from oslo.data.lines import DataError, FileText, too_long

_BLOCK = 1 << 16
_SPACE = re.compile(r"[\s\ufeff]*")


class WrittenFloat(float):
    """As text, it is what the file said: 1.10 and not 1.1."""

    def __init__(self, written: str) -> None:
        self._written = written

    def __str__(self) -> str:
        return self._written


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {next(key for key in keys if keys.count(key) > 1)!r} appears twice in one object")
    return record


_DECODER = json.JSONDecoder(parse_float=WrittenFloat, parse_constant=lambda _: None, object_pairs_hook=_object)


class _Window:
    """The part of the file that has been read and not yet parsed."""

    def __init__(self, text: FileText) -> None:
        self._text = text
        self._held = ""
        self._at = 0
        self.line = 1

    def _extend(self) -> bool:
        self._held = self._held[self._at :]
        self._at = 0
        if len(self._held) > self._text.limit:
            raise too_long(self._text.path, self.line, self._text.limit)
        more = self._text.read(max(_BLOCK, len(self._held)))
        self._held += more
        return bool(more)

    def _advance(self, to: int) -> None:
        self.line = self.line + self._held.count("\n", self._at, to)
        self._at = to

    def peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while True:
            self._advance(_SPACE.match(self._held, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._held) or not self._extend():
                return self._held[self._at : self._at + 1]

    def skip(self, character: str) -> bool:
        is_there = self.peek() == character
        if is_there:
            self._at += 1
        return is_there

    def value(self) -> tuple[int, Any]:
        """With the line on which it starts."""
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._held, self._at)
            except json.JSONDecodeError as error:
                line = self.line + self._held.count("\n", self._at, error.pos)
                may_go_on = error.msg.startswith("Unterminated") or len(self._held) - error.pos < 16
                if may_go_on and self._extend():
                    continue
                cause = error.msg.removesuffix(" at").removesuffix(" starting")
                raise DataError(self._text.path, line, f"it is not valid JSON: {cause}.") from None
            except (ValueError, RecursionError) as error:
                raise DataError(self._text.path, self.line, f"{error}.") from None
            if end - self._at > self._text.limit:
                raise too_long(self._text.path, self.line, self._text.limit)
            line = self.line
            self._advance(end)
            return line, value


def json_values(text: FileText) -> Iterator[tuple[int, Any]]:
    window = _Window(text)
    while window.peek():
        if not window.skip("["):
            yield window.value()
            window.skip(",")
            continue
        while not window.skip("]"):
            yield window.value()
            if not window.skip(",") and window.peek() != "]":
                cause = "a comma or ] must follow the record" if window.peek() else "the file ends inside its array"
                raise DataError(text.path, window.line, f"it is not valid JSON: {cause}.")
