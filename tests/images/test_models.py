"""Vision-language models against plain transformers."""

import functools

import pytest
import torch
import transformers

import oslo
from oslo.families.vision import image_modules
from oslo.modeling import trial
from oslo.parallel.data.choice import replicate
from tests.images.support import IMAGES_IN_ROW, batch, labelled, write_checkpoint
from tests.support.compare import TOLERANCE, assert_same, error_from, gradients
from tests.support.models import Layout
from tests.support.training import slow

MAIN_TYPES = ("gemma3", "llava", "qwen3_vl")
ROWS_OF_REPLICA = (IMAGES_IN_ROW, (0, 0, 0))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return functools.cache(lambda model_type: write_checkpoint(model_type, tmp_path_factory.mktemp(model_type)))


def load(folder, layout, **options):
    return oslo.AutoModelForImageTextToText.from_pretrained_with_parallel(
        folder, micro_batch_size=2 if layout.schedule == "1f1b" else 1, **layout.arguments, **options
    )


def gradients_or_zeros(model):
    for parameter in model.parameters():
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
    return gradients(model)


@torch.no_grad()
def answers(model):
    model_type = model.config.model_type
    inputs = batch(model_type)
    logits = model.eval()(**inputs, use_cache=False).logits[inputs["attention_mask"] == 1]
    prompts = batch(model_type, (2, 0, 1), side="left")
    return [logits, model.generate(**prompts, max_new_tokens=3, num_beams=2, eos_token_id=None)]


def on_ranks(folder, layout, fsdp, fused):
    model = load(folder, layout, fsdp=fsdp)
    model = (model.fuse() if fused else model).train()
    replica = model.mpu.data.rank
    inputs = labelled(batch(model.config.model_type, ROWS_OF_REPLICA[replica]))
    wrapped = replicate(model).module
    for _ in range(layout.data):  # DDP finds a missing gradient at its next step
        model.zero_grad()
        loss = oslo.forward_backward(wrapped, **inputs)
    has_tower = any(list(module.parameters()) for module in image_modules(model)[0].values())
    assert has_tower == (model.mpu.pipeline.rank == 0)
    return replica, loss, [gradients_or_zeros(model), answers(model)]


def check(ranks, folder, layout, fsdp=False, fused=False, as_in_sweep=False):
    """The sweep holds a gradient to 1e-4 of its largest value."""
    plain = transformers.AutoModelForImageTextToText.from_pretrained(folder).train()
    losses = [plain(**labelled(batch(plain.config.model_type, rows))).loss for rows in ROWS_OF_REPLICA[: layout.data]]
    torch.stack(losses).mean().backward()
    assert next(plain.base_model.parameters()).grad.any()  # the tower's
    replicas, found, results = zip(*ranks.run(layout.size, on_ranks, folder, layout, fsdp, fused), strict=True)
    for replica, loss in zip(replicas, found, strict=True):
        assert_same([loss], losses[replica].detach())
    expected = gradients_or_zeros(plain)
    if as_in_sweep:
        largest = {name: value.abs().max().clamp(min=1) for name, (_, value) in expected.values.items()}
        for slices in (expected, *(result[0] for result in results)):
            for name, (_, value) in slices.values.items():
                value /= largest[name]
    assert_same(results, [expected, answers(plain)], trial.TOLERANCE if as_in_sweep else TOLERANCE)


@pytest.mark.parametrize("model_type", MAIN_TYPES)
@pytest.mark.parametrize(
    ("layout", "fsdp", "fused"),
    [
        (Layout(2, 2), False, True),
        slow(Layout(2, 1), False, False),
        slow(Layout(1, 1, 2), True, True),
        slow(Layout(1, 2, 2), False, False),
        slow(Layout(1, 2, 2), True, False),
    ],
    ids=str,
)
def test_rows_of_no_image_one_and_several_give_plain_transformers_answers(
    ranks, checkpoint, model_type, layout, fsdp, fused
):
    check(ranks, checkpoint(model_type), layout, fsdp, fused)


@pytest.mark.slow
def test_a_replica_without_images_takes_part_in_the_towers_gradients(ranks, checkpoint):
    check(ranks, checkpoint("llava"), Layout(2, 1, 2), fsdp=True)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["qwen2_5_vl", "qwen3_5", "qwen3_5_moe", "qwen3_vl_moe", "qwen4", "qwen4_moe"])
def test_so_does_every_other_qwen(ranks, checkpoint, model_type):
    """With linear attention, plain transformers' own gradients are up to 5e-4 from fp64's, in values of up to 9."""
    check(ranks, checkpoint(model_type), Layout(2, 2), fused=True, as_in_sweep=True)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [Layout(1, 2, schedule="zero_bubble"), Layout(2, 1, sequence=True)], ids=str)
def test_so_do_two_chunks_and_sequence_parallelism(ranks, checkpoint, layout):
    check(ranks, checkpoint("gemma3"), layout)


@pytest.mark.parametrize(
    ("model_type", "layout", "fused"),
    [
        ("qwen3_vl", Layout(1, 1, context=2), True),
        ("gemma3", Layout(1, 1, context=2), False),
        slow("gemma3", Layout(1, 2, context=2), True),
        slow("llava", Layout(2, 1, context=2), True),
    ],
    ids=str,
)
def test_so_do_context_ranks_with_deepstack_or_with_image_tokens_that_see_each_other(
    ranks, checkpoint, model_type, layout, fused
):
    check(ranks, checkpoint(model_type), layout, fused=fused)


def mistakes(folder):
    inputs = labelled(batch("qwen3_vl"))
    model = load(folder, Layout(1, 2)).train()
    step = functools.partial(error_from, oslo.forward_backward)
    return [
        step(model, **inputs | {"image_grid_thw": inputs["image_grid_thw"].roll(1, 0)}),
        step(model, **inputs | {"pixel_values_videos": inputs["pixel_values"]}),
        step(load(folder, Layout(1, 2), pipeline_split=[2, 2]).train(), **inputs),
        step(load(folder, Layout(2, 1, sequence=True)).train(), **inputs),
        step(model, **inputs),
    ]


def test_what_stages_cannot_do_with_images_is_refused_on_every_rank(ranks, checkpoint):
    causes = [
        "do not fit its 7 images",
        "given pixel_values_videos",
        "first stage has 2",
        "sequence_parallel",
        "no error",
    ]
    for errors in ranks.run(2, mistakes, checkpoint("qwen3_vl")):
        assert all(cause in error for cause, error in zip(causes, errors, strict=True)), errors
