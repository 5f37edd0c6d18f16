"""What a checkpoint knows of its run: the data, the model, the adapter and the settings. See docs/training.md."""

import datetime
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from oslo.data.blender import Items
from oslo.distributed.collectives import all_gather_objects, failing_together
from oslo.mixers.attention.shared import SharedHeads
from oslo.mixers.latent_attention import LatentHeads
from oslo.mixers.mamba1 import MambaChannels
from oslo.mixers.recurrent.forward import RunsFormula
from oslo.modeling.frozen_weights import widen_experts
from oslo.optim.resume import reporting_damage
from oslo.parallel.data.engine import mesh_of
from oslo.quantization.config import leaves_experts
from oslo.runtime.state import ParallelModel
from oslo.training.checkpoints import resume_rules
from oslo.training.checkpoints.digests import digest_of, is_same, weight_sums
from oslo.training.checkpoints.resume_rules import changes, comparable
from oslo.training.checkpoints.state_file import STATE_FILE, Stored
from oslo.training.config import TrainConfig
from oslo.training.data.parts import parts_of
from oslo.training.reporting.evaluators import Evaluator
from oslo.training.state import TrainedModel
from oslo.training.updaters import Updater

if TYPE_CHECKING:
    from peft import PeftModel

# Keys of the layout, each for a kind of layer that tensor ranks split by head unless `split_<key>` is off.
_BY_HEAD: dict[str, Callable[[nn.Module], bool]] = {
    "latent_attention": lambda module: isinstance(module, LatentHeads),
    "shared_attention": lambda module: isinstance(module, SharedHeads),
    "recurrent_layers": lambda module: (
        isinstance(module, MambaChannels) or (isinstance(module, RunsFormula) and module.division is not None)
    ),
}
_MOST_NAMED = 8  # differences in one message


