"""Small runs of the trainer, and the same runs by plain transformers."""

import json
import os

import pytest
import torch
import transformers

import oslo
from oslo.training import Callback, TrainConfig, Trainer
from tests.support import models
from tests.support.commands import printed_by
from tests.support.compare import weights

GPT2 = "GPT2LMHeadModel"
GLOBAL_BATCH = 8
TINY = {"n_embd": 4, "n_head": 2, "n_inner": 5, "n_layer": 2, "n_positions": 12}


def slow(*values):
    """A case that only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


def records(count=21, seed=0):
    """Of different lengths, with different numbers of labels."""
    generator, rows = torch.Generator().manual_seed(seed), []
    for index in range(count):
        ids = torch.randint(3, models.VOCABULARY, (4 + index * 5 % 9,), generator=generator)
        rows.append({"input_ids": ids, "labels": ids.masked_fill(torch.arange(len(ids)) < index % 4, -100)})
    return rows


def zero(stage, **more):
    sizes = {"reduce_bucket_size": 2000, "allgather_bucket_size": 2000, "stage3_prefetch_bucket_size": 2000}
    return {"zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 50, **sizes, **more}}


def config_for(layout, folder, accumulated=2, **values):
    """The global batch is the same at every layout."""
    sizes = {"batch_size": GLOBAL_BATCH // accumulated // layout.data, "gradient_accumulation_steps": accumulated}
    return TrainConfig(**{"output_dir": folder, "trainset_rate": 0, "report_to": [], **sizes, **values})


def trainer_for(layout, folder, name=GPT2, overrides=None, adapter=None, arguments=None, data=None, **values):
    model = models.sharded(name, layout, True, 2, fsdp={"fsdp": values.get("fsdp", False)}, **overrides or {})
    if adapter is not None:
        torch.manual_seed(0)
        model = oslo.get_peft_model(model, adapter)
    arguments = arguments(model) if callable(arguments) else arguments or {}
    return Trainer(model, config_for(layout, folder, **values), records() if data is None else data, **arguments)


def outcome(trainer):
    """The loss of each step, and the weights."""
    losses = [torch.tensor([loss for _, loss in trainer.state.history["loss"]])] if trainer.state.history else []
    return losses, weights(trainer.model)


class StopAfter(Callback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, trainer, report):
        if report.step == self.step and trainer.model.mpu.world.rank == 0:
            trainer.stop()


class Signal(Callback):
    """Sends the last rank a signal at the end of a step."""

    def __init__(self, number, step):
        self.number, self.step = number, step

    def on_step_end(self, trainer, report):
        mesh = trainer.model.mpu
        if report.step == self.step and mesh.world.rank == mesh.world.size - 1:
            os.kill(os.getpid(), self.number)


def tiny_model(seed=0, **overrides):
    torch.manual_seed(seed)
    return transformers.GPT2LMHeadModel(models.config_for(GPT2, **TINY | overrides))


def tiny_trainer(layout, folder, **values):
    """Takes four steps, unless told otherwise."""
    return trainer_for(layout, folder, **{"overrides": TINY, "max_steps": 4, **values})


def write_records(path, seed=0):
    path.write_text("".join(json.dumps({"tokens": row["input_ids"].tolist()}) + "\n" for row in records(seed=seed)))
    return path


def train_command(folder):
    """The arguments of a run of four steps into `folder/out`, whose model and data this writes."""
    tiny_model().save_pretrained(folder / "model")
    settings = {"model": folder / "model", "data": write_records(folder / "data.jsonl"), "output_dir": folder / "out"}
    TrainConfig(**settings, max_steps=4, trainset_rate=0, report_to=[]).to_file(folder / "run.yaml")
    return ["train", folder / "run.yaml"]


def refusal_of(arguments):
    """The message with which the `oslo` command exits."""
    try:
        printed_by(arguments)
    except SystemExit as error:
        return str(error)
    return "no error"


def contents(folder):
    """Every file under the folder, by its relative path."""
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
