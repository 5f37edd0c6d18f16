"""A trainer's checkpoint: a split checkpoint of the weights, and a state file that is replaced together with them.

The state file names a subfolder with the optimizer's state, which is written first. See docs/runs.md.
"""

import copy
import pickle
import secrets
import shutil
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from oslo.checkpoint import optimizer_state
from oslo.checkpoint.folder import sync
from oslo.checkpoint.save import ModelSave, check_that_all_ranks_save, save_shards
from oslo.checkpoint.source_weights import Held
from oslo.checkpoint.split_reader import SplitReader
from oslo.distributed.collectives import all_gather_objects, failing_together
from oslo.distributed.mesh import Mesh
from oslo.distributed.shard import local_shards
from oslo.optim import finite
from oslo.training.checkpoints import integrity, state_file
from oslo.training.checkpoints.hyperparameters import Hyperparameters
from oslo.training.checkpoints.run_record import RunRecord
from oslo.training.checkpoints.state_file import RANKS_FILE, STATE_FILE, TRAINED, Stored
from oslo.training.config import TrainConfig
from oslo.training.state import TrainerState
from oslo.training.updaters import Updater


def find(folder: Path) -> Path:
    """The folder itself, or the latest checkpoint in it."""
    if state_file.path_in(folder):
        return folder
    if found := state_file.periodic(folder):
        return found[-1]
    raise FileNotFoundError(f"{folder} is not a trainer's checkpoint, and holds none: it has no {STATE_FILE}.")


def with_resumed_date(config: TrainConfig, resume_from: str | bool | None) -> TrainConfig:
    """With the date that the resumed run's chat template wrote, so that the data need be tokenised only once."""
    if config.template_date or not resume_from:
        return config
    try:
        date = state_file.read(find(Path(config.output_dir if resume_from is True else resume_from))).template_date
    except OSError:  # there is no checkpoint yet, or the trainer will say what is wrong with it
        return config
    return config.model_copy(update={"template_date": date}) if date else config


