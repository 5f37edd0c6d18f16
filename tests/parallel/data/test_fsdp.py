"""FSDP2 over every layout and schedule, against plain transformers on the global batch."""

import pytest
import torch
import transformers

import oslo
from tests.support.compare import assert_same, weights
from tests.support.engines import Recipe, check_16_bit_training, check_training
from tests.support.models import Layout

REPLICAS, TENSOR, STAGES = Layout(1, 1, 2), Layout(2, 1, 2), Layout(1, 2, 2)
SEQUENCE = TENSOR._replace(sequence=True)
CHUNKED = [STAGES._replace(schedule=schedule) for schedule in ("interleaved", "zero_bubble")]
LLAMA = "LlamaForCausalLM"


def each(layouts, engine="fsdp", **options):
    return [(layout, Recipe(engine, **options)) for layout in layouts]


def cases(pairs):
    marked = [pytest.param(*pair, marks=pytest.mark.slow if pair[0].size > 4 else ()) for pair in pairs]
    return pytest.mark.parametrize(("layout", "recipe"), marked, ids=str)


@cases(
    each([REPLICAS, TENSOR, STAGES, Layout(2, 2, 2), SEQUENCE, *CHUNKED, Layout(1, 1, 3), Layout(1, 1), Layout(1, 2)])
    + each([REPLICAS, TENSOR, STAGES, Layout(2, 2, 2), SEQUENCE, *CHUNKED], fused=False)
    + each([Layout(1, 1, 4), Layout(2, 1, 4), Layout(1, 2, 4)], "hsdp")
    + each([Layout(1, 1, 4), Layout(1, 2, 4)], "hsdp", fused=False)
    + each([REPLICAS, SEQUENCE, STAGES, CHUNKED[1], Layout(2, 2, 2, sequence=True)], name=LLAMA)
    + each([REPLICAS, SEQUENCE, STAGES, *CHUNKED], checkpointing="non-reentrant")
    + each([REPLICAS, SEQUENCE, STAGES, CHUNKED[1]], checkpointing="reentrant")
    + each([REPLICAS, SEQUENCE, STAGES, CHUNKED[1]], frozen=("wte", "h.0.", "h.2.mlp", "ln_1"))
    + each([REPLICAS, TENSOR, STAGES], offload=True)
)
def test_three_clipped_steps_give_the_reference_weights(ranks, layout, recipe):
    check_training(ranks, recipe, layout)


def reloaded(folder):
    return weights(oslo.GPT2LMHeadModel.from_pretrained_with_parallel(folder))


@pytest.mark.sampled(every=2)
@cases(each([REPLICAS, TENSOR, STAGES]) + each([Layout(1, 1, 4)], "hsdp"))
def test_both_saved_forms_hold_the_trained_weights(ranks, tmp_path, layout, recipe):
    expected = check_training(ranks, recipe, layout, tmp_path)
    assert_same([weights(transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "merged"))], expected)
    assert_same(ranks.run(1, reloaded, tmp_path / "split"), expected)


@pytest.mark.sampled(every=3)
@cases(each([REPLICAS, SEQUENCE, STAGES], autocast=True) + each([REPLICAS, SEQUENCE, STAGES], dtype=torch.bfloat16))
def test_16_bit_training_is_as_near_to_fp32_as_it_is_in_one_process(ranks, layout, recipe):
    check_16_bit_training(ranks, recipe, layout)
