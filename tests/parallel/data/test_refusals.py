"""An engine that would train wrongly is refused on every rank, before it has touched the weights."""

import pytest
import torch
import transformers
from torch.nn.parallel import DistributedDataParallel

import oslo
from tests.support import models
from tests.support.compare import assert_same, error_from, weights
from tests.support.engines import Recipe, deepspeed_engine
from tests.support.models import Layout

NAME = "GPT2LMHeadModel"


def zero_3(model, folder):
    deepspeed_engine(model, Recipe("zero3"))


def deepspeed_without_mpu(model, folder):
    deepspeed_engine(model, Recipe("zero1"), with_mpu=False)


def ddp_over_the_world(model, folder):
    DistributedDataParallel(model)


def ddp_that_looks_for_unused_parameters(model, folder):
    group = model.mpu.get_data_parallel_group()
    ddp = DistributedDataParallel(model, process_group=group, find_unused_parameters=True)
    oslo.forward_backward(ddp, **models.labelled(NAME))


def stock_trainer(model, folder):
    arguments = transformers.TrainingArguments(folder, use_cpu=True, max_steps=1, report_to=[])
    rows = [{"input_ids": torch.arange(5), "labels": torch.arange(5)}] * 16
    transformers.Trainer(model, arguments, train_dataset=rows).train()


def wrapped_wrongly(mistake, layout, folder):
    model = models.sharded(NAME, layout).train()
    return error_from(mistake, model, folder), weights(model)


@pytest.mark.parametrize(
    ("mistake", "layout", "message"),
    [
        (zero_3, Layout(1, 2), "ZeRO stage 3 does not work with pipeline stages"),
        (deepspeed_without_mpu, Layout(2, 1), "Pass mpu=model.mpu"),
        (deepspeed_without_mpu, Layout(1, 2), "Pass mpu=model.mpu"),
        (ddp_over_the_world, Layout(2, 1), "process_group=model.mpu.get_data_parallel_group()"),
        (ddp_over_the_world, Layout(1, 2, 2), "process_group=model.mpu.get_data_parallel_group()"),
        (ddp_that_looks_for_unused_parameters, Layout(1, 2), "find_unused_parameters"),
        (stock_trainer, Layout(2, 1), "A stock transformers.Trainer cannot"),
        (stock_trainer, Layout(1, 2), "A stock transformers.Trainer cannot"),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)[:14]),
)
def test_a_wrong_engine_is_refused_and_the_weights_stay(ranks, tmp_path, mistake, layout, message):
    errors, results = zip(*ranks.run(layout.size, wrapped_wrongly, mistake, layout, tmp_path), strict=True)
    assert all(message in error for error in errors), errors
    assert_same(results, weights(models.plain(NAME)), tolerance=0)
