"""Which of a run's checkpoints is the best, and which are kept."""

import math
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from oslo.training.config import TrainConfig
from oslo.training.reporting.evaluators import COUNTS, Evaluator
from oslo.training.reporting.logs import plain
from oslo.training.reporting.writers import is_number
from oslo.training.state import TrainerState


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
