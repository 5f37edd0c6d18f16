"""What stays in a run's output folder: its best and latest checkpoints, and an earlier run's, set aside.

See docs/training.md.
"""

import itertools
import math
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from oslo.checkpoint import preprocessors
from oslo.distributed.axis import Axis
from oslo.distributed.collectives import all_gather_objects, failing_together
from oslo.training.checkpoints import state_file
from oslo.training.config import TrainConfig
from oslo.training.reporting.evaluators import COUNTS, Evaluator
from oslo.training.reporting.logs import is_number, plain, show
from oslo.training.state import TrainerState

# A save never writes into these, but replaces them. So a hard link keeps one, and takes no more room.
_WEIGHTS = (
    *("model*.safetensors", "adapter_model*.safetensors", "oslo_split*.safetensors", "pytorch_model*.bin"),
    *("adapter_model*.bin", "optimizer-????????"),
)
# Besides those of the tokenizer and the processor.
_COMPANIONS = ("config.json", "*_config.json", "*.index*.json", "oslo_*.json", "train_config.yaml", "README.md")
_BEGUN = re.compile(r"(optimizer|\.oslo-saving(\.trained)?)-[0-9a-f]{8}")  # what a save writes first


class OutputFolder:
    """Call each method on every rank. Rank 0 does the work.

    Attributes:
        holds_this_run: whether this run has trained in `output_dir` before, in this process or an earlier one.
    """

    def __init__(self, config: TrainConfig, world: Axis) -> None:
        self._config = config
        self._world = world
        self.holds_this_run = False
        self._own: set[Path] = set()  # the folders whose contents are this run's, which it may replace
        self._earlier: dict[Path, Path] = {}  # for a folder, the subfolder into which this run sets things aside
        self._is_clear = False  # of other runs' checkpoints
        self._replaced: list[Path] = []  # by the checkpoint that this run resumes from

    @property
    def _path(self) -> Path:
        return Path(self._config.output_dir)

    def resume(self, checkpoint: Path, stored: state_file.Stored) -> list[str]:
        """Adopts the checkpoints that lead up to this one, if it lies in `output_dir`. Returns their names."""
        self.holds_this_run = checkpoint.resolve().parent == self._path.resolve()
        step = stored.state.step
        adopted = []
        if self.holds_this_run:
            adopted = [path for path in state_file.numbered_folders(self._path) if state_file.step_of(path) <= step]
        self._replaced = [path for path in adopted if path.name in stored.replaces]
        self._own = {path.resolve() for path in (checkpoint, *adopted)}
        self._is_clear = False
        return all_gather_objects([path.name for path in adopted if state_file.path_in(path)], self._world)[0]

    def begin(self, step: int, saves: bool) -> None:
        """Sets other runs' checkpoints aside, so that a later resume cannot take one of them for this run's."""
        sources = {Path(name).resolve() for name in (self._config.model, self._config.adapter) if name}
        in_use = [path for path in self._others(step) if path.resolve() in sources]
        in_use = all_gather_objects(in_use, self._world)[0]
        if in_use and saves and not step:
            raise ValueError(
                f"This run starts from {in_use[0]}, which would have to make way for its own checkpoints. Choose "
                "another output_dir."
            )
        self._is_clear = False
        self._finish_removing(sources)
        if not in_use:
            self.before_periodic_save(step)

    def _finish_removing(self, sources: set[Path]) -> None:
        """Removes what a kill has left: checkpoints that a later one had replaced, and the first parts of a save."""
        with failing_together(self._world):
            if self._world.rank == 0:
                for path in state_file.numbered_folders(self._path):
                    if (path in self._replaced or _is_killed_save(path)) and path.resolve() not in sources:
                        state_file.remove(path)
        self._replaced = []

    def before_periodic_save(self, step: int) -> None:
        if self._is_clear:
            return
        with failing_together(self._world):
            if self._world.rank == 0 and (others := self._others(step)):
                earlier = self._earlier_folder(self._path, others)
                for path in others:  # the oldest first, so that a kill leaves the latest where a resume looks
                    path.rename(earlier / path.name)
                show(f"Set aside {', '.join(path.name for path in others)} in {earlier}.")
        self._is_clear = True

    def _others(self, step: int) -> list[Path]:
        """The checkpoints of other runs, and those of this one that came after `step`."""
        return [
            path
            for path in state_file.numbered_folders(self._path)
            if (path.resolve() not in self._own or state_file.step_of(path) > step) and not _is_killed_save(path)
        ]

    def before_writing(self, folder: Path) -> None:
        """Keeps a copy of another run's model, adapter or checkpoint. The original stays until a save replaces it."""
        with failing_together(self._world):
            if self._world.rank == 0 and folder.resolve() not in self._own:
                self._copy_aside(folder)
        self._own.add(folder.resolve())

    def _copy_aside(self, folder: Path) -> None:
        weights = _matching(folder, _WEIGHTS)
        if not any(path.is_file() for path in weights):
            return
        companions = _matching(folder, _COMPANIONS)
        earlier = self._earlier_folder(folder, [*weights, *companions])
        preprocessors.write_files(preprocessors.read_files(folder), earlier)
        for path in companions:
            _copy(path, earlier / path.name, shutil.copy2)
        for path in weights:
            _copy(path, earlier / path.name, _link)
        show(f"Set aside the earlier result in {earlier}.")

    def _earlier_folder(self, folder: Path, paths: list[Path]) -> Path:
        """The subfolder that this run has used before, if it has room for these names, and otherwise a new one."""
        used = self._earlier.get(folder.resolve())
        if used and used.is_dir() and not any((used / path.name).exists() for path in paths):
            return used
        candidates = (folder / f"earlier-{number}" for number in itertools.count(1))
        new = next(path for path in candidates if not os.path.lexists(path))
        new.mkdir()
        self._earlier[folder.resolve()] = new
        return new


