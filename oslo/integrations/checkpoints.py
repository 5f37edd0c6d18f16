"""The Trainer's saves, for a parallel model. Every rank takes part, and the weights are in the plain format.

What a checkpoint holds besides them is in a form that any layout reads. docs/trainers.md has the format.
"""

import math
import random
import shutil
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np
import peft
import torch
from pydantic import BaseModel
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR
from transformers import PreTrainedModel, set_seed
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME, TRAINING_ARGS_NAME
from transformers.trainer_callback import ExportableState, TrainerState
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, rotate_checkpoints

from oslo.adapters.model import AdaptedModel
from oslo.adapters.outline import Outline
from oslo.checkpoint import checksums
from oslo.checkpoint.checksums import Checksums
from oslo.checkpoint.folder import replace_folder
from oslo.checkpoint.published import ConvertedReader
from oslo.checkpoint.reader import Reader
from oslo.checkpoint.save import check_that_all_ranks_save
from oslo.checkpoint.source import open_weights
from oslo.checkpoint.split import SplitReader
from oslo.checkpoint.versioned import read_versioned
from oslo.compat import trainer_private
from oslo.compat.transformers_private import keys_left_out_of_saves, meta_twin
from oslo.distributed import random as streams
from oslo.distributed.collectives import all_gather_objects, failing_together
from oslo.distributed.mesh import Mesh
from oslo.distributed.shard import local_shards
from oslo.integrations.accelerator import ReplicaAccelerator
from oslo.modeling.frozen_weights import follow_adapter
from oslo.modeling.mixin import ParallelMixin
from oslo.optim import resume
from oslo.parallel.data.deepspeed import DeepSpeedEngine
from oslo.parallel.data.engine import Engine

_UNFINISHED = "_unfinished-checkpoint"  # the Trainer neither resumes from such a name nor uploads it
RECORD_FILE = "oslo_resume.json"
# With this folder and a scheduler's file, a stock Trainer fails to resume. Otherwise it would start a new optimizer.
_STATE_FOLDER = "optimizer"
_FORMAT, _VERSION = "oslo-resume", 1
_GROUPS_FILE, _GENERATORS_FILE = "groups.pt", "generators.pt"
_CHECKED = ("*.safetensors", "*/*.safetensors", f"{_STATE_FOLDER}/**/*")  # not the JSON files, which users edit


class ResumeRecord(BaseModel):
    """The contents of `RECORD_FILE`. Older ones have no checksums."""

    format: str = _FORMAT
    version: int = _VERSION
    global_batch_size: int  # records in a step
    checksums: Checksums = {}
    zero: str | None = None  # the engine and layout, if DeepSpeed holds the optimizer: only the same can read its state

    @classmethod
    def read(cls, folder: Path) -> "ResumeRecord":
        with resume.reporting_damage(folder / RECORD_FILE):
            return cls.model_validate(read_versioned(folder / RECORD_FILE, _FORMAT, _VERSION))

    def write(self, folder: Path) -> None:
        (folder / RECORD_FILE).write_text(self.model_dump_json(indent=2, exclude_none=True) + "\n", encoding="utf-8")


