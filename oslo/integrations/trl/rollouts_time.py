"""Adds to TRL's metrics how the seconds of each step divide."""

import time
from collections import defaultdict
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any

from transformers import TrainerCallback


class StepClock(TrainerCallback):
    """`rollout_time` is generation with its tools. `scoring_time` is the rewards, with the old and the reference
    log-probabilities. `update_time` is the rest: the forward and backward passes, and the optimizer.
    """

    def __init__(self, metrics: MutableMapping[str, list[float]]) -> None:
        self._metrics = metrics
        self._seconds: dict[str, float] = defaultdict(float)
        self._started = 0.0

    @contextmanager
    def timing(self, part: str) -> Iterator[None]:
        """The parts are "rollout", and "collection", which holds that and the scoring."""
        started = time.perf_counter()
        yield
        self._seconds[part] += time.perf_counter() - started

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._seconds.clear()  # of an evaluation
        self._started = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        rollout, collection = self._seconds["rollout"], self._seconds["collection"]
        self._metrics["rollout_time"].append(rollout)
        self._metrics["scoring_time"].append(collection - rollout)
        self._metrics["update_time"].append(time.perf_counter() - self._started - collection)
