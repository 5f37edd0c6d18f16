"""A trainer's checkpoint: a split checkpoint of the weights, and a state file that is replaced together with them.

The state file names a subfolder with the optimizer's state, which is written first. See docs/checkpoints.md.
"""

import json
import pickle
import re
import secrets
import shutil
from pathlib import Path
from typing import Any

import torch

from oslo.checkpoint.folder import Names, current, sync
from oslo.checkpoint.save import check_that_all_ranks_save, save_model, save_shards
from oslo.checkpoint.split_reader import SplitReader
from oslo.distributed.collectives import all_gather_objects, failing_together
from oslo.distributed.shard import Shard, local_shards, stored_buffers
from oslo.integrations import deepspeed
from oslo.training import optimizer_state
from oslo.training.engines import Engine
from oslo.training.lomo import Lomo
from oslo.training.state import TrainerState

FORMAT, VERSION = "oslo-trainer", 1
STATE_FILE, _RANKS_FILE = "oslo_trainer.json", "ranks.pt"
_WHOLE, _TRAINED = Names(), Names("trained")  # with an adapter, only what is trained is saved
_OWN_SETTINGS = ("params", "foreach", "fused", "capturable", "param_names")  # of a group: this run's own


def _state_file(folder: Path) -> Path | None:
    found = [current(folder, names, STATE_FILE) for names in (_WHOLE, _TRAINED)]
    return max(filter(Path.is_file, found), key=lambda path: len(path.parts), default=None)


def periodic(output_dir: Path) -> list[Path]:
    """The whole checkpoints that a trainer has left there, oldest first."""
    found = [path for path in output_dir.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(filter(_state_file, found), key=lambda path: int(path.name.partition("-")[2]))


def find(folder: Path) -> Path:
    """The folder itself, or the latest checkpoint in it."""
    if found := [folder] if _state_file(folder) else periodic(folder):
        return found[-1]
    raise FileNotFoundError(f"{folder} is not a trainer's checkpoint, and holds none: it has no {STATE_FILE}.")


def remove(folder: Path) -> None:
    (folder / STATE_FILE).unlink(missing_ok=True)  # first, so that what a kill leaves is not taken for a checkpoint
    shutil.rmtree(folder, ignore_errors=True)


def read_state(folder: Path) -> dict[str, Any]:
    path = _state_file(folder) or folder / STATE_FILE
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] != FORMAT:
            raise ValueError(f"its format is {stored['format']!r}")
        if stored["version"] != VERSION:
            raise OSError(f"{path} has version {stored['version']!r}, and this oslo reads {VERSION}. Upgrade oslo.")
        state = stored["state"] = TrainerState(**stored["state"])
        state.history = {name: [(step, value) for step, value in rows] for name, rows in state.history.items()}
        names = [stored["folder"], *state.checkpoints]
        if not all(re.fullmatch(r"optimizer-[0-9a-f]{8}|checkpoint-\d+", name) for name in names):
            raise ValueError(f"one of {names} is not the name of a checkpoint's folder")
        return {key: stored[key] for key in ("state", "folder", "run", "layout")}
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise OSError(f"{path} is damaged or incomplete: {error!r}.") from error