class SavingTrainer(trainer_private.TrainerHooks):
    """Each method takes the place of one of the Trainer's, and is called on every rank."""

    accelerator: ReplicaAccelerator
    model: ParallelMixin  # or its adapter, which passes on whatever it does not define
    optimizer: Optimizer
    lr_scheduler: LambdaLR  # as the Trainer annotates it, though any will do

    @property
    def _mesh(self) -> Mesh:
        return self.accelerator.engine.mesh

    def write_model(self, folder: Path) -> None:
        self.model.save_pretrained_with_parallel(folder, save_with_merging=True)
        with failing_together(self._mesh.world):
            if self.args.should_save:
                processor = self.processing_class
                if processor is None:
                    processor = getattr(self.data_collator, "tokenizer", None)
                if processor is not None:
                    processor.save_pretrained(folder)
                torch.save(self.args, folder / TRAINING_ARGS_NAME)

    def read_model(self, folder: Path) -> None:
        with failing_together(self._mesh.world):
            self._check_files(folder, of_optimizer=False)
        follow_adapter(cast(ParallelMixin, self.accelerator.engine.model), folder)
        with failing_together(self._mesh.world):
            install = read_weights(self.model, self.accelerator.engine, folder)
        with failing_together(self._mesh.world):
            install()

    def write_checkpoint(self, run_folder: Path) -> None:
        """Writes under another name and then renames, so a folder that is named like a checkpoint is a whole one."""
        world = self._mesh.world
        unfinished = run_folder / _UNFINISHED
        finished = run_folder / f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
        check_that_all_ranks_save(self._mesh)
        with failing_together(world):
            if world.rank == 0 and unfinished.exists():
                shutil.rmtree(unfinished)

        self.store_flos()
        with checksums.recording() as written:
            trainer_private.save_weights(self, unfinished)
            if not self.args.save_only_model:
                trainer_private.save_training_state(self, unfinished)
        if best_step := self.state.best_global_step:
            best = run_folder / f"{PREFIX_CHECKPOINT_DIR}-{best_step}"
            if best == finished or best.is_dir():
                self.state.best_model_checkpoint = str(best)
        self._record_callbacks()
        self.accelerator.wait_for_everyone()  # a subclass may have written files of its own on any rank
        if not self.args.save_only_model:
            self._add_checksums(unfinished, written)

        with failing_together(world):
            if world.rank == 0:
                self.state.save_to_json(str(unfinished / TRAINER_STATE_NAME))
                replace_folder(unfinished, finished)
                if self.args.push_to_hub:
                    trainer_private.push_checkpoint(self, finished)
                limit, best_folder = self.args.save_total_limit, self.state.best_model_checkpoint
                rotate_checkpoints(str(run_folder), limit, best_folder, use_mtime=True)

    def _add_checksums(self, folder: Path, written: checksums.Written) -> None:
        """Records those of the weights and of the optimizer's state, once both are written."""
        mesh = self._mesh
        found = checksums.take_checksums(
            folder, lambda: {path for pattern in _CHECKED for path in folder.glob(pattern)}, written, mesh
        )
        with failing_together(mesh.world):
            if mesh.world.rank == 0 and (folder / RECORD_FILE).is_file():  # a subclass may save its optimizer otherwise
                ResumeRecord.read(folder).model_copy(update={"checksums": found}).write(folder)

    def _check_files(self, folder: Path, of_optimizer: bool) -> None:
        """Raises if one in this rank's share is damaged. The weights are checked apart, as they serve by themselves."""
        if (folder / RECORD_FILE).is_file():
            saved = ResumeRecord.read(folder).checksums
            chosen = {name: saved[name] for name in saved if name.startswith(f"{_STATE_FOLDER}/") == of_optimizer}
            checksums.check_share(folder, chosen, self._mesh.world)

    def _record_callbacks(self) -> None:
        """Puts the present state of the callbacks that have one in the trainer's state."""
        states: dict[str, list[object]] = {}
        for callback in (*self.callback_handler.callbacks, self.control):
            if isinstance(callback, ExportableState):
                states.setdefault(type(callback).__name__, []).append(callback.state())
        saved = cast(dict[str, object], self.state.stateful_callbacks)  # a list only until the state is set up
        for name, found in states.items():
            saved[name] = found if len(found) > 1 else found[0]

    def write_optimizer(self, folder: Path) -> None:
        engine, mesh = self.accelerator.engine, self._mesh
        if self.model is not engine.model:
            resume.save_trained(resume.trained_weights(engine.model), mesh, engine.gathered_value, folder)
        stages = all_gather_objects(resume.group_state(engine, self.optimizer, self.lr_scheduler), mesh.pipeline)
        with failing_together(mesh.world):
            if mesh.world.rank == 0:
                (folder / _STATE_FOLDER).mkdir(parents=True, exist_ok=True)
                torch.save(stages, folder / _STATE_FOLDER / _GROUPS_FILE)
                torch.save(self.lr_scheduler.state_dict(), folder / SCHEDULER_NAME)
                size = self.get_total_train_batch_size(self.args)
                ResumeRecord(global_batch_size=size, zero=_zero_of(engine)).write(folder)
        engine.save_optimizer(self.optimizer, folder / _STATE_FOLDER)

    def read_optimizer(self, folder: Path) -> None:
        with failing_together(self._mesh.world):
            if (folder / OPTIMIZER_NAME).is_file():
                raise ValueError(
                    f"{folder} has the optimizer's state of a model that is not parallel, which oslo does not read. "
                    f"Load the weights from it and start a new run, or remove its {OPTIMIZER_NAME} to go on without it."
                )
            if not (folder / _STATE_FOLDER).is_dir():
                warnings.warn(f"{folder} has only the model, so the optimizer and schedule start again.", stacklevel=2)
                return
            self._check_files(folder, of_optimizer=True)
        with failing_together(self._mesh.world):
            saved_size, size = ResumeRecord.read(folder).global_batch_size, self.get_total_train_batch_size(self.args)
            if size != saved_size and not self.args.ignore_data_skip:
                raise ValueError(
                    f"{folder} took {saved_size} records a step, and this run takes {size}, so it would go on at "
                    "another place in the data. Keep per_device_train_batch_size x gradient_accumulation_steps x "
                    "replicas the same, or set ignore_data_skip=True."
                )
            engine = self.accelerator.engine
            if (saved_zero := ResumeRecord.read(folder).zero) != _zero_of(engine):
                raise ValueError(
                    f"{folder} has the optimizer's state from {saved_zero or 'a run without DeepSpeed'}, and this run "
                    f"has {_zero_of(engine) or 'no DeepSpeed'}. DeepSpeed reads only its own state, at one layout. "
                    "Resume as it was saved, or load the weights from it and start a new run."
                )
            stages, install_states = resume.read(engine, self.optimizer, folder / _STATE_FOLDER / _GROUPS_FILE)
            stage = stages[resume.matching(stages, engine, self.optimizer, folder)]
        install_states()
        resume.restore_groups(stage, self.optimizer, self.lr_scheduler)

    def place_in_stream(self, folder: Path) -> tuple[int, int]:
        # The Trainer would skip all of the run's batches in the first pass over the data, however many it has made.
        # Without a length it counts epoch = passes + batches in this pass / (max_steps * gradient_accumulation_steps).
        saved = TrainerState.load_from_json(str(folder / TRAINER_STATE_NAME))
        passes = max(math.ceil(saved.epoch) - 1, 0)
        steps = math.ceil(round((saved.epoch - passes) * saved.max_steps, 6))
        return passes, steps * self.args.gradient_accumulation_steps

    def write_generators(self, folder: Path) -> None:
        """Saves each replica's random states."""
        kind, key, *rest = np.random.get_state()
        own = {
            "python": random.getstate(),
            "numpy": (kind, np.asarray(key).tolist(), *rest),
            "torch": streams.states(self._mesh.device),
        }
        replicas = all_gather_objects(own, self._mesh.data)
        with failing_together(self._mesh.world):
            if self._mesh.world.rank == 0:
                torch.save(replicas, folder / _STATE_FOLDER / _GENERATORS_FILE)

    def read_generators(self, folder: Path) -> None:
        with failing_together(self._mesh.world):
            if (folder / _STATE_FOLDER).is_dir():
                _restore_generators(self._mesh, folder)


