"""The optimizer's parameter groups, the scheduler and the loss scale, across a resume.

Restoring them as they were saved would undo whatever the user has changed since. So a checkpoint also keeps the values
that its run started with, and a difference from those is applied or refused.
"""

from pathlib import Path
from typing import Any, NotRequired

from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from oslo.optim import resume
from oslo.training.checkpoints.resume_rules import changes, comparable
from oslo.training.updaters import Updater

_OWN_SETTINGS = ("params", "foreach", "fused", "capturable", "param_names")  # of a group: this run's own
# What a group's or a scheduler's state says of its progress, as opposed to its arguments.
_GROUP_PROGRESS = ("initial_lr", "step")
_SCHEDULER_PROGRESS = (
    *("last_epoch", "_step_count", "_last_lr", "_get_lr_called_within_step", "_is_initial", "base_lrs"),
    *("best", "num_bad_epochs", "cooldown_counter", "T_cur", "T_i"),
)


class RankState(resume.GroupState):
    """A rank's entry in a checkpoint. Older ones lack the keys that are not required."""

    scaler: dict[str, Any] | None
    step: NotRequired[int]
    initial_groups: NotRequired[list[dict[str, Any]]]
    initial_scheduler: NotRequired[dict[str, Any]]


class Hyperparameters:
    """Make it before the first step."""

    def __init__(self, updater: Updater, scheduler: LRScheduler | None) -> None:
        self._updater = updater
        self._scheduler = scheduler
        self._initial_groups = [
            comparable(group | {"lr": group.get("initial_lr", group.get("lr"))}, _GROUP_PROGRESS)
            for group in self._groups()
        ]
        self._initial_scheduler = comparable(scheduler.state_dict() if scheduler else {}, _SCHEDULER_PROGRESS)

    def _groups(self) -> list[dict[str, Any]]:
        simple = bool | int | float | str | tuple | None
        return [
            {key: value for key, value in group.items() if key not in _OWN_SETTINGS and isinstance(value, simple)}
            for group in self._updater.optimizer.param_groups
        ]

    def state(self, step: int) -> RankState:
        scaler = self._updater.scaler
        return {
            **resume.group_state(self._updater.engine, self._updater.optimizer, self._scheduler),
            "groups": self._groups(),
            "step": step,
            "scaler": scaler.state_dict() if scaler else None,
            "initial_groups": self._initial_groups,
            "initial_scheduler": self._initial_scheduler,
        }

    def check(self, folder: Path, saved: RankState) -> None:
        """Refuses each change that `restore` would undo."""
        differences = changes(saved.get("initial_scheduler", {}), self._initial_scheduler, "the scheduler's ")
        for before, now in zip(_initial_groups(saved), self._initial_groups, strict=True):
            differences += changes(comparable(before, ["lr"]), now, "the optimizer's ")
            if _is_new_rate(before, now) and not isinstance(self._scheduler, LambdaLR):
                differences.append(f"learning_rate={before['lr']}, not {now['lr']}, which its scheduler cannot follow")
        if differences:
            raise ValueError(
                f"{folder} is of a run with {'; '.join(dict.fromkeys(differences))}. Resume with its settings, or "
                "start anew from its weights."
            )

    def restore(self, saved: RankState) -> list[str]:
        """Returns a note for the user if the learning rate is a new one."""
        groups, scheduler = self._updater.optimizer.param_groups, self._scheduler
        resume.restore_groups(saved, self._updater.optimizer, scheduler)
        if self._updater.scaler and saved["scaler"]:
            self._updater.scaler.load_state_dict(saved["scaler"])
        if not isinstance(scheduler, LambdaLR):
            return []

        # Its rate is a function of the step, so it follows a new peak, warm-up or end from here on.
        notes = []
        for index, (before, now) in enumerate(zip(_initial_groups(saved), self._initial_groups, strict=True)):
            if _is_new_rate(before, now):
                groups[index]["initial_lr"] = scheduler.base_lrs[index] = now["lr"]
                notes.append(f"learning_rate is now {now['lr']}, and was {before['lr']}.")
            groups[index]["lr"] = scheduler.base_lrs[index] * scheduler.lr_lambdas[index](scheduler.last_epoch)
        return list(dict.fromkeys(notes))


def _initial_groups(saved: RankState) -> list[dict[str, Any]]:
    """An older checkpoint has only the groups of its last step, which still tell the peak rate and the decay."""
    if "initial_groups" in saved:
        return saved["initial_groups"]
    names = {"initial_lr": "lr", "weight_decay": "weight_decay"}
    return [{names[key]: group[key] for key in names if key in group} for group in saved["groups"]]


def _is_new_rate(before: dict[str, Any], now: dict[str, Any]) -> bool:
    return before.get("lr") is not None and now["lr"] is not None and before["lr"] != now["lr"]
