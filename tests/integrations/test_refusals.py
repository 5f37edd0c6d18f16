"""What cannot work with a parallel model is refused on every rank, with the way out."""

import dataclasses
import os
from unittest import mock

import pytest
import torch
import transformers
from transformers.trainer_pt_utils import AcceleratorConfig
from transformers.training_args import OptimizerNames

import oslo
from oslo.compat.fields import declaring_class
from oslo.integrations import refusals
from oslo.integrations.refusals import KNOWN
from tests.integrations import runs
from tests.integrations.runs import LLAMA, Script
from tests.integrations.test_same_answer import FromLogProbs
from tests.support import models
from tests.support.compare import error_from
from tests.support.models import Layout

TENSOR = Layout(2, 1)
REFUSED = {
    "deepspeed": ({"zero_optimization": {"stage": 3}}, "fsdp=True"),
    "fsdp": (True, "fsdp=True"),
    "parallelism_config": (object(), "from_pretrained_with_parallel"),
    "torch_compile": (True, "model.fuse()"),
    "use_liger_kernel": (True, "model.fuse()"),
    "auto_find_batch_size": (True, "Set the batch size"),
    "enable_jit_checkpoint": (True, "save_steps"),
    "save_on_each_node": (True, "all machines share"),
    "debug": (["underflow_overflow"], "one process"),
    "mixed_precision": ("fp8", "bf16=True"),
    "optim": ("adafactor", "element-wise"),
}


def test_every_argument_of_this_transformers_is_known():
    for cls in (oslo.TrainingArguments, transformers.Seq2SeqTrainingArguments, AcceleratorConfig):
        own = {field.name for field in dataclasses.fields(cls) if declaring_class(cls, field.name) is cls}
        assert own == {*KNOWN[cls.__name__].split()}
    assert {name.value for name in OptimizerNames} >= refusals.ELEMENTWISE | refusals.PER_TENSOR


def errors_for_arguments(folder):
    model, errors = models.sharded(LLAMA, TENSOR), {}
    for name, (value, _) in REFUSED.items():
        args = oslo.TrainingArguments(str(folder))
        setattr(args, name, value)  # some would change the whole process if they were passed
        errors[name] = error_from(oslo.Trainer, model, args)
    return errors


def test_arguments_are_refused_with_the_way_out(ranks, tmp_path):
    for errors in ranks.run(2, errors_for_arguments, tmp_path):
        for name, (_, way_out) in REFUSED.items():
            assert errors[name].startswith("ValueError") and way_out in errors[name], name


def with_arguments(layout, folder, **arguments):
    runs.trainer_for(Script().with_arguments(**arguments), layout, folder).train()


def with_muon(layout, folder):
    trainer = runs.trainer_for(Script(), layout, folder)
    trainer.optimizer = torch.optim.Muon(parameter for parameter in trainer.model.parameters() if parameter.ndim == 2)
    trainer.train()


def launched_for_fsdp(layout, folder):
    args = oslo.TrainingArguments(str(folder))
    with mock.patch.dict(os.environ, ACCELERATE_USE_FSDP="true"):
        oslo.Trainer(models.sharded(LLAMA, layout), args)


def without_a_launcher(layout, folder):
    with mock.patch.dict(os.environ, LOCAL_RANK="-1", WORLD_SIZE="1"):
        runs.trainer_for(Script(), layout, folder)


def searching(layout, folder):
    runs.trainer_for(Script(), layout, folder).hyperparameter_search()


def evaluating_in_bf16_under_fsdp(layout, folder):
    runs.trainer_for(Script().with_arguments(bf16_full_eval=True, use_cpu=True), layout, folder, fsdp=True)


def passing_by_a_static_graph(layout, folder):
    runs.trainer_for(Script(mixin=FromLogProbs).with_arguments(ddp_static_graph=True), layout, folder).train()


def saving_through_accelerate(layout, folder):
    runs.trainer_for(Script(), layout, folder).accelerator.save_state(folder)


@pytest.mark.parametrize(
    ("mistake", "layout", "arguments", "message"),
    [
        (with_arguments, Layout(1, 2), {"optim": "galore_adamw"}, "does not work with a parallel model"),
        (with_arguments, Layout(1, 2, 2), {"ddp_find_unused_parameters": True}, "Freeze unused weights"),
        (with_arguments, TENSOR, {"accelerator_config": {"dispatch_batches": True}}, "dispatch_batches"),
        (with_arguments, TENSOR, {"dataloader_in_order": False, "dataloader_num_workers": 2}, "Keep the order"),
        (with_muon, TENSOR, {}, "Muon is not known to update each element"),
        (launched_for_fsdp, TENSOR, {}, "fsdp=True"),
        (without_a_launcher, TENSOR, {}, "accelerate sees 1"),
        (evaluating_in_bf16_under_fsdp, Layout(1, 1, 2), {}, "Load the model in that dtype"),
        (passing_by_a_static_graph, Layout(1, 1, 2), {}, "call the DistributedDataParallel wrapper"),
        (searching, TENSOR, {}, "one run for each trial"),
        (saving_through_accelerate, TENSOR, {}, "trainer.save_model"),
    ],
)
@pytest.mark.sampled(every=2)
def test_other_mistakes_are_refused(ranks, tmp_path, mistake, layout, arguments, message):
    for error in ranks.run(layout.size, error_from, mistake, layout, tmp_path, **arguments):
        assert error.startswith("ValueError") and message in error


def stock_errors(layout, folder, lora, use_cpu):
    rows = runs.records(LLAMA, 4, 0)
    args = transformers.TrainingArguments(str(folder), use_cpu=use_cpu, dataloader_pin_memory=False)
    trainer = transformers.Trainer(runs.load(Script(lora=lora), layout), args, runs.collate, rows, rows)
    return error_from(trainer.evaluate), error_from(trainer.predict, rows), error_from(trainer.train)


@pytest.mark.parametrize(("layout", "lora", "use_cpu"), [(TENSOR, False, True), (Layout(1, 2), True, False)], ids=str)
def test_a_stock_trainer_is_told_which_import_to_change(ranks, tmp_path, layout, lora, use_cpu):
    for errors in ranks.run(2, stock_errors, layout, tmp_path, lora, use_cpu):
        assert all("from oslo import Trainer" in error for error in errors), errors


class WithOwnLoss(oslo.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss


def error_in_a_whole_batch(folder, failing_rank, in_backward):
    model = models.sharded(LLAMA, Layout(1, 2))

    def fail(*_):
        raise ArithmeticError("on purpose")

    def fail_later(module, args, output):
        if output.requires_grad:
            output.register_hook(fail)

    for name, module in model.named_modules():
        if name.endswith("down_proj") and model.mpu.world.rank == failing_rank:
            module.register_forward_hook(fail_later if in_backward else fail)
    args = oslo.TrainingArguments(str(folder), max_steps=1, dataloader_pin_memory=False)
    return error_from(WithOwnLoss(model, args, runs.collate, runs.records(LLAMA, 8, 0)).train)


@pytest.mark.parametrize(("failing_rank", "in_backward"), [(0, False), (1, True)])
def test_an_error_on_one_stage_under_a_loss_of_ones_own_reaches_all(ranks, tmp_path, failing_rank, in_backward):
    for error in ranks.run(2, error_in_a_whole_batch, tmp_path, failing_rank, in_backward):
        assert "on purpose" in error
