"""Every use of the private methods and attributes of `transformers.Trainer`, its arguments and accelerate."""

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, PartialState
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Sampler
from transformers import Trainer, TrainingArguments
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from oslo.compat.fields import overriding


class TrainerHooks(Trainer):
    """Turns the Trainer's private methods into calls of public ones, which a subclass defines.

    It stands directly above `Trainer` among a trainer's classes, so other subclasses' overrides still run first.
    """

    def build_dataloader(self, build: Callable[[], DataLoader]) -> DataLoader:
        """`build` makes the Trainer's own."""
        raise NotImplementedError

    def adapt_train_sampler(self, sampler: Sampler | None) -> Sampler | None:
        raise NotImplementedError

    def before_training(self, max_steps: int) -> None:
        """Runs before the optimizer is made and the model is prepared."""
        raise NotImplementedError

    def write_model(self, folder: Path) -> None:
        raise NotImplementedError

    def read_model(self, folder: Path) -> None:
        raise NotImplementedError

    def write_checkpoint(self, run_folder: Path) -> None:
        raise NotImplementedError

    def write_optimizer(self, folder: Path) -> None:
        """Saves the optimizer's and the scheduler's state."""
        raise NotImplementedError

    def read_optimizer(self, folder: Path) -> None:
        """Loads the optimizer's and the scheduler's state."""
        raise NotImplementedError

    def place_in_stream(self, folder: Path) -> tuple[int, int]:
        """For data without a length: the checkpoint's epoch, and how many of that epoch's batches to skip."""
        raise NotImplementedError

    def write_generators(self, folder: Path) -> None:
        raise NotImplementedError

    def read_generators(self, folder: Path) -> None:
        raise NotImplementedError

    def _get_dataloader(self, *args: Any, **kwargs: Any) -> DataLoader:
        return self.build_dataloader(functools.partial(super()._get_dataloader, *args, **kwargs))

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Sampler | None:
        return self.adapt_train_sampler(super()._get_train_sampler(*args, **kwargs))

    def _prepare_for_training(self, max_steps: int, *args: Any, **kwargs: Any) -> Any:
        self.before_training(max_steps)
        return super()._prepare_for_training(max_steps, *args, **kwargs)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if state_dict is not None:
            raise ValueError("A parallel model saves its own weights, gathered from all ranks. Leave state_dict out.")
        self.write_model(Path(output_dir or str(self.args.output_dir)))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        self.read_model(Path(resume_from_checkpoint))

    def _load_best_model(self) -> None:
        self.read_model(Path(str(self.state.best_model_checkpoint)))

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        self.write_checkpoint(Path(self._get_output_dir(trial)))

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        self.write_optimizer(Path(output_dir))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            self.read_optimizer(Path(checkpoint))

    def _init_training_state(
        self,
        max_steps: int,
        num_update_steps_per_epoch: int,
        num_train_epochs: int,
        resume_from_checkpoint: str | None,
        trial: Any,
    ) -> tuple[int, int]:
        sizes = (max_steps, num_update_steps_per_epoch, num_train_epochs)
        place = super()._init_training_state(*sizes, resume_from_checkpoint, trial)
        has_no_length = num_train_epochs == sys.maxsize
        if resume_from_checkpoint is not None and has_no_length and not self.args.ignore_data_skip:
            return self.place_in_stream(Path(resume_from_checkpoint))
        return place

    def _save_rng_state(self, output_dir: str) -> None:
        self.write_generators(Path(output_dir))

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            self.read_generators(Path(checkpoint))

    def _track_num_input_tokens(self, inputs: Any) -> None:
        with self.accelerator.without_filler():
            super()._track_num_input_tokens(inputs)

    def _has_mixed_mesh_grads(self, model: nn.Module) -> bool:
        return False  # so the norm always comes from `accelerator.clip_grad_norm_`

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """A parallel model is on its device already."""


def prepare_inputs(trainer: Trainer, inputs: Any) -> Any:
    """The batch as `compute_loss` gets it."""
    return trainer._prepare_inputs(inputs)


def count_items(trainer: Trainer, batch: Any) -> Tensor | int | None:
    """`num_items_in_batch` for one batch. It communicates if `average_tokens_across_devices` is on."""
    return trainer._get_num_items_in_batch([batch], trainer.args.device)


def save_weights(trainer: Trainer, folder: Path) -> None:
    """`save_model`, without its upload to the hub."""
    trainer.save_model(str(folder), _internal_call=True)


def save_training_state(trainer: Trainer, folder: Path) -> None:
    """What resuming needs besides the weights, through the methods that a subclass may extend."""
    trainer._save_optimizer_and_scheduler(str(folder))
    trainer._save_scaler(str(folder))
    trainer._save_rng_state(str(folder))


def push_checkpoint(trainer: Trainer, folder: Path) -> None:
    trainer._push_from_checkpoint(str(folder))


def note_prepared(accelerator: Accelerator, model: nn.Module) -> None:
    """The Trainer prepares the model before each evaluation for as long as its accelerator has prepared none."""
    accelerator._models.append(model)


def mark_as_prepared(optimizer: Optimizer) -> None:
    """accelerate then leaves it as it is."""
    vars(optimizer)["_is_accelerate_prepared"] = True


def detach_plugins(args: TrainingArguments) -> None:
    """Undoes what the arguments have set up for accelerate's DeepSpeed and FSDP. Their own fields stay."""
    vars(args)["fsdp_plugin_args"] = None
    if args.deepspeed and args.deepspeed_plugin is not None:
        vars(args).update(deepspeed_plugin=None, hf_deepspeed_config=None)
        unset_hf_deepspeed_config()
        _set_devices_up_again(args)


def _set_devices_up_again(args: TrainingArguments) -> None:
    vars(args).pop("_setup_devices", None)
    with overriding(args, deepspeed=None):
        args.device  # noqa: B018  (reading it does that)


def use_one_device(args: TrainingArguments) -> None:
    """A lone process that sees several GPUs would otherwise multiply the batch size and use `nn.DataParallel`."""
    args._n_gpu = min(args.n_gpu, 1)


def move_to_cpus(args: TrainingArguments) -> None:
    """As if the arguments had been given `use_cpu=True`, without which accelerate ignores other processes on CPUs."""
    args.use_cpu = True
    args.dataloader_pin_memory = False
    _set_devices_up_again(args)


class _StateOfReplicas:
    def __init__(self, state: PartialState, accelerator: Accelerator) -> None:
        self._state = state
        self.num_processes = accelerator.num_processes
        self.process_index = accelerator.process_index

    def __getattr__(self, name: str) -> Any:
        return getattr(self._state, name)


def counting_processes_as(accelerator: Accelerator, args: TrainingArguments) -> AbstractContextManager[None]:
    """In the body, `args.world_size` and `args.process_index` are the accelerator's."""
    return overriding(args, distributed_state=_StateOfReplicas(args.distributed_state, accelerator))