def _zero_of(engine: Engine) -> str | None:
    if not isinstance(engine, DeepSpeedEngine):
        return None
    mesh = engine.mesh
    sizes = " x ".join(str(axis.size) for axis in (mesh.tensor, mesh.pipeline, mesh.context, mesh.data))
    return f"ZeRO {engine.zero_stage} in {engine.precision} at tensor x pipeline x context x data = {sizes}"


def _restore_generators(mesh: Mesh, folder: Path) -> None:
    """Replicas that shared a stream still do. If each had its own, one that the saved run lacked gets a new one."""
    with resume.reporting_damage(folder / _STATE_FOLDER):
        replicas = torch.load(folder / _STATE_FOLDER / _GENERATORS_FILE, weights_only=True)
    own = replicas[mesh.data.rank % len(replicas)]
    random.setstate(own["python"])
    np.random.set_state(own["numpy"])
    current = streams.states(mesh.device)  # the CPU's, then the device's, which a run on CPUs does not have
    saved = own["torch"][: len(current)]
    streams.restore([*saved, *current[len(saved) :]], mesh.device)

    is_shared = all(torch.equal(replica["torch"][0], own["torch"][0]) for replica in replicas)
    if mesh.data.rank >= len(replicas) and not is_shared:
        set_seed(streams.derive_seed(streams.draw_seed(), mesh.data.rank) % 2**32)


def read_weights(model: nn.Module, engine: Engine, folder: Path) -> Callable[[], None]:
    """Checks that the weights fit the sharded model, and returns a function that loads them. Neither communicates.

    Args:
        model: the trainer's, with its adapter if it has one.
    """
    if not folder.is_dir():
        raise FileNotFoundError(f"The checkpoint {folder} is not a folder that this rank can see.")
    shards = local_shards(engine.model).items()
    if model is engine.model:
        reader = _model_reader(engine.model, folder)
        needed = [shard for _, shard in shards if shard.name not in keys_left_out_of_saves(engine.model)]
    else:
        reader = _adapter_reader(cast(AdaptedModel, model), folder)
        needed = [shard for parameter, shard in shards if parameter.requires_grad and shard.is_primary]
    resume.check_shapes(reader, needed, folder)
    return partial(engine.read_weights, reader)


def _model_reader(model: PreTrainedModel, folder: Path) -> Reader:
    reader = open_weights(str(folder), {})
    if isinstance(reader, SplitReader):
        return reader
    return ConvertedReader(reader, meta_twin(model))


def _adapter_reader(model: AdaptedModel, folder: Path) -> Reader:
    if (folder / resume.TRAINED.manifest).is_file():
        return SplitReader(folder / resume.TRAINED.manifest)
    outline = Outline(model.get_base_model(), model.peft_config[model.active_adapter], model.active_adapter)
    source = outline.subfolder(folder)
    if not (source / peft.utils.CONFIG_NAME).is_file():
        raise FileNotFoundError(f"The model has an adapter, and {source} has none.")
    values = outline.read(str(source), peft.load_peft_weights(str(source), "cpu"))
    return _InMemory({shard.name: values[key] for key, (_, shard) in model.by_whole_name().items() if key in values})


class _InMemory(Reader):
    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__([])
        self._tensors = tensors
        self.shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}

    def open(self, name: str) -> AbstractContextManager[Tensor]:
        return nullcontext(self._tensors[name])
