"""DDP and DeepSpeed over every layout and schedule, against plain transformers on the global batch."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import oslo
from tests.support import models
from tests.support.compare import assert_same, weights
from tests.support.engines import STEPS, Recipe, Training, check_16_bit_training, check_training, reference
from tests.support.models import Layout

ENGINES = ["ddp", "zero0", "zero1", "zero2", "zero3"]
TENSOR, STAGES = Layout(2, 1, 2), Layout(1, 2, 2)
CHUNKED = [STAGES._replace(schedule=schedule) for schedule in ("interleaved", "zero_bubble")]
SEQUENCE = TENSOR._replace(sequence=True)


def allowed(layouts, engines=ENGINES, **options):
    """ZeRO 3 is refused with stages."""
    pairs = [(layout, engine) for layout in layouts for engine in engines]
    return [
        (layout, Recipe(engine, **options)) for layout, engine in pairs if layout.pipeline == 1 or engine != "zero3"
    ]


def cases(pairs):
    """Eight ranks are slow, and hold no pair of features that four do not."""
    marked = [pytest.param(*pair, marks=pytest.mark.slow if pair[0].size > 4 else ()) for pair in pairs]
    return pytest.mark.parametrize(("layout", "recipe"), marked, ids=str)


@cases(
    allowed([TENSOR, STAGES, *CHUNKED])
    + allowed([SEQUENCE], ["ddp", "zero1"])  # and ZeRO 2 and 3 below
    + allowed([Layout(2, 2, 2, schedule) for schedule in ("1f1b", "interleaved", "zero_bubble")])
    + allowed([Layout(2, 2, 2, "zero_bubble", sequence=True)], ["ddp", "zero2"], name="LlamaForCausalLM")
    + allowed([Layout(2, 2, 1, schedule) for schedule in ("interleaved", "zero_bubble")], ["plain"])
    + allowed([Layout(2, 2)], ["zero0", "zero1", "zero2"])
    + allowed([TENSOR, STAGES, CHUNKED[1]], ENGINES[2:], offload=True)
    + allowed([TENSOR], clip=0.01)
    + allowed([SEQUENCE, CHUNKED[1]], ["ddp", "zero2", "zero3"], fused=False)
    + allowed([SEQUENCE, STAGES, *CHUNKED], ["ddp", "zero2", "zero3"], checkpointing="non-reentrant")
    + allowed([CHUNKED[1]], ["ddp"], checkpointing="non-reentrant", name="LlamaForCausalLM")  # weights are no views
    + allowed([SEQUENCE, STAGES, CHUNKED[1]], ["ddp", "zero1", "zero3"], checkpointing="reentrant")
    + allowed([SEQUENCE, STAGES, CHUNKED[1]], ["ddp", "zero2", "zero3"], frozen=("wte", "h.0.", "h.2.mlp", "ln_1"))
)
def test_three_clipped_steps_give_the_reference_weights(ranks, layout, recipe):
    check_training(ranks, recipe, layout)


@cases(allowed([TENSOR], ["zero3"]) + allowed([STAGES], ["ddp", "zero2"]))
def test_both_saved_forms_hold_the_trained_weights(ranks, tmp_path, layout, recipe):
    expected = check_training(ranks, recipe, layout, tmp_path)
    assert_same([weights(transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "merged"))], expected)
    assert_same(ranks.run(1, reloaded, tmp_path / "split"), expected)


def reloaded(folder):
    return weights(oslo.GPT2LMHeadModel.from_pretrained_with_parallel(folder))


@pytest.mark.sampled(every=4)
@cases(
    allowed([Layout(2, 2)], ENGINES[1:], dtype=torch.bfloat16)
    + allowed([SEQUENCE, CHUNKED[1]], ENGINES[1:], dtype=torch.bfloat16)
    + allowed([SEQUENCE, STAGES, CHUNKED[1]], ["ddp", "zero2"], autocast=True)
)
def test_16_bit_training_is_as_near_to_fp32_as_it_is_in_one_process(ranks, layout, recipe):
    check_16_bit_training(ranks, recipe, layout)


# DeepSpeed refuses fp16 on a CPU that would be slow at it.
@mock.patch("deepspeed.accelerator.cpu_accelerator.CPU_Accelerator.is_fp16_supported", lambda _: True)
def with_an_overflow_on_rank_0(recipe, layout):
    training = Training(recipe, layout)
    factor = torch.inf if dist.get_rank() == 0 else 1
    with next(training.model.parameters()).register_hook(lambda grad: grad * factor):
        training.step(0)
    skipped = weights(training.model), training.wrapped.skipped_steps
    training.step(1)
    return skipped, training.wrapped.skipped_steps


@pytest.mark.sampled(every=3)
@cases(allowed([Layout(2, 2), STAGES, CHUNKED[1]], ENGINES[1:], dtype=torch.float16))
def test_under_deepspeed_an_overflow_on_one_rank_makes_all_skip_the_step(ranks, layout, recipe):
    untouched = weights(models.plain(recipe.name).half())
    assert_same(ranks.run(4, with_an_overflow_on_rank_0, recipe, layout), ((untouched, 1), 1), tolerance=0)


def resumed(recipe, layout, folder):
    first = Training(recipe, layout)
    first.step(0)
    first.wrapped.save_checkpoint(folder)
    second = Training(recipe, layout)
    second.wrapped.load_checkpoint(folder)
    for step in range(1, STEPS):
        second.step(step)
    return weights(second.model)


@pytest.mark.sampled(every=3)
@cases(allowed([TENSOR, STAGES], ENGINES[1:]) + allowed([Layout(2, 2, 2, "zero_bubble")], ["zero1"]))
def test_deepspeed_resumes_from_its_own_checkpoint(ranks, tmp_path, layout, recipe):
    assert_same(ranks.run(layout.size, resumed, recipe, layout, tmp_path), reference(recipe, layout.data)[1])


def elements_reduced_over_replicas(recipe, layout):
    """In a step of two batches of three micro-batches, for each parameter."""
    training = Training(recipe, layout)
    group = training.model.mpu.get_data_parallel_group()
    if recipe.engine == "ddp":
        training.wrapped.register_comm_hook(group, allreduce_hook)  # what it does anyway, but through Python
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        training.step(0)
    calls = [call for call in all_reduce.call_args_list if call.kwargs.get("group") is group]
    sent = sum((call.args[0] if call.args else call.kwargs["tensor"]).numel() for call in calls)
    return sent / sum(parameter.numel() for parameter in training.model.parameters())


@cases(allowed([STAGES, CHUNKED[1]], ["ddp", "zero0", "zero1"]))
def test_gradients_cross_replicas_once_in_a_step(ranks, layout, recipe):
    assert ranks.run(4, elements_reduced_over_replicas, recipe, layout) == [pytest.approx(1, abs=0.01)] * 4
