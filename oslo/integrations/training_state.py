"""What a checkpoint holds besides the weights, in a form that any layout reads. docs/trainers.md has the format."""

import json
import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer
from transformers import set_seed
from transformers.trainer import SCHEDULER_NAME

from oslo.checkpoint.versioned import read_versioned
from oslo.distributed import random as streams
from oslo.distributed.collectives import all_gather_objects, failing_together
from oslo.distributed.mesh import Mesh
from oslo.distributed.shard import local_shards
from oslo.nested import to_device
from oslo.parallel.data.engine import Engine

RECORD_FILE = "oslo_resume.json"
# With this folder and a scheduler's file, a stock Trainer fails to resume. Otherwise it would start a new optimizer.
STATE_FOLDER = "optimizer"
_FORMAT, _VERSION = "oslo-resume", 1
_GROUPS_FILE, _GENERATORS_FILE = "groups.pt", "generators.pt"


def write_optimizer(engine: Engine, optimizer: Optimizer, scheduler: Any, batch_size: int, folder: Path) -> None:
    """Call it on every rank. `batch_size` is the number of records in a step."""
    mesh = engine.mesh
    # A stage may have parameter groups of its own, and a scheduler keeps a rate for each group.
    own = {
        "names": _names_by_group(engine, optimizer),
        "groups": [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups],
        "scheduler": scheduler.state_dict(),
    }
    stages = all_gather_objects(to_device(own, "cpu"), mesh.pipeline)
    with failing_together(mesh.world):
        if mesh.world.rank == 0:
            (folder / STATE_FOLDER).mkdir(parents=True, exist_ok=True)
            torch.save(stages, folder / STATE_FOLDER / _GROUPS_FILE)
            torch.save(own["scheduler"], folder / SCHEDULER_NAME)
            record = {"format": _FORMAT, "version": _VERSION, "global_batch_size": batch_size}
            (folder / RECORD_FILE).write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
    engine.save_optimizer(optimizer, folder / STATE_FOLDER)


def read_optimizer(
    engine: Engine, optimizer: Optimizer, scheduler: Any, batch_size: int | None, folder: Path
) -> Callable[[], None]:
    """Checks and reads the state, and returns a function that installs it. Neither communicates.

    Args:
        batch_size: the number of records in a step of this run, or None if it need not be the checkpoint's.
    """
    with _reporting_damage(folder):
        saved_batch_size = read_versioned(folder / RECORD_FILE, _FORMAT, _VERSION)["global_batch_size"]
        stages = torch.load(folder / STATE_FOLDER / _GROUPS_FILE, weights_only=True)
        install_states = engine.read_optimizer(optimizer, folder / STATE_FOLDER)
    if batch_size not in (None, saved_batch_size):
        raise ValueError(
            f"{folder} took {saved_batch_size} records a step, and this run takes {batch_size}, so it would go on at "
            "another place in the data. Keep per_device_train_batch_size x gradient_accumulation_steps x replicas "
            "the same, or set ignore_data_skip=True."
        )
    stage = _fitting_stage(stages, _names_by_group(engine, optimizer), folder)

    def install() -> None:
        install_states()
        for group, settings in zip(optimizer.param_groups, stage["groups"], strict=True):
            group.update(settings)
        scheduler.load_state_dict(stage["scheduler"])

    return install


def _names_by_group(engine: Engine, optimizer: Optimizer) -> list[list[str]]:
    shards = local_shards(engine.model)
    return [[shards[parameter].name for parameter in group["params"]] for group in optimizer.param_groups]


def _fitting_stage(stages: list[dict[str, Any]], names: list[list[str]], folder: Path) -> dict[str, Any]:
    """A saved stage whose groups give each of this rank's parameters the settings that it was trained with."""
    settings = {
        name: group
        for stage in stages
        for members, group in zip(stage["names"], stage["groups"], strict=True)
        for name in members
    }
    for stage in stages:
        if len(stage["groups"]) == len(names):
            pairs = zip(names, stage["groups"], strict=True)
            if all(settings.get(name, group) == group for members, group in pairs for name in members):
                return stage
    raise ValueError(
        f"The optimizer in {folder} has other parameter groups than this run's. Make the same groups on every rank, "
        "or resume with the same pipeline stages."
    )


def write_generators(mesh: Mesh, folder: Path) -> None:
    """Saves each replica's random states. Call it on every rank."""
    kind, key, *rest = np.random.get_state()
    own = {
        "python": random.getstate(),
        "numpy": (kind, np.asarray(key).tolist(), *rest),
        "torch": streams.states(mesh.device),
    }
    replicas = all_gather_objects(own, mesh.data)
    with failing_together(mesh.world):
        if mesh.world.rank == 0:
            torch.save(replicas, folder / STATE_FOLDER / _GENERATORS_FILE)


def read_generators(mesh: Mesh, folder: Path) -> None:
    """Replicas that shared a stream still do. If each had its own, one that the saved run lacked gets a new one."""
    with _reporting_damage(folder):
        replicas = torch.load(folder / STATE_FOLDER / _GENERATORS_FILE, weights_only=True)
    own = replicas[mesh.data.rank % len(replicas)]
    random.setstate(own["python"])
    np.random.set_state(own["numpy"])
    current = streams.states(mesh.device)  # the CPU's, then the device's, which a run on CPUs does not have
    saved = own["torch"][: len(current)]
    streams.restore([*saved, *current[len(saved) :]], mesh.device)

    is_shared = all(torch.equal(replica["torch"][0], own["torch"][0]) for replica in replicas)
    if mesh.data.rank >= len(replicas) and not is_shared:
        set_seed(streams.derive_seed(streams.draw_seed(), mesh.data.rank) % 2**32)


@contextmanager
def _reporting_damage(folder: Path) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, EOFError, KeyError, ValueError, pickle.UnpicklingError) as error:
        raise OSError(f"The training state in {folder} is damaged: {error}. Resume from another checkpoint.") from error
