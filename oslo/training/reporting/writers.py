"""Where the monitors' figures go. Each writer takes a step and its values: numbers, or anything that JSON holds."""

import io
import itertools
import json
import re
import textwrap
from pathlib import Path
from typing import Any, TextIO

from oslo.training.state import History


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def file_name(name: str) -> str:
    return re.sub(r"[^\w.-]", "_", name).lstrip(".") or "_"


def set_aside(path: Path) -> None:
    """Renames a file to the first free one of NAME.1, NAME.2 and so on."""
    backups = (path.with_name(f"{path.name}.{number}") for number in itertools.count(1))
    path.rename(next(backup for backup in backups if not backup.exists()))


class CsvWriter:
    """A file for each name. Text goes to JSON Lines, where no spreadsheet takes it for a formula."""

    def __init__(self, folder: Path, history: History) -> None:
        self._folder = folder
        self._files: dict[tuple[str, bool], TextIO] = {}  # by name, and whether the values are numbers
        earlier_lines: dict[tuple[str, bool], io.StringIO] = {}
        for name, rows in history.items():
            for step, value in rows:
                earlier_lines.setdefault((name, is_number(value)), io.StringIO()).write(_line(step, value))
        for key, lines in earlier_lines.items():
            self._files[key] = self._open(*key, lines.getvalue())

    def _open(self, name: str, is_table: bool, lines: str = "") -> TextIO:
        """Starts the file with the checkpoint's `lines`. An existing file that holds anything more is set aside."""
        stem = file_name(name)
        suffix = ".csv" if is_table else ".jsonl"
        taken = {Path(file.name).name.casefold() for file in self._files.values()}
        while (stem + suffix).casefold() in taken:
            stem += "_"
        path = self._folder / (stem + suffix)
        start = "step,value\n" + lines if is_table else lines
        if path.exists():
            is_contained = lines and path.is_file() and start.startswith(path.read_text("utf-8", "replace"))
            if not is_contained:
                set_aside(path)
        file = path.open("w", encoding="utf-8", errors="backslashreplace")
        file.write(start)
        return file

    def write(self, step: int, values: dict[str, Any]) -> None:
        for name, value in values.items():
            if (key := (name, is_number(value))) not in self._files:
                self._files[key] = self._open(*key)
            self._files[key].write(_line(step, value))
        for file in self._files.values():
            file.flush()

    def close(self) -> None:
        for file in self._files.values():
            file.close()


def _line(step: int, value: Any) -> str:
    if is_number(value):
        return f"{step},{value!r}\n"
    return json.dumps({"step": step, "value": value}, ensure_ascii=False) + "\n"


class TensorBoardWriter:
    def __init__(self, folder: Path, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(folder), purge_step=step + 1 if step else 0, flush_secs=30)

    def write(self, step: int, values: dict[str, Any]) -> None:
        for name, value in values.items():
            if is_number(value):
                self._writer.add_scalar(name, value, step)
            else:  # indented, or it would be shown as Markdown
                text = json.dumps(value, ensure_ascii=False, indent=1)
                self._writer.add_text(name, textwrap.indent(text, "    "), step)

    def close(self) -> None:
        self._writer.close()


class WandbWriter:
    def __init__(self, section: dict[str, Any], tag: str | None, folder: Path) -> None:
        import wandb

        names = {"project": section.get("project"), "group": section.get("group"), "entity": section.get("team")}
        self._run = wandb.init(**names, name=tag, dir=str(folder))

    def write(self, step: int, values: dict[str, Any]) -> None:
        self._run.log({name: v if is_number(v) else json.dumps(v) for name, v in values.items()}, step=step)

    def close(self) -> None:
        self._run.finish()


def draw_curves(history: History, path: Path) -> None:
    from matplotlib.figure import Figure  # not pyplot, whose state and backend are the caller's
    from matplotlib.ticker import MaxNLocator

    curves = {name: [row for row in rows if is_number(row[1])] for name, rows in history.items()}
    names = sorted((name for name in curves if curves[name]), key=lambda name: (name != "loss", name[:5] != "eval/"))
    if not names:
        return
    across = min(len(names), 3)
    down = -(-len(names) // across)
    figure = Figure((4.2 * across, 2.8 * down), layout="constrained")
    for place, name in enumerate(names, 1):
        axes = figure.add_subplot(down, across, place)
        axes.plot(*zip(*curves[name], strict=True), marker="o" if len(curves[name]) < 20 else None, markersize=3)
        axes.set_title(name, loc="left", parse_math=False)
        axes.set_xlabel("step")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=110)
