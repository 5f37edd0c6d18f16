"""Streams the rows of a CSV or TSV file. The header is the first line that has the wanted columns, by any separator."""

import csv
import itertools
from collections import deque
from collections.abc import Callable, Iterator

from oslo.data.lines import DataError, FileText, too_long

SEPARATORS = ",\t;|"
_ONE_COLUMN = "\0"  # which no text has
_LINES_BEFORE_HEADER = 20


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=separator != "\t"), [])


def _header(
    text: FileText, lines: list[tuple[int, str]], fits: Callable[[list[str]], bool]
) -> tuple[int, str, list[str]]:
    """Finds the header, and returns its place among the lines, the separator and the columns' names."""
    for place, (_, line) in enumerate(lines):
        readings = [(separator, _cells(line, separator)) for separator in (_ONE_COLUMN, *SEPARATORS)]
        if fitting := [reading for reading in readings if fits(reading[1])]:
            return place, *max(fitting, key=lambda reading: len(reading[1]))
    number, line = next(((number, line) for number, line in lines if line.strip()), (None, ""))
    raise DataError(text.path, number, f"no header has the wanted columns. The file starts with {line[:200]!r}.")


def table_rows(text: FileText, fits: Callable[[list[str]], bool]) -> Iterator[tuple[int, list[tuple[str, str]]]]:
    """Each row's line, and its cells with their columns' names. Every cell is text."""
    csv.field_size_limit(max(csv.field_size_limit(), text.limit + 1))
    lines = text.lines()
    first = list(itertools.islice(lines, _LINES_BEFORE_HEADER))
    place, separator, names = _header(text, first, fits)
    waiting = deque(first[place + 1 :])
    taken = list[tuple[int, str]]()
    width = max(index + 1 for index, name in enumerate(names) if name.strip())
    is_spaced = separator != "\t" and f"{separator} " in first[place][1]

    def next_line() -> tuple[int, str] | None:
        return waiting.popleft() if waiting else next(lines, None)

    def feed() -> Iterator[str]:
        size = 0
        while item := next_line():
            size = len(item[1]) + (size if taken else 0)
            taken.append(item)
            if size > text.limit:
                raise too_long(text.path, taken[0][0], text.limit)
            yield item[1] + "\n"

    def is_whole(row: list[str]) -> bool:
        return len(row) >= width and not any(cell.strip() for cell in row[len(names) :])

    def start() -> Iterator[list[str]]:
        return csv.reader(feed(), delimiter=separator, strict=True, skipinitialspace=is_spaced)

    reader = start()
    while True:
        taken.clear()
        try:
            row = next(reader)
            fault = None if is_whole(row) else f"it has {len(row)} cells, and the header has {width}"
        except StopIteration:
            return
        except csv.Error as error:
            row = ["?"]
            fault = f"its quotes do not pair up ({error})"
        number, line = taken[0]
        if not any(cell.strip(f" \t{SEPARATORS}") for cell in row) and (fault or not line.strip(f" {SEPARATORS}")):
            continue
        if fault and separator == "\t" and is_whole(line.split("\t")):
            # Many TSV files use no quoting, so a quote that opens a cell is part of its text.
            waiting.extendleft(reversed(taken[1:]))
            row = line.split("\t")
            reader = start()
        elif fault:
            raise DataError(
                text.path, number, f"{fault}. Put a cell with a separator, a quote or a line break in quotes."
            )
        yield number, list(zip(names, row, strict=False))