class Checkpoints:
    def __init__(self, engine: Engine, base: Any, scheduler: Any, run: dict[str, Any]) -> None:
        """`run` has the settings that decide which records a step takes, and must therefore stay."""
        self._engine, self._base, self._scheduler, self._mesh = engine, base, scheduler, engine.mesh
        self._has_adapter = engine.model is not base
        holder = f"ZeRO {engine.deepspeed.zero_optimization_stage()}" if engine.deepspeed else "torch"
        kinds = {"optimizer": type(engine.optimizer).__name__, "optimizer_held_by": holder}
        self._run = run | kinds | {"adapter": self._has_adapter, "scheduler": type(scheduler).__name__}
        stage, mesh = base._placement.stage, self._mesh
        self._layout = {"tp_size": mesh.tensor.size, "pp_size": mesh.pipeline.size, "dp_size": mesh.data.size}
        self._layout["blocks"] = [[len(chunk) for chunk in stage.chunks], stage.owners] if stage else None  # type: ignore[assignment]

    def _weights(self) -> dict[str, tuple[Any, Shard]]:
        shards = local_shards(self._base).items()
        return {shard.name: (p, shard) for p, shard in shards if p.requires_grad or not self._has_adapter}

    def save(self, folder: Path, state: TrainerState) -> None:
        engine, mesh = self._engine, self._mesh
        check_that_all_ranks_save(mesh)
        inner = folder / all_gather_objects(f"optimizer-{secrets.token_hex(4)}", mesh.world)[0]
        per_rank = all_gather_objects(self._small_state(), mesh.model)
        with failing_together(mesh.world):
            if mesh.world.rank == 0:
                inner.mkdir(parents=True)
                torch.save(per_rank, inner / _RANKS_FILE)
        if engine.deepspeed:
            engine.deepspeed.save_checkpoint(inner, "zero", save_latest=False, exclude_frozen_parameters=True)
        else:
            optimizer_state.save(engine.optimizer, local_shards(self._base), mesh, inner)
        adapter = engine.model.gather_adapter() if self._has_adapter else None

        def write_state(path: Path) -> None:
            for written in (*inner.rglob("*"), inner):
                sync(written)
            head = {"format": FORMAT, "version": VERSION, "folder": inner.name, "run": self._run}
            (path / STATE_FILE).write_text(json.dumps(head | {"layout": self._layout, "state": vars(state)}))
            if adapter is not None:
                engine.model.write_adapter(adapter, path)
                (path / "README.md").unlink(missing_ok=True)

        if self._has_adapter:
            options = {"variant": _TRAINED.variant}
            save_shards(self._weights(), mesh, deepspeed.local_value, folder, False, options, write_state)
        else:
            save_model(self._base, mesh, deepspeed.local_value, folder, False, {}, write_state)
        for old in folder.glob("optimizer-" + "[0-9a-f]" * 8) if mesh.world.rank == 0 else ():
            if old != inner:
                shutil.rmtree(old, ignore_errors=True)

    def _small_state(self) -> dict[str, Any]:
        groups, scaler = self._engine.optimizer.param_groups, self._engine.scaler
        simple = bool | int | float | str | tuple | None
        return {
            "groups": [
                {k: v for k, v in group.items() if k not in _OWN_SETTINGS and isinstance(v, simple)} for group in groups
            ],
            "scheduler": self._scheduler.state_dict() if self._scheduler else None,
            "scaler": scaler.state_dict() if scaler else None,
        }

    def load(self, folder: Path) -> TrainerState:
        engine, mesh = self._engine, self._mesh
        with failing_together(mesh.world):
            stored = read_state(folder)
            self._check(folder, stored)
            inner = folder / stored["folder"]
            try:
                per_rank = torch.load(inner / _RANKS_FILE, weights_only=True)
                small = self._own_entry(per_rank, stored["layout"])
                if not engine.deepspeed:
                    states = optimizer_state.read(engine.optimizer, local_shards(self._base), inner, mesh.device)
            except (RuntimeError, EOFError, pickle.UnpicklingError) as error:
                raise OSError(f"The optimizer's state in {inner} is damaged or incomplete: {error}") from error
            reader = self._checked_reader(folder)
            if engine.deepspeed and not any((inner / "zero").glob("*model_states.pt")):
                raise FileNotFoundError(f"DeepSpeed's files are missing from {inner}.")
        if engine.deepspeed:
            engine.deepspeed.load_checkpoint(inner, "zero", load_module_strict=False)
        else:
            with failing_together(mesh.world):
                self._read_weights(reader)
            optimizer_state.install(engine.optimizer, states, isinstance(engine.optimizer, Lomo))
            engine.after_loading()
        self._set_small_state(small)
        return stored["state"]

    def _check(self, folder: Path, stored: dict[str, Any]) -> None:
        way_out = (
            f"To start anew from its weights, give it as {'adapter' if stored['run'].get('adapter') else 'model'}."
        )
        for key, value in self._run.items():
            if stored["run"].get(key) != value:
                raise ValueError(f"{folder} is of a run with {key}={stored['run'].get(key)}, not {value}. {way_out}")
        if self._engine.deepspeed and stored["layout"] != self._layout:
            raise ValueError(
                f"DeepSpeed's state in {folder} is cut for the layout {stored['layout']}, and cannot move to "
                f"{self._layout}. Resume at that layout. {way_out}"
            )

    def _own_entry(self, per_rank: list[dict[str, Any]], layout: dict[str, Any]) -> dict[str, Any]:
        """A stage may have parameter groups of its own."""
        count = len(self._engine.optimizer.param_groups)
        same = layout["blocks"] == self._layout["blocks"]
        entries = [per_rank[self._mesh.pipeline.rank * layout["tp_size"]]] if same else per_rank
        fitting = [entry for entry in entries if len(entry["groups"]) == count]
        if not fitting or any(entry["groups"] != fitting[0]["groups"] for entry in fitting):
            raise ValueError("The checkpoint's optimizer has other parameter groups. Make the same ones on every rank.")
        return fitting[0]

    def _set_small_state(self, small: dict[str, Any]) -> None:
        groups, scheduler = self._engine.optimizer.param_groups, self._scheduler
        for group, values in zip(groups, small["groups"], strict=True):
            group.update(values)
        if scheduler:
            scheduler.load_state_dict(small["scheduler"])
        if isinstance(scheduler, torch.optim.lr_scheduler.LambdaLR):  # whose end may have been put off
            for group, rate, factor in zip(groups, scheduler.base_lrs, scheduler.lr_lambdas, strict=True):
                group["lr"] = rate * factor(scheduler.last_epoch)
        if self._engine.scaler and small["scaler"]:
            self._engine.scaler.load_state_dict(small["scaler"])

    def _checked_reader(self, folder: Path) -> SplitReader:
        reader = SplitReader(folder / (_TRAINED if self._has_adapter else _WHOLE).manifest)
        for name, (_, shard) in self._weights().items():
            if reader.shapes.get(name) != shard.shape and name != "idle.weight":
                raise ValueError(f"{folder} is of another model: its {name} is {reader.shapes.get(name, 'missing')}.")
        return reader

    def _read_weights(self, reader: SplitReader) -> None:
        buffers = {name: (value, Shard(name, tuple(value.shape))) for name, value in stored_buffers(self._base).items()}
        for name, (parameter, shard) in (self._weights() | buffers).items():
            if name in reader.shapes:
                with reader.open(name) as stored:
                    value = shard.take(stored, torch.empty(shard.local_shape, dtype=parameter.dtype))
                weights, value = deepspeed.own_part(parameter, value)
                weights.copy_(value)
