"""The Trainer's saves, for a parallel model. Every rank takes part, and the weights are in the plain format."""

import math
import shutil
import warnings
from pathlib import Path
from typing import cast

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR
from transformers.trainer import OPTIMIZER_NAME, TRAINER_STATE_NAME, TRAINING_ARGS_NAME
from transformers.trainer_callback import ExportableState, TrainerState
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, rotate_checkpoints

from oslo.checkpoint.folder import replace_folder
from oslo.checkpoint.save import check_that_all_ranks_save
from oslo.compat import trainer_private
from oslo.distributed.collectives import failing_together
from oslo.distributed.mesh import Mesh
from oslo.integrations import training_state, weights
from oslo.integrations.accelerator import ReplicaAccelerator
from oslo.modeling.mixin import ParallelMixin
from oslo.optim import resume

_UNFINISHED = "_unfinished-checkpoint"  # the Trainer neither resumes from such a name nor uploads it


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
            training_state.check_files(self._mesh, folder, of_optimizer=False)
        with failing_together(self._mesh.world):
            install = weights.read(self.model, self.accelerator.engine, folder)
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
            training_state.add_checksums(self._mesh, unfinished)

        with failing_together(world):
            if world.rank == 0:
                self.state.save_to_json(str(unfinished / TRAINER_STATE_NAME))
                replace_folder(unfinished, finished)
                if self.args.push_to_hub:
                    trainer_private.push_checkpoint(self, finished)
                limit, best_folder = self.args.save_total_limit, self.state.best_model_checkpoint
                rotate_checkpoints(str(run_folder), limit, best_folder, use_mtime=True)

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
        engine = self.accelerator.engine
        if self.model is not engine.model:
            resume.save_trained(resume.trained_weights(engine.model), self._mesh, engine.gathered_value, folder)
        batch_size = self.get_total_train_batch_size(self.args)
        training_state.write_optimizer(engine, self.optimizer, self.lr_scheduler, batch_size, folder)

    def read_optimizer(self, folder: Path) -> None:
        with failing_together(self._mesh.world):
            if (folder / OPTIMIZER_NAME).is_file():
                raise ValueError(
                    f"{folder} has the optimizer's state of a model that is not parallel, which oslo does not read. "
                    f"Load the weights from it and start a new run, or remove its {OPTIMIZER_NAME} to go on without it."
                )
            if not (folder / training_state.STATE_FOLDER).is_dir():
                warnings.warn(f"{folder} has only the model, so the optimizer and schedule start again.", stacklevel=2)
                return
            training_state.check_files(self._mesh, folder, of_optimizer=True)
        with failing_together(self._mesh.world):
            batch_size = None if self.args.ignore_data_skip else self.get_total_train_batch_size(self.args)
            engine = self.accelerator.engine
            install = training_state.read_optimizer(engine, self.optimizer, self.lr_scheduler, batch_size, folder)
        install()

    def place_in_stream(self, folder: Path) -> tuple[int, int]:
        # The Trainer would skip all of the run's batches in the first pass over the data, however many it has made.
        # Without a length it counts epoch = passes + batches in this pass / (max_steps * gradient_accumulation_steps).
        saved = TrainerState.load_from_json(str(folder / TRAINER_STATE_NAME))
        passes = max(math.ceil(saved.epoch) - 1, 0)
        steps = math.ceil(round((saved.epoch - passes) * saved.max_steps, 6))
        return passes, steps * self.args.gradient_accumulation_steps

    def write_generators(self, folder: Path) -> None:
        training_state.write_generators(self._mesh, folder)

    def read_generators(self, folder: Path) -> None:
        with failing_together(self._mesh.world):
            if (folder / training_state.STATE_FOLDER).is_dir():
                training_state.read_generators(self._mesh, folder)
