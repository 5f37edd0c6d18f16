"""Your own code at the turns of a run."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from oslo.training.state import StepReport

if TYPE_CHECKING:
    from oslo.training.trainer import Trainer


class Callback:
    """Your own code at the turns of a run.

    Each method is called on every rank. `trainer.stop()`, on any of them, ends the run on all.
    """

    def on_train_begin(self, trainer: "Trainer") -> None: ...

    def on_step_end(self, trainer: "Trainer", report: StepReport) -> None:
        """Is called after each optimizer step.

        Args:
            trainer: the one that is running.
            report: has step, epoch, loss, learning_rate, grad_norm, seconds, tokens, flops, devices and peak_memory.
        """

    def on_evaluate(self, trainer: "Trainer", results: dict[str, Any]) -> None: ...

    def on_epoch_end(self, trainer: "Trainer", epoch: int) -> None:
        """Is called after the last step of an epoch.

        Args:
            trainer: the one that is running.
            epoch: counted from 1.
        """

    def on_save(self, trainer: "Trainer", folder: Path) -> None: ...

    def on_train_end(self, trainer: "Trainer") -> None: ...
