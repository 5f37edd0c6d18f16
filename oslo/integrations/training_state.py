"""What a checkpoint holds besides the weights, in a form that any layout reads. docs/trainers.md has the format."""

import random
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from pydantic import BaseModel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from transformers import set_seed
from transformers.trainer import SCHEDULER_NAME

from oslo.checkpoint.versioned import read_versioned
from oslo.distributed import random as streams
from oslo.distributed.collectives import all_gather_objects, failing_together
from oslo.distributed.mesh import Mesh
from oslo.optim import checksums, resume
from oslo.optim.checksums import Checksums
from oslo.parallel.data.engine import Engine

RECORD_FILE = "oslo_resume.json"
# With this folder and a scheduler's file, a stock Trainer fails to resume. Otherwise it would start a new optimizer.
STATE_FOLDER = "optimizer"
_FORMAT, _VERSION = "oslo-resume", 1
_GROUPS_FILE, _GENERATORS_FILE = "groups.pt", "generators.pt"
_CHECKED = ("*.safetensors", "*/*.safetensors", f"{STATE_FOLDER}/*")  # not the JSON files, which users edit


class ResumeRecord(BaseModel):
    """The contents of `RECORD_FILE`. Older ones have no checksums."""

    format: str = _FORMAT
    version: int = _VERSION
    global_batch_size: int  # records in a step
    checksums: Checksums = {}

    @classmethod
    def read(cls, folder: Path) -> "ResumeRecord":
        with resume.reporting_damage(folder / RECORD_FILE):
            return cls.model_validate(read_versioned(folder / RECORD_FILE, _FORMAT, _VERSION))

    def write(self, folder: Path) -> None:
        (folder / RECORD_FILE).write_text(self.model_dump_json(indent=2) + "\n", encoding="utf-8")


def write_optimizer(
    engine: Engine, optimizer: Optimizer, scheduler: LRScheduler, batch_size: int, folder: Path
) -> None:
    """Call it on every rank. `batch_size` is the number of records in a step."""
    mesh = engine.mesh
    stages = all_gather_objects(resume.group_state(engine, optimizer, scheduler), mesh.pipeline)
    with failing_together(mesh.world):
        if mesh.world.rank == 0:
            (folder / STATE_FOLDER).mkdir(parents=True, exist_ok=True)
            torch.save(stages, folder / STATE_FOLDER / _GROUPS_FILE)
            torch.save(scheduler.state_dict(), folder / SCHEDULER_NAME)
            ResumeRecord(global_batch_size=batch_size).write(folder)
    engine.save_optimizer(optimizer, folder / STATE_FOLDER)


def add_checksums(mesh: Mesh, folder: Path) -> None:
    """Records those of the weights and of the optimizer's state. Call it on every rank, once both are written."""
    found = checksums.take(folder, lambda: {path for pattern in _CHECKED for path in folder.glob(pattern)}, mesh)
    with failing_together(mesh.world):
        if mesh.world.rank == 0 and (folder / RECORD_FILE).is_file():  # a subclass may save its optimizer otherwise
            ResumeRecord.read(folder).model_copy(update={"checksums": found}).write(folder)


def check_files(mesh: Mesh, folder: Path, of_optimizer: bool) -> None:
    """Raises if one in this rank's share is damaged. The weights are checked apart, since they serve by themselves."""
    if (folder / RECORD_FILE).is_file():
        saved = ResumeRecord.read(folder).checksums
        chosen = {name: saved[name] for name in saved if name.startswith(f"{STATE_FOLDER}/") == of_optimizer}
        checksums.check_share(folder, chosen, mesh.world)


def read_optimizer(
    engine: Engine, optimizer: Optimizer, scheduler: LRScheduler, batch_size: int | None, folder: Path
) -> Callable[[], None]:
    """Checks and reads the state, and returns a function that installs it. Neither communicates.

    Args:
        batch_size: the number of records in a step of this run, or None if it need not be the checkpoint's.
    """
    saved_batch_size = ResumeRecord.read(folder).global_batch_size
    if batch_size not in (None, saved_batch_size):
        raise ValueError(
            f"{folder} took {saved_batch_size} records a step, and this run takes {batch_size}, so it would go on at "
            "another place in the data. Keep per_device_train_batch_size x gradient_accumulation_steps x replicas "
            "the same, or set ignore_data_skip=True."
        )
    stages, install_states = resume.read(engine, optimizer, folder / STATE_FOLDER / _GROUPS_FILE)
    stage = stages[resume.matching(stages, engine, optimizer, folder)]

    def install() -> None:
        install_states()
        resume.restore_groups(stage, optimizer, scheduler)

    return install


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
    with resume.reporting_damage(folder / STATE_FOLDER):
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
