"""Your own code at the turns of a run."""

from pathlib import Path
from typing import Any


class Callback:
    """Your own code at the turns of a run.

    Each method is called on every rank. `trainer.stop()`, on any of them, ends the run on all.
    """

    def on_train_begin(self, trainer: Any) -> None: ...

    def on_step_end(self, trainer: Any, report: Any) -> None:
        """`report` has step, epoch, loss, learning_rate, grad_norm, seconds, tokens, flops, devices, peak_memory."""

    def on_evaluate(self, trainer: Any, results: dict[str, Any]) -> None: ...

    def on_epoch_end(self, trainer: Any, epoch: int) -> None:
        """The first is 1."""

    def on_save(self, trainer: Any, folder: Path) -> None: ...

    def on_train_end(self, trainer: Any) -> None: ...
