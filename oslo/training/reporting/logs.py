"""What rank 0 shows and writes of a run: the progress bar, the monitors' figures and the picture of them.

Each writer takes a step and its values: numbers, or anything that JSON holds.
"""

import io
import itertools
import json
import re
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm

from oslo import extras
from oslo.distributed import ds_config
from oslo.training.config import TrainConfig
from oslo.training.reporting.monitors import BaseMonitor
from oslo.training.state import History, StepReport, TrainerState

_SECTIONS = {"csv": "csv_monitor", "tensorboard": "tensorboard", "wandb": "wandb"}


def destinations(config: TrainConfig) -> dict[str, dict[str, Any]]:
    """Each one's section of `monitor_config`. Raises if a library is missing."""
    settings = ds_config.section(config.ds_config, "monitor_config")
    if unknown := settings.keys() - {"enabled", "tag", *_SECTIONS.values()}:
        raise ValueError(
            f"monitor_config has {min(unknown)!r}. It takes enabled, tag, csv_monitor, tensorboard, wandb."
        )
    sections = {name: ds_config.section(settings, key) for name, key in _SECTIONS.items()}
    if not settings.get("enabled", True):
        return {}
    chosen: Sequence[str]
    if config.report_to is not None:
        chosen = config.report_to
    elif any(sections.values()):
        chosen = [name for name, section in sections.items() if section and section.get("enabled", True)]
    else:  # never wandb, which sends figures and generated text off the machine
        chosen = ["csv", "tensorboard"] if extras.is_installed("tensorboard") else ["csv"]
    for name in {*chosen} - {"csv"}:
        extras.require(name, f"Logging to {name}")
    return {name: sections[name] for name in chosen}


def plain(value: Any) -> Any:
    """As JSON holds it. Tensors and arrays become numbers and lists."""
    if type(value) in (int, float):
        return value
    return json.loads(json.dumps(value, default=lambda one: one.tolist() if hasattr(one, "tolist") else str(one)))


def show(text: str) -> None:
    """Prints above the progress bar. A closed pipe does not end the run: Ctrl-C ends a `tee` before the trainer."""
    with suppress(OSError):
        tqdm.write(text)


@contextmanager
def _warning_on_failure(what: str) -> Iterator[None]:
    """For output that is not worth the run."""
    try:
        yield
    except Exception as error:
        warnings.warn(f"{what} could not be written, and the run goes on without it: {error!r}", stacklevel=3)


class Logs:
    """`continues` says that the picture in the output folder is of this same run, and may be drawn over."""

    def __init__(
        self,
        config: TrainConfig,
        monitors: Sequence[BaseMonitor],
        state: TrainerState,
        steps: int,
        continues: bool = False,
    ) -> None:
        self._monitors = monitors
        self._state = state
        self._output_dir = Path(config.output_dir)
        self._writers: list[CsvWriter | TensorBoardWriter | WandbWriter] = []
        tag = ds_config.section(config.ds_config, "monitor_config").get("tag")
        chosen = destinations(config)
        self._draws = bool(chosen)
        self._picture = self._output_dir / "curves.png"
        if self._draws and not continues and self._picture.is_file():
            _set_aside(self._picture)
        for name, section in chosen.items():
            job = str(tag or section.get("job_name") or "")
            folder = Path(section.get("output_path") or self._output_dir / "logs", job and _file_name(job))
            folder.mkdir(parents=True, exist_ok=True)
            if name == "csv":
                self._writers.append(CsvWriter(folder, state.history))
            elif name == "tensorboard":
                self._writers.append(TensorBoardWriter(folder, state.step))
            else:
                self._writers.append(WandbWriter(section, job or None, folder))
        self._bar = tqdm(total=steps, initial=state.step, unit="step", dynamic_ncols=True)

    def after_step(self, report: StepReport) -> None:
        values = {name: value for one in self._monitors for name, value in one.after_step(report).items()}
        self._write(report.step, values)
        figures = f"loss {report.loss:.4f}, {report.tokens / report.seconds:,.0f} tokens/s"
        if is_number(values.get("mfu")):
            figures += f", MFU {values['mfu']:.0%}"
        self._bar.set_postfix_str(figures, refresh=False)
        with suppress(OSError):
            self._bar.update()

    def after_evaluation(self, results: dict[str, Any]) -> None:
        values = {name: value for one in self._monitors for name, value in one.after_evaluation(results).items()}
        self._write(self._state.step, values)
        numbers = {name: value for name, value in plain(results).items() if is_number(value)}
        if figures := [f"{name} {value:{',' if isinstance(value, int) else '.4f'}}" for name, value in numbers.items()]:
            show(f"Evaluation at step {self._state.step}: {', '.join(figures)}")
        self._bar.unpause()  # or the evaluation would count as a slow step

    def _write(self, step: int, values: dict[str, Any]) -> None:
        values = {name: plain(value) for name, value in values.items()}
        for name, value in values.items():
            self._state.history.setdefault(name, []).append((step, value))
        working = []
        for writer in self._writers:
            with _warning_on_failure(f"The log of {type(writer).__name__}"):
                writer.write(step, values)
                working.append(writer)
            if writer not in working:
                with suppress(Exception):
                    writer.close()
        self._writers = working

    def close(self) -> None:
        with suppress(OSError):
            self._bar.close()
        for writer in self._writers:
            with _warning_on_failure(f"The end of the log of {type(writer).__name__}"):
                writer.close()
        if self._draws:
            with _warning_on_failure(str(self._picture)):
                self._output_dir.mkdir(parents=True, exist_ok=True)
                draw_curves(self._state.history, self._picture)


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _file_name(name: str) -> str:
    return re.sub(r"[^\w.-]", "_", name).lstrip(".") or "_"


def _set_aside(path: Path) -> None:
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
        stem = _file_name(name)
        suffix = ".csv" if is_table else ".jsonl"
        taken = {Path(file.name).name.casefold() for file in self._files.values()}
        while (stem + suffix).casefold() in taken:
            stem += "_"
        path = self._folder / (stem + suffix)
        start = "step,value\n" + lines if is_table else lines
        if path.exists():
            is_contained = lines and path.is_file() and start.startswith(path.read_text("utf-8", "replace"))
            if not is_contained:
                _set_aside(path)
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