def _matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern)})


def _is_killed_save(folder: Path) -> bool:
    """Whether the folder holds only the first parts of a checkpoint."""
    if not folder.is_dir() or state_file.path_in(folder):
        return False
    return all(_BEGUN.fullmatch(path.name) for path in folder.iterdir())


def _copy(source: Path, target: Path, copy_file: Callable[..., object]) -> None:
    if source.is_dir():
        shutil.copytree(source, target, copy_function=copy_file)
    else:
        copy_file(source, target)


def _link(source: Path | str, target: Path | str) -> None:
    try:
        os.link(os.path.realpath(source), target)
    except OSError:  # a file system without hard links
        shutil.copy2(source, target)


class Retention:
    def __init__(self, config: TrainConfig, state: TrainerState, evaluators: Sequence[Evaluator]) -> None:
        self._config = config
        self._state = state
        self._folder = Path(config.output_dir)
        self.saves = bool(config.save_per_n_steps or config.load_best_at_end)
        self._metrics = {name: metric for one in evaluators for name, metric in one.metrics.items()}
        if len(self._metrics) < sum(len(one.metrics) for one in evaluators):
            raise ValueError("Two evaluators have a metric of the same name. Give each its own.")
        if config.best_metric not in (None, *self._metrics):
            raise ValueError(f"best_metric is {config.best_metric!r}, but the metrics are {list(self._metrics)}.")
        if config.load_best_at_end and not self._metrics:
            raise ValueError("load_best_at_end needs an evaluation set.")

    def resume(self, state: TrainerState, present: Collection[str], is_scored_alike: bool) -> None:
        """Takes over a checkpoint's state.

        Args:
            present: the names of its run's checkpoints that are in this run's output folder.
            is_scored_alike: whether its best score is of the same metric and evaluation set as this run's.
        """
        state.checkpoints = [name for name in state.checkpoints if name in present]
        is_lost = not present or state.best_checkpoint not in (None, *present)
        if is_lost or not is_scored_alike:
            state.best_checkpoint = None
            state.best_value = None
        if not is_scored_alike:
            state.evaluated_at = None
        vars(self._state).update(vars(state))

    def _deciding(self, results: dict[str, Any]) -> str | None:
        numbers = (name for name in results if is_number(plain(results[name])) and not name.startswith(COUNTS))
        return self._config.best_metric or next(numbers, None)

    def score(self, results: dict[str, Any]) -> float | None:
        """None before the first step, or if the metric is no number."""
        value = plain(results.get(self._deciding(results) or ""))
        return value if self._state.step and is_number(value) and not math.isnan(value) else None

    def is_new_best(self, results: dict[str, Any]) -> bool:
        """Whether these results beat the best so far, so that this step must be saved."""
        state = self._state
        value = self.score(results)
        sign = 1 if getattr(self._metrics.get(self._deciding(results) or ""), "greater_is_better", True) else -1
        if value is None or (state.best_value is not None and sign * value <= sign * state.best_value):
            return False
        state.best_value = value
        state.best_checkpoint = f"checkpoint-{state.step}" if self.saves else None
        return self.saves

    def add(self) -> tuple[Path, list[Path]]:
        """This step's folder, and those to remove once it is saved."""
        state = self._state
        name = f"checkpoint-{self._state.step}"
        saved = list(dict.fromkeys([*state.checkpoints, name]))
        kept = (*saved[-self._config.keep_checkpoints :], state.best_checkpoint)
        state.checkpoints = [one for one in saved if one in kept]
        return self._folder / name, [self._folder / one for one in saved if one not in kept]