class RunRecord:
    """Make it on every rank, before an engine has touched the weights. Then call `add_data` and `add_updater`.

    Attributes:
        run: the sizes and kinds that every checkpoint has, and that must stay.
        layout: how the ranks divide the model.
    """

    def __init__(self, config: TrainConfig, model: TrainedModel, base: ParallelModel) -> None:
        mesh, stage = mesh_of(base), base._placed().stage
        self._config = config
        self._has_adapter = model is not base
        self.run: dict[str, Any] = {
            "seed": config.seed,
            "shuffle": config.shuffle,
            "adapter": self._has_adapter,
        }
        self.layout: dict[str, Any] = {
            "tp_size": mesh.tensor.size,
            "pp_size": mesh.pipeline.size,
            "dp_size": mesh.data.size,
            "blocks": comparable([[len(chunk) for chunk in stage.chunks], stage.owners]) if stage else None,
        }
        if mesh.context.size > 1:
            self.layout["cp_size"] = mesh.context.size
        for key, is_by_head in _BY_HEAD.items():
            if any(all_gather_objects(any(map(is_by_head, base.modules())), mesh.world)):
                self.layout[key] = "by head"
        self._world = mesh.world
        adapter = cast("PeftModel", model).active_peft_config.to_dict() if self._has_adapter else {}
        self._own: dict[str, Any] = {
            "settings": resume_rules.fixed_settings(config),
            "data_sources": resume_rules.data_sources(config),
            "model_config": comparable(base.config.to_dict(), resume_rules.IGNORED_IN_MODEL),
            "adapter_config": comparable(adapter, resume_rules.IGNORED_IN_ADAPTER),
            "start": {"source": self._named_source(base), "weights": weight_sums(base)},
        }
        self._start = self._own["start"]  # of the run's step 0, which may have been taken by an earlier process

    def _named_source(self, base: ParallelModel) -> str | None:
        """Where the config says that the trained weights start from, if the model was really built from there."""
        if self._has_adapter:
            return self._config.adapter
        is_from_config = self._config.model and Path(base.config.name_or_path or "") == Path(self._config.model)
        return self._config.model if is_from_config else None

    def add_data(self, data: Items, evaluators: Sequence[Evaluator], date: datetime.date | None) -> None:
        """`date` is the one that the chat template wrote into the data."""
        self.run["records"] = len(data)
        with failing_together(self._world):
            digests = {"data": digest_of(data), "evaluation": _evaluation(self._config, evaluators)}
        self._own |= all_gather_objects(digests | {"template_date": date and date.isoformat()}, self._world)[0]

    def add_updater(self, updater: Updater, scheduler: LRScheduler | None, global_batch: int) -> None:
        self.run |= {
            "global_batch": global_batch,
            "optimizer": type(updater.optimizer).__name__,
            "optimizer_held_by": updater.optimizer_held_by,
            "scheduler": type(scheduler).__name__,
        }
        if updater.engine.holds_optimizer:
            weights = self._own["start"]["weights"]
            self._own["deepspeed"] = {
                "settings": resume_rules.fixed_deepspeed_settings(self._config),
                "precision": updater.held_precision,
                "frozen": sorted(name for name in weights if not weights[name]["is_trained"]),
            }

    def to_save(self) -> dict[str, Any]:
        return self._own | {"start": self._start}

    def inherit(self, stored: Stored) -> None:
        """After a resume, the run started where the checkpoint's run did."""
        self._start = stored.record.get("start", self._start)

    def follow_experts(self, base: ParallelModel, stored: Stored) -> None:
        """A QLoRA run that left its stacked experts unquantized goes on that way. Call it on every rank."""
        fields = stored.record.get("model_config", {}).get("quantization_config")
        if leaves_experts(fields or {}) and (names := widen_experts(base)):
            sums = weight_sums(base)
            self._own["start"]["weights"] |= {name: sums[name] for name in names}
            self._own["model_config"] = comparable(base.config.to_dict(), resume_rules.IGNORED_IN_MODEL)

    def is_scored_as(self, stored: Stored) -> bool:
        """Whether the checkpoint's best score can be compared with this run's."""
        return stored.record.get("evaluation", self._own["evaluation"]) == self._own["evaluation"]

    def migrated(self, stored: Stored, datasets: Sequence[Any]) -> tuple[Stored, list[str]]:
        """The checkpoint as it is to be checked, and notes for the user.

        The digest in one of oslo 0.1 cannot be compared with data that is read in another way since.
        """
        saved = stored.record
        is_of_first_release = bool(saved) and "template_date" not in saved
        parts = [part for dataset in datasets for part in parts_of(dataset)]
        if not is_of_first_release or not any(getattr(part, "differs_from_first_release", False) for part in parts):
            return stored, []
        if saved.get("data") == self._own["data"] or changes(saved.get("data_sources", {}), self._own["data_sources"]):
            return stored, []
        note = (
            "Its data was prepared by oslo 0.1, and cannot be compared with what is made of those records now. If "
            "their number has changed, so has their order in this epoch."
        )
        return replace(stored, run=stored.run | {"records": self.run["records"]}, record=saved | {"data": None}), [note]

    def check(self, folder: Path, stored: Stored) -> None:
        """Raises ValueError, naming what differs, unless this run can continue the checkpoint's."""
        way_out = f"To start anew from its weights, give it as {'adapter' if stored.run.get('adapter') else 'model'}."
        if differences := self.differences(folder, stored):
            if len(differences) > _MOST_NAMED:
                differences[_MOST_NAMED:] = [f"and {len(differences) - _MOST_NAMED} more differences"]
            raise ValueError(f"{folder} is of a run with {'; '.join(differences)}. {way_out}")
        by_layer = [key for key in _BY_HEAD if key in self.layout and key not in stored.layout]
        if "deepspeed" in self._own and by_layer and stored.layout.get("tp_size") == self.layout["tp_size"]:
            options = " and ".join(f"split_{key}: false" for key in by_layer)
            raise ValueError(
                f"DeepSpeed's state in {folder} has its {' and '.join(by_layer).replace('_', ' ')} cut layer by layer. "
                f"To resume it, add {options} to model_args, or pass that while loading the model."
            )
        if "deepspeed" in self._own and stored.layout != self.layout:
            raise ValueError(
                f"DeepSpeed's state in {folder} is cut for the layout {stored.layout}, and cannot move to "
                f"{self.layout}. Resume at that layout. {way_out}"
            )

    def differences(self, folder: Path, stored: Stored) -> list[str]:
        """Phrases that complete "The checkpoint is of a run with", one for each thing that may not change and has."""
        found = changes(stored.run, self.run)
        saved = stored.record
        if not saved:
            return found
        with reporting_damage(folder / STATE_FILE):
            # A field that is newer than the checkpoint was, in effect, at its default.
            settings = resume_rules.fixed_settings(TrainConfig.model_construct()) | saved["settings"]
            found += changes(settings, self._own["settings"])
            found += self._data_differences(saved)
            found += self._weight_differences(folder, saved["start"])
            found += self._adapter_differences(saved)
            found += changes(saved["model_config"], self._own["model_config"], "the model's ")
            if "deepspeed" in saved and "deepspeed" in self._own:
                found += _deepspeed_differences(saved["deepspeed"], self._own["deepspeed"])
        return list(dict.fromkeys(found))

    def _adapter_differences(self, saved: dict[str, Any]) -> list[str]:
        """Targets that are written in another way are the same if they lead to the same weights."""
        has_same_layers = saved["start"]["weights"].keys() == self._own["start"]["weights"].keys()
        stored = comparable(saved["adapter_config"], ["target_modules"] if has_same_layers else [])
        return changes(stored, self._own["adapter_config"], "the adapter's ")

    def _data_differences(self, saved: dict[str, Any]) -> list[str]:
        digests = saved["data"], self._own["data"]
        if None in digests or digests[0] == digests[1]:
            return []
        causes = changes(saved["data_sources"], self._own["data_sources"])
        if self._has_other_date(saved):
            date = saved["template_date"]
            causes.append(f"its chat template wrote the date {date}, so make the data with template_date={date!r}")
        return [f"other training data ({'; '.join(causes) or 'its records, their order or their tokens differ'})"]

    def _has_other_date(self, saved: dict[str, Any]) -> bool:
        dates = saved.get("template_date"), self._own["template_date"]
        return all(dates) and dates[0] != dates[1]

    def may_be_of(self, folder: Path, stored: Stored) -> bool:
        """Whether the checkpoint may be this run's. Data of another day cannot be compared, and counts as the same."""
        if self._has_other_date(stored.record) and not self._config.template_date:
            stored = replace(stored, record=stored.record | {"data": None})
        return not self.differences(folder, stored)

    def _weight_differences(self, folder: Path, start: dict[str, Any]) -> list[str]:
        saved, present = start["weights"], self._own["start"]["weights"]
        shared = [name for name in present if name in saved]
        differing = [name for name in shared if not is_same(saved[name], present[name])]

        # Under an adapter, the checkpoint does not hold the frozen weights, so the model must bring the same ones.
        switched = [name for name in shared if saved[name]["is_trained"] != present[name]["is_trained"]]
        if self._has_adapter and switched:
            return [f"other trained weights beside the frozen ones, such as {switched[0]}"]
        frozen = [name for name in differing if not present[name]["is_trained"]]
        if self._has_adapter and frozen:
            before, now = saved[frozen[0]]["dtype"], present[frozen[0]]["dtype"]
            precision = "" if before == now else f", and was in {before}, not {now}"
            return [f"another base model (its {frozen[0]} has other values{precision})"]

        # The checkpoint replaces all other weights, so a random start may differ. A start that was asked for may not.
        source = self._own["start"]["source"]
        if not source or not differing or _is_of_run(Path(source), folder):
            return []
        if source == start["source"] and len(differing) <= len(shared) / 2:  # such as a new head
            return []
        kind = "adapter to start from" if self._has_adapter else "base model"
        return [f"another {kind} than {source} (its {differing[0]} has other values)"]


