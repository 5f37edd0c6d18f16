"""The one file that a user sends in: the machine, each part's outcome, the figures, and the output of what failed."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from tools.gpu.bundle import ROOT
from tools.gpu.running import PASSED, Result

_MOST_CHARACTERS = 30_000  # of a failed part's output


def render(machine: Mapping[str, str], results: Mapping[str, Result | None], setting: str) -> str:
    """`results` has every part, with None for one that has not run. `setting` is the present `Result.setting`."""
    done = {name: result for name, result in results.items() if result is not None}
    failed = {name: result for name, result in done.items() if result.status != PASSED}
    summary = f"Passed: {len(done) - len(failed)}. Failed: {len(failed)}. Not run: {len(results) - len(done)}."
    sections = ["# oslo's GPU check", summary, "## Machine", _table(["", ""], map(list, machine.items()))]
    rows = [_outcome(name, result, setting) for name, result in results.items()]
    sections += ["## Parts", _table(["Part", "Outcome", "Seconds", ""], rows), *_figures(done)]
    for name, result in failed.items():
        sections += [f"## {name}: {result.status}", f"````text\n{_shortened(result.output)}\n````"]
    return "\n\n".join(sections).replace(str(ROOT), ".").replace(f"{Path.home()}/", "~/") + "\n"


def _outcome(name: str, result: Result | None, setting: str) -> list[str]:
    if result is None:
        return [name, "not run", "", ""]
    notes = re.findall(r"^=+ (.* in [\d.]+s).* =+$", result.output, re.MULTILINE)[-1:]  # pytest's count
    if result.setting != setting:
        notes.append("ran with other source or on another machine")
    return [name, result.status, f"{result.seconds:.0f}", "; ".join(notes)]


def _figures(results: Mapping[str, Result]) -> list[str]:
    """A table for each benchmark. The parts `train-8b-oslo` and `train-8b-eager` are rows of the table `train-8b`."""
    tables: dict[str, dict[str, dict[str, float]]] = {}
    formats: dict[str, dict[str, str]] = {}
    for name, result in results.items():
        if result.figures:
            title = "-".join(name.split("-")[:2])
            tables.setdefault(title, {}).update(result.figures["rows"])
            formats[title] = result.figures["formats"]
    sections = []
    for title, rows in tables.items():
        columns = {key: form for key, form in formats[title].items() if any(key in row for row in rows.values())}
        cells = [
            [name, *(form.format(row[key]) if key in row else "" for key, form in columns.items())]
            for name, row in rows.items()
        ]
        sections += [f"## {title}", _table(["", *columns], cells)]
    return sections


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


def _shortened(output: str) -> str:
    """Without the tests that passed. A long output keeps its start, which has the first failure, and its end."""
    text = "\n".join(line for line in output.splitlines() if not re.search(r"::.* PASSED +\[", line))
    if len(text) <= _MOST_CHARACTERS:
        return text
    half = _MOST_CHARACTERS // 2
    return f"{text[:half]}\n[{len(text) - 2 * half} characters left out]\n{text[-half:]}"
