"""What rank 0 shows and writes of a run: the progress bar, the monitors' figures and the picture of them."""

import json
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from oslo import extras
from oslo.training import ds_config
from oslo.training.config import TrainConfig
from oslo.training.reporting.monitors import BaseMonitor
from oslo.training.reporting.writers import (
    CsvWriter,
    TensorBoardWriter,
    WandbWriter,
    draw_curves,
    file_name,
    is_number,
    set_aside,
)
from oslo.training.state import StepReport, TrainerState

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
            set_aside(self._picture)
        for name, section in chosen.items():
            job = str(tag or section.get("job_name") or "")
            folder = Path(section.get("output_path") or self._output_dir / "logs", job and file_name(job))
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