def _is_of_run(source: Path, checkpoint: Path) -> bool:
    """Whether the folder is the checkpoint, another of its run, or the run's result."""
    source = source.resolve()
    checkpoint = checkpoint.resolve()
    is_sibling = source.parent == checkpoint.parent and (source / STATE_FILE).is_file()
    return is_sibling or source in (checkpoint, checkpoint.parent)


def _evaluation(config: TrainConfig, evaluators: Sequence[Evaluator]) -> dict[str, Any]:
    """What the best checkpoint is chosen by."""
    datasets = [getattr(evaluator, "dataset", ()) for evaluator in evaluators]
    return {
        "best_metric": config.best_metric,
        "metrics": [name for evaluator in evaluators for name in evaluator.metrics],
        "data": [digest_of(dataset) for dataset in datasets],
    }


def _deepspeed_differences(saved: dict[str, Any], present: dict[str, Any]) -> list[str]:
    unset = dict.fromkeys([*saved["settings"], *present["settings"]], "unset")
    found = changes(unset | saved["settings"], unset | present["settings"], "ds_config's ")
    if saved["precision"] != present["precision"]:
        found.append(f"precision={saved['precision']}, not {present['precision']}, which DeepSpeed's state holds")
    if changed := set(saved["frozen"]) ^ set(present["frozen"]):
        found.append(f"other frozen weights, such as {min(changed)}, which DeepSpeed's state holds")
    return found
