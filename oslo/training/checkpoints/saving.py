"""A trainer's checkpoint: a split checkpoint of the weights, and a state file that is replaced together with them.

The state file names a subfolder with the optimizer's state, which is written first. See docs/runs.md.
"""

import pickle
import secrets
import shutil
from pathlib import Path
from typing import Any

import torch

from oslo.checkpoint import optimizer_state
from oslo.checkpoint.folder import sync
from oslo.checkpoint.save import check_that_all_ranks_save, save_model, save_shards
from oslo.checkpoint.split_reader import SplitReader
from oslo.distributed.collectives import all_gather_objects, failing_together
from oslo.distributed.shard import Shard, local_shards, stored_buffers
from oslo.parallel.data import deepspeed
from oslo.training.checkpoints import integrity, state_file
from oslo.training.checkpoints.hyperparameters import Hyperparameters
from oslo.training.checkpoints.run_record import RunRecord
from oslo.training.checkpoints.state_file import RANKS_FILE, STATE_FILE, TRAINED, Stored
from oslo.training.engines import Engine
from oslo.training.optimizers import finite
from oslo.training.optimizers.lomo import Lomo
from oslo.training.state import TrainerState


def find(folder: Path) -> Path:
    """The folder itself, or the latest checkpoint in it."""
    if state_file.path_in(folder):
        return folder
    if found := state_file.periodic(folder):
        return found[-1]
    raise FileNotFoundError(f"{folder} is not a trainer's checkpoint, and holds none: it has no {STATE_FILE}.")


class Checkpoints:
    """Saves and loads the weights, the optimizer and the scheduler of one run. Call it on every rank."""

    def __init__(self, engine: Engine, base: Any, scheduler: Any, record: RunRecord) -> None:
        self._engine = engine
        self._base = base
        self._record = record
        self._mesh = engine.mesh
        self._has_adapter = engine.model is not base
        self._hyperparameters = Hyperparameters(engine, scheduler)

    def _weights(self) -> dict[str, tuple[Any, Shard]]:
        shards = local_shards(self._base).items()
        return {shard.name: (p, shard) for p, shard in shards if p.requires_grad or not self._has_adapter}

    def check_before_saving(self, step: int) -> None:
        """Raises, with the disk untouched, unless all ranks are saving and their weights are finite."""
        check_that_all_ranks_save(self._mesh)
        finite.check_weights(self._base, self._mesh, step)

    def save(self, folder: Path, state: TrainerState) -> None:
        engine, mesh = self._engine, self._mesh
        inner = folder / all_gather_objects(f"optimizer-{secrets.token_hex(4)}", mesh.world)[0]
        per_rank = all_gather_objects(self._hyperparameters.state() | {"step": state.step}, mesh.model)
        with failing_together(mesh.world):
            if mesh.world.rank == 0:
                inner.mkdir(parents=True)
                torch.save(per_rank, inner / RANKS_FILE)
        if engine.deepspeed:
            engine.deepspeed.save_checkpoint(inner, "zero", save_latest=False, exclude_frozen_parameters=True)
        else:
            optimizer_state.save(engine.optimizer, local_shards(self._base), mesh, inner)
        adapter = engine.model.gather_adapter() if self._has_adapter else None
        stored = Stored(inner.name, self._record.run, self._record.layout, state, self._record.to_save())

        def write_state(path: Path) -> None:
            for written in (*inner.rglob("*"), inner):
                sync(written)
            state_file.write(path, stored)
            if adapter is not None:
                engine.model.write_adapter(adapter, path)
                (path / "README.md").unlink(missing_ok=True)

        if self._has_adapter:
            options = {"variant": TRAINED.variant}
            save_shards(self._weights(), mesh, deepspeed.local_value, folder, False, options, write_state)
        else:
            save_model(self._base, mesh, deepspeed.local_value, folder, False, {}, write_state)
        integrity.add_checksums(folder, stored, mesh)
        for old in folder.glob("optimizer-" + "[0-9a-f]" * 8) if mesh.world.rank == 0 else ():
            if old != inner:
                shutil.rmtree(old, ignore_errors=True)

    def is_unfinished(self, folder: Path, total_steps: int) -> bool:
        """Whether the checkpoint is one from which this run would have steps left to take. It does not communicate."""
        try:
            stored = state_file.read(folder)
        except OSError:
            return False
        is_finished = state_file.is_finished(folder) or stored.state.step >= total_steps
        return not is_finished and not self._record.differences(folder, stored)

    def load(self, folder: Path, stored: Stored) -> list[str]:
        """Changes nothing until every rank has found the checkpoint fit. Returns notes for the user."""
        engine, mesh = self._engine, self._mesh
        inner = folder / stored.folder
        with failing_together(mesh.world):
            try:
                per_rank = torch.load(inner / RANKS_FILE, weights_only=True)
                if not engine.deepspeed:
                    states = optimizer_state.read(engine.optimizer, local_shards(self._base), inner, mesh.device)
            except (RuntimeError, EOFError, pickle.UnpicklingError) as error:
                raise OSError(f"The optimizer's state in {inner} is damaged or incomplete: {error}") from error
            saved = self._own_entry(per_rank, stored.layout)
            if saved.get("step", stored.state.step) != stored.state.step:
                raise OSError(f"{folder / STATE_FILE} is damaged: the optimizer's state is of step {saved['step']}.")
            self._hyperparameters.check(folder, saved)
            reader = self._checked_reader(folder, stored)

        with failing_together(mesh.world):
            # DeepSpeed's files have the trained weights, more precisely, but not the frozen ones.
            self._read_weights(reader, only_frozen=bool(engine.deepspeed))
        if engine.deepspeed:
            engine.deepspeed.load_checkpoint(inner, "zero", load_module_strict=False)
            deepspeed.reset_clipping(engine.deepspeed)
        else:
            optimizer_state.install(engine.optimizer, states, isinstance(engine.optimizer, Lomo))
            engine.after_loading()
        return self._hyperparameters.restore(saved)

    def _own_entry(self, per_rank: list[dict[str, Any]], layout: dict[str, Any]) -> dict[str, Any]:
        """A stage may have parameter groups of its own."""
        count = len(self._engine.optimizer.param_groups)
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

    def _read_weights(self, reader: SplitReader, only_frozen: bool) -> None:
        buffers = {name: (value, Shard(name, tuple(value.shape))) for name, value in stored_buffers(self._base).items()}
        for name, (parameter, shard) in (self._weights() | buffers).items():
            if name in reader.shapes and not (only_frozen and parameter.requires_grad):
                with reader.open(name) as stored:
                    value = shard.take(stored, torch.empty(shard.local_shape, dtype=parameter.dtype))
                weights, value = deepspeed.own_part(parameter, value)
                weights.copy_(value)
