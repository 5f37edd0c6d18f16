"""One test for each private name of `transformers.Trainer`, so that a change there fails here by name."""

import inspect
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers

from oslo.compat import trainer_private
from tests.integrations import runs
from tests.support import models

# The arguments, after `self`, that oslo's override takes.
OVERRIDDEN = {
    "_get_dataloader": None,
    "_get_train_sampler": None,
    "_has_mixed_mesh_grads": ["model"],
    "_init_training_state": [
        *("max_steps", "num_update_steps_per_epoch", "num_train_epochs", "resume_from_checkpoint", "trial")
    ],
    "_load_best_model": [],
    "_load_from_checkpoint": ["resume_from_checkpoint", "model"],
    "_load_optimizer_and_scheduler": ["checkpoint"],
    "_load_rng_state": ["checkpoint"],
    "_move_model_to_device": ["model", "device"],
    "_prepare_for_training": ["max_steps", "train_dataloader", "resume_from_checkpoint"],
    "_save": ["output_dir", "state_dict"],
    "_save_checkpoint": ["model", "trial"],
    "_save_optimizer_and_scheduler": ["output_dir"],
    "_save_rng_state": ["output_dir"],
    "_track_num_input_tokens": ["inputs"],
}


def stock_trainer(folder, **arguments):
    args = transformers.TrainingArguments(str(folder), max_steps=2, dataloader_pin_memory=False, **arguments)
    rows = runs.records(runs.LLAMA, 4, 0)
    return transformers.Trainer(models.plain(runs.LLAMA, num_hidden_layers=1), args, runs.collate, rows, rows)


@pytest.fixture(scope="module")
def called(tmp_path_factory):
    """Which of those methods a run calls when it saves, resumes and loads its best model."""
    folder, spies = tmp_path_factory.mktemp("run"), {}
    for name in filter(vars(transformers.Trainer).__contains__, OVERRIDDEN):
        spies[name] = mock.create_autospec(method := getattr(transformers.Trainer, name), side_effect=method)
    with mock.patch.multiple(transformers.Trainer, **spies):
        for resume in (None, str(folder / "checkpoint-1")):
            stock_trainer(folder, eval_strategy="epoch", save_strategy="epoch", load_best_model_at_end=True).train(
                resume
            )
    return {name for name, spy in spies.items() if spy.called}


def test_every_override_is_listed():
    assert {name for name in vars(trainer_private.TrainerHooks) if name[0] == "_" and name[1] != "_"} == {*OVERRIDDEN}


@pytest.mark.parametrize("name", OVERRIDDEN)
def test_the_trainer_calls(name, called):
    assert name in called
    assert OVERRIDDEN[name] in (None, list(inspect.signature(getattr(transformers.Trainer, name)).parameters)[1:])


def test_get_output_dir(tmp_path):
    assert stock_trainer(tmp_path)._get_output_dir(None) == str(tmp_path)


def test_prepare_inputs(tmp_path):
    assert trainer_private.prepare_inputs(stock_trainer(tmp_path), {"input_ids": torch.ones(1)}) == {"input_ids": 1}


def test_get_num_items_in_batch(tmp_path):
    assert trainer_private.count_items(stock_trainer(tmp_path), {"labels": torch.tensor([[1, 2, -100, 4]])}) == 2


def test_save_model_internal_call(tmp_path):
    trainer = stock_trainer(tmp_path)
    trainer.args.push_to_hub, trainer.push_to_hub = True, mock.Mock()
    trainer_private.save_weights(trainer, tmp_path)
    assert (tmp_path / "model.safetensors").is_file() and not trainer.push_to_hub.called


def test_save_scaler(tmp_path):
    trainer = stock_trainer(tmp_path)
    trainer.create_optimizer_and_scheduler(1)
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu")
    trainer_private.save_training_state(trainer, tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"optimizer.pt", "scheduler.pt", "scaler.pt", "rng_state.pth"}


def test_push_from_checkpoint(tmp_path):
    trainer = stock_trainer(tmp_path)
    trainer.push_in_progress = None
    with mock.patch("transformers.trainer.hf_api") as api:
        trainer_private.push_checkpoint(trainer, tmp_path / "checkpoint-1")
    assert api().upload_folder.called


def test_accelerator_models(tmp_path):
    trainer = stock_trainer(tmp_path)
    trainer_private.note_prepared(trainer.accelerator, trainer.model)
    assert "eval_model_preparation_time" not in trainer.evaluate()


def test_n_gpu(tmp_path):
    args = transformers.TrainingArguments(str(tmp_path), per_device_train_batch_size=3)
    args._n_gpu = 2
    assert args.train_batch_size == 6
    trainer_private.use_one_device(args)
    assert args.train_batch_size == 3


def test_setup_devices(tmp_path):
    args = transformers.TrainingArguments(str(tmp_path))
    with mock.patch("transformers.training_args.PartialState") as state:
        trainer_private.move_to_cpus(args)
    assert state.call_args.kwargs["cpu"] and args.distributed_state is state()


def test_distributed_state(tmp_path):
    args = transformers.TrainingArguments(str(tmp_path))
    with trainer_private.counting_processes_as(SimpleNamespace(num_processes=3, process_index=2), args):
        assert (args.world_size, args.process_index, args.local_process_index) == (3, 2, 0)
    assert (args.world_size, args.process_index) == (1, 0)
