"""Which of a run's checkpoints is the best, and which are kept."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from oslo.distributed.collectives import all_gather_objects
from oslo.distributed.mesh import Axis
from oslo.training import checkpoints
from oslo.training.config import TrainConfig
from oslo.training.evaluators import Evaluator
from oslo.training.logs import plain
from oslo.training.state import TrainerState
from oslo.training.writers import is_number


class Retention:
    def __init__(self, config: TrainConfig, state: TrainerState, evaluators: Sequence[Evaluator]) -> None:
        self._config, self._state, self._folder = config, state, Path(config.output_dir)
        self._saves = bool(config.save_per_n_steps or config.load_best_at_end)
        self._metrics = {name: metric for one in evaluators for name, metric in one.metrics.items()}
        if len(self._metrics) < sum(len(one.metrics) for one in evaluators):
            raise ValueError("Two evaluators have a metric of the same name. Give each its own.")
        if config.best_metric not in (None, *self._metrics):
            raise ValueError(f"best_metric is {config.best_metric!r}, but the metrics are {list(self._metrics)}.")
        if config.load_best_at_end and not self._metrics:
            raise ValueError("load_best_at_end needs an evaluation set.")

    def starting_point(self, may_resume: bool, world: Axis) -> Path | None:
        earlier = all_gather_objects(checkpoints.periodic(self._folder), world)[0]
        if earlier and not may_resume and self._saves and not self._state.step:
            raise ValueError(
                f"{self._folder} has checkpoints, which this run would overwrite. Continue that run with --resume or "
                "train(resume_from=True), or choose another output_dir."
            )
        return earlier[-1] if earlier and may_resume else None

    def resume(self, checkpoint: Path, state: TrainerState) -> None:
        if checkpoint.resolve().parent != self._folder.resolve():  # those that it lists are another folder's
            state.checkpoints, state.best_checkpoint, state.best_value = [], None, None
        vars(self._state).update(vars(state))

    def _deciding(self, results: dict[str, Any]) -> str | None:
        return self._config.best_metric or next((name for name in results if is_number(plain(results[name]))), None)

    def score(self, results: dict[str, Any]) -> float | None:
        """None before the first step, or if the metric is no number."""
        value = plain(results.get(self._deciding(results) or ""))
        return value if self._state.step and is_number(value) and not math.isnan(value) else None

    def is_new_best(self, results: dict[str, Any]) -> bool:
        """And must be saved."""
        state, value = self._state, self.score(results)
        sign = 1 if getattr(self._metrics.get(self._deciding(results) or ""), "greater_is_better", True) else -1
        if value is None or (state.best_value is not None and sign * value <= sign * state.best_value):
            return False
        state.best_value, state.best_checkpoint = value, f"checkpoint-{state.step}" if self._saves else None
        return self._saves

    def add(self) -> tuple[Path, list[Path]]:
        """This step's folder, and those to remove once it is saved."""
        state, name = self._state, f"checkpoint-{self._state.step}"
        saved = list(dict.fromkeys([*state.checkpoints, name]))
        kept = (*saved[-self._config.keep_checkpoints :], state.best_checkpoint)
        state.checkpoints = [one for one in saved if one in kept]
        return self._folder / name, [self._folder / one for one in saved if one not in kept]