class Checkpoints:
    """Saves and loads the weights, the optimizer and the scheduler of one run. Call it on every rank."""

    def __init__(self, updater: Updater, base: Any, scheduler: Any, record: RunRecord) -> None:
        self._updater = updater
        self._engine = updater.engine
        self._base = base
        self._record = record
        self._mesh = updater.mesh
        self._has_adapter = updater.model is not base
        self._hyperparameters = Hyperparameters(updater, scheduler)

    def _weights(self) -> Held:
        """Beside an adapter, a checkpoint leaves out the frozen ones."""
        return {
            shard.name: (parameter, shard)
            for parameter, shard in local_shards(self._base).items()
            if parameter.requires_grad or not self._has_adapter
        }

    def check_before_saving(self, step: int) -> None:
        """Raises, with the disk untouched, unless all ranks are saving and their weights are finite."""
        check_that_all_ranks_save(self._mesh)
        finite.check_weights(self._base, self._mesh, step)

    def prepare(
        self, folder: Path, state: TrainerState, replaces: Sequence[Path] = (), host: Mesh | None = None
    ) -> Callable[[], None]:
        """Takes all that the checkpoint needs from the run, and returns the function that writes it.

        Args:
            replaces: the checkpoints that the caller removes afterwards. If it is killed first, a resume does.
            host: groups on which another thread is to write, from copies on the CPU, while the run goes on.
        """
        mesh = host or self._mesh
        read = self._engine.gathered_value
        inner = folder / all_gather_objects(f"optimizer-{secrets.token_hex(4)}", self._mesh.world)[0]
        own_entry = self._hyperparameters.state() | {"step": state.step}
        per_rank = copy.deepcopy(all_gather_objects(own_entry, self._mesh.model))
        stored = Stored(inner.name, self._record.run, self._record.layout, copy.deepcopy(state), self._record.to_save())
        stored.replaces = [path.name for path in replaces]

        if host is None:
            write_optimizer = partial(self._engine.save_optimizer, self._updater.optimizer, inner)
        else:
            collected = optimizer_state.collect(self._updater.optimizer, local_shards(self._base))
            collected.shaped = self._copies(collected.shaped, host)
            write_optimizer = partial(optimizer_state.write, collected, host, read, inner)

        write_weights: Callable[[Callable[[Path], None]], None]
        if self._has_adapter:
            trained = self._copies(self._weights(), host)
            write_weights = partial(save_shards, trained, mesh, read, folder, False, {"variant": TRAINED.variant})
        else:
            model_save = ModelSave(self._base, self._mesh, False, {})
            model_save.held = self._copies(model_save.held, host)
            write_weights = partial(model_save.write, mesh, read, folder)
        adapter = self._adapter_files()

        def write_state(path: Path) -> None:
            for written in (*inner.rglob("*"), inner):
                sync(written)
            state_file.write(path, stored)
            if adapter is not None:
                with adapter:
                    shutil.copytree(adapter.name, path, ignore=shutil.ignore_patterns("README.md"), dirs_exist_ok=True)

        def write() -> None:
            with failing_together(mesh.world):
                if mesh.world.rank == 0:
                    inner.mkdir(parents=True)
                    torch.save(per_rank, inner / RANKS_FILE)
            write_optimizer()
            write_weights(write_state)
            integrity.add_checksums(folder, stored, mesh)
            for old in folder.glob("optimizer-" + "[0-9a-f]" * 8) if mesh.world.rank == 0 else ():
                if old != inner:
                    shutil.rmtree(old, ignore_errors=True)

        return write

    def _copies(self, held: Held, host: Mesh | None) -> Held:
        if host is None:
            return held
        primary = {name: (tensor, shard) for name, (tensor, shard) in held.items() if shard.is_primary}
        return {name: (self._engine.snapshot(tensor, host), shard) for name, (tensor, shard) in primary.items()}

    def _adapter_files(self) -> tempfile.TemporaryDirectory[str] | None:
        """On rank 0, a folder with the adapter as peft saves it. peft is not safe to call from another thread."""
        if not self._has_adapter:
            return None
        values = self._updater.model.gather_adapter()
        files = tempfile.TemporaryDirectory() if self._mesh.world.rank == 0 else None
        with failing_together(self._mesh.world):
            if files is not None:
                self._updater.model.write_adapter(values, Path(files.name))
        return files

    def is_unfinished(self, folder: Path, total_steps: int) -> bool:
        """Whether the checkpoint is one from which this run would have steps left to take. It does not communicate."""
        try:
            stored = state_file.read(folder)
        except OSError:
            return False
        is_finished = state_file.is_finished(folder) or stored.state.step >= total_steps
        return not is_finished and self._record.may_be_of(folder, stored)

    def load(self, folder: Path, stored: Stored) -> list[str]:
        """Changes nothing until every rank has found the checkpoint fit. Returns notes for the user."""
        mesh = self._mesh
        inner = folder / stored.folder
        with failing_together(mesh.world):
            try:
                per_rank = torch.load(inner / RANKS_FILE, weights_only=True)
                install_optimizer = self._engine.read_optimizer(self._updater.optimizer, inner)
            except (RuntimeError, EOFError, pickle.UnpicklingError) as error:
                raise OSError(f"The optimizer's state in {inner} is damaged or incomplete: {error}") from error
            saved = self._own_entry(per_rank, stored.layout)
            if saved.get("step", stored.state.step) != stored.state.step:
                raise OSError(f"{folder / STATE_FILE} is damaged: the optimizer's state is of step {saved['step']}.")
            self._hyperparameters.check(folder, saved)
            reader = self._checked_reader(folder, stored)

        with failing_together(mesh.world):
            # DeepSpeed's files have the trained weights, more precisely, but not the frozen ones.
            self._engine.read_weights(reader, only_frozen=self._updater.deepspeed is not None)
        install_optimizer()
        self._updater.after_loading()
        return self._hyperparameters.restore(saved)

    def _own_entry(self, per_rank: list[dict[str, Any]], layout: dict[str, Any]) -> dict[str, Any]:
        """A stage may have parameter groups of its own."""
        count = len(self._updater.optimizer.param_groups)
        same = layout["blocks"] == self._record.layout["blocks"]
        entries = [per_rank[self._mesh.pipeline.rank * layout["tp_size"]]] if same else per_rank
        fitting = [entry for entry in entries if len(entry["groups"]) == count]
        if not fitting or any(entry["groups"] != fitting[0]["groups"] for entry in fitting):
            raise ValueError(
                "The checkpoint's optimizer has other parameter groups. Keep weight_decay as it was, or make the same "
                "groups on every rank."
            )
        return fitting[0]

    def _checked_reader(self, folder: Path, stored: Stored) -> SplitReader:
        reader = SplitReader(folder / stored.manifest)
        for name, (_, shard) in self._weights().items():
            if reader.shapes.get(name) != shard.shape and name != "idle.weight":
                raise ValueError(f"{folder} is of another model: its {name} is {reader.shapes.get(name, 'missing')}.")
        return reader
