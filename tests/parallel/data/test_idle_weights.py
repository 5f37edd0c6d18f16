"""Under every engine, a weight that gets no gradient stays as it is, as it does in one process."""

import functools

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.nn.parallel import DistributedDataParallel

import oslo
from oslo.families import tiny
from oslo.training import TrainConfig
from tests.images import support as images
from tests.support import models
from tests.support.compare import assert_same, error_from, weights
from tests.support.engines import start_deepspeed
from tests.support.models import Layout
from tests.support.training import refusal_of, slow, train_command, zero

NAME = "LlamaForCausalLM"
REPLICAS = Layout(1, 1, 2)
decaying = functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1)


def with_idle_weights():
    """Each block has one, as it may have an indexer or a routing bias."""
    model = models.plain(NAME)
    for block in model.model.layers:
        block.input_layernorm.idle = torch.nn.Parameter(torch.ones(6))
    return model


def text(step, replica):
    ids = models.tokens(2, seed=2 * step + replica, side="right")["input_ids"]
    return {"input_ids": ids, "labels": ids}


def with_a_tower():
    return tiny.random_model(*images.tiny_config("llava"))


def some_images(step, replica):
    """The first step has an image on one replica, the second has none, and the third has one on the other."""
    return images.labelled(images.batch("llava", (int(step == 2 * replica),), seed=2 * step + replica))


def images_on_all_or_none(step, replica):
    return images.labelled(images.batch("llava", (step % 2,), seed=2 * step + replica))


def reference(make_model, make_batch, replicas):
    model = make_model().train()
    optimizer = decaying(model.parameters())
    for step in range(3):
        for replica in range(replicas):
            (model(**make_batch(step, replica)).loss / replicas).backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


def trained(make_model, make_batch, layout, engine, checkpointing=False):
    model = wrapped = oslo.parallelize(make_model(), fsdp=engine == "fsdp", **layout.arguments).train()
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": True})
    optimizer = decaying(model.parameters())
    if engine == "ddp":
        group = model.mpu.get_data_parallel_group()
        wrapped = DistributedDataParallel(model, process_group=group, gradient_as_bucket_view=True)
    elif engine.startswith("zero"):
        optimizer = wrapped = start_deepspeed(model, optimizer, zero(int(engine[-1])))
    for step in range(3):
        oslo.forward_backward(wrapped, **make_batch(step, model.mpu.get_data_parallel_rank()))
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


@pytest.mark.parametrize(
    ("layout", "engine", "checkpointing"),
    [
        (REPLICAS, "ddp", True),
        (REPLICAS, "fsdp", False),
        (REPLICAS, "zero2", False),
        (Layout(1, 2), "ddp", False),
        slow(REPLICAS, "zero0", False),
        slow(REPLICAS, "zero1", False),
        slow(REPLICAS, "zero3", False),
        slow(Layout(1, 2, 2), "ddp", False),
        slow(Layout(1, 2, 2), "fsdp", False),
        slow(Layout(1, 2, 2, "zero_bubble"), "ddp", False),
        slow(Layout(1, 2, 2, "zero_bubble"), "fsdp", False),
        slow(Layout(1, 2, 2, "interleaved"), "zero1", False),
        slow(Layout(1, 1, 2, context=2), "ddp", False),
    ],
    ids=str,
)
def test_a_weight_that_is_never_used(ranks, layout, engine, checkpointing):
    results = ranks.run(layout.size, trained, with_idle_weights, text, layout, engine, checkpointing)
    assert_same(results, reference(with_idle_weights, text, layout.data))


@pytest.mark.parametrize(
    ("layout", "engine"),
    [
        (REPLICAS, "ddp"),
        slow(REPLICAS, "fsdp"),
        slow(REPLICAS, "zero1"),
        slow(REPLICAS, "zero2"),
        slow(Layout(1, 2, 2), "ddp"),
        slow(Layout(1, 2, 2), "fsdp"),
        slow(Layout(1, 2, 2, "zero_bubble"), "zero1"),
    ],
    ids=str,
)
def test_a_tower_that_some_steps_and_replicas_use(ranks, layout, engine):
    results = ranks.run(layout.size, trained, with_a_tower, some_images, layout, engine)
    assert_same(results, reference(with_a_tower, some_images, layout.data))


@pytest.mark.parametrize("engine", ["zero3", slow("zero2")])
def test_a_tower_that_is_idle_in_the_first_step(ranks, engine):
    results = ranks.run(2, trained, with_a_tower, images_on_all_or_none, REPLICAS, engine)
    assert_same(results, reference(with_a_tower, images_on_all_or_none, 2))


def test_under_zero_3_images_on_only_some_replicas_are_refused_on_all(ranks):
    errors = ranks.run(2, error_from, trained, with_a_tower, some_images, REPLICAS, "zero3")
    assert all("must have images, or none" in error for error in errors), errors


@pytest.mark.parametrize("fields", [{}, slow({"fsdp": True}), slow({"ds_config": zero(2)})], ids=str)
def test_oslo_train_leaves_unused_cross_attention_as_it_is(ranks, tmp_path, fields):
    command = train_command(tmp_path)
    model = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "model", add_cross_attention=True)
    model.save_pretrained(tmp_path / "model")
    TrainConfig.from_file(command[1], weight_decay=0.1, learning_rate=0.1, **fields).to_file(command[1])
    assert ranks.run(2, refusal_of, [*command, "--dp", "2"]) == ["no error"] * 2

    before, after = (load_file(tmp_path / folder / "model.safetensors") for folder in ("model", "out"))
    for name in (name for name in before if name.endswith("weight")):
        assert torch.equal(before[name], after[name]) == ("cross" in name), name


def by_the_drop_in(folder):
    model = oslo.parallelize(with_idle_weights(), **REPLICAS.arguments)
    options = {"max_steps": 3, "per_device_train_batch_size": 1, "weight_decay": 0.1, "gradient_checkpointing": True}
    arguments = oslo.TrainingArguments(folder, dataloader_pin_memory=False, disable_tqdm=True, **options)
    rows = [{"input_ids": torch.arange(3, 9), "labels": torch.arange(3, 9)}] * 6
    oslo.Trainer(model, arguments, train_dataset=rows).train()
    return model.model.layers[0].input_layernorm.idle.tolist()


def test_so_does_oslos_trainer_with_checkpointing(ranks, tmp_path):
    assert ranks.run(2, by_the_drop_in, tmp_path) == [[1.0] * 6] * 2
