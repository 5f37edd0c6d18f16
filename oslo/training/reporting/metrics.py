"""What an evaluator's results come to. A metric is given every record once, in the dataset's order, on every rank."""

import math
from typing import Any


class BaseMetric:
    """Adds up what an evaluator makes of each batch. Subclass it with `reset`, `update` and `get_metric`."""

    greater_is_better = True

    def reset(self) -> None:
        """Called before each evaluation."""

    def update(self, result: dict[str, Any]) -> None:
        """Gets what the evaluator made of one batch."""
        raise NotImplementedError

    def get_metric(self) -> Any:
        raise NotImplementedError


class LossMetric(BaseMetric):
    """The mean over all targets, so that a long record counts for more."""

    greater_is_better = False
    _total, _targets = 0.0, 0

    def reset(self) -> None:
        self._total = 0.0
        self._targets = 0

    def update(self, result: dict[str, Any]) -> None:
        self._total += result["loss"] * result["targets"]
        self._targets += result["targets"]

    def get_metric(self) -> float:
        return self._total / self._targets if self._targets else math.nan


class PPLMetric(LossMetric):
    """Perplexity: e to the power of the mean loss over all targets."""

    def get_metric(self) -> float:
        return math.inf if (loss := super().get_metric()) > 700 else math.exp(loss)


class AccuracyMetric(BaseMetric):
    """The share of predictions that equal their target. Space around a text does not count."""

    _right = _all = 0

    def reset(self) -> None:
        self._right = self._all = 0

    def update(self, result: dict[str, Any]) -> None:
        for pair in zip(result["pred"], result["target"], strict=True):
            predicted, target = (one.strip() if isinstance(one, str) else one for one in pair)
            self._right += bool(predicted == target)
            self._all += 1

    def get_metric(self) -> float:
        return self._right / self._all if self._all else math.nan


class DecodeMetric(BaseMetric):
    """The generated texts, one for each record."""

    _texts: tuple[str, ...] = ()

    def reset(self) -> None:
        self._texts = ()

    def update(self, result: dict[str, Any]) -> None:
        self._texts += tuple(result["pred"])

    def get_metric(self) -> list[str]:
        return list(self._texts)
