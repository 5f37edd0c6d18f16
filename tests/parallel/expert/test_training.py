"""Three clipped steps on expert ranks, with every other option, against plain transformers on the global batch."""

import pytest
import transformers

from tests.support.compare import assert_same, weights
from tests.support.engines import Recipe, check_training
from tests.support.models import Layout

QWEN3 = "Qwen3MoeForCausalLM"  # five experts
TWO = Layout(1, 1, 2, expert=2)
BESIDE = [
    TWO,
    Layout(1, 1, 4, expert=2),
    Layout(2, 1, 2, expert=2),
    Layout(2, 1, 2, sequence=True, expert=2),
    Layout(1, 2, 2, expert=2),
    Layout(1, 2, 2, schedule="interleaved", expert=2),
    Layout(1, 1, 2, context=2, expert=2),
]


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("layout", BESIDE, ids=str)
@pytest.mark.parametrize("engine", ["plain", "ddp", "fsdp"])
@pytest.mark.parametrize(("fused", "checkpointing"), [(False, None), (True, "non-reentrant")])
def test_steps_and_saves(ranks, layout, engine, fused, checkpointing, tmp_path):
    recipe = Recipe(engine, QWEN3, fused, checkpointing=checkpointing)
    expected = check_training(ranks, recipe, layout, tmp_path)
    assert_same([weights(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged"))], expected)


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("name", ["Qwen2MoeForCausalLM", "DeepseekV3ForCausalLM", "GptOssForCausalLM"])
def test_shared_experts_biased_routers_and_experts_with_biases(ranks, name):
    check_training(ranks, Recipe("ddp", name), Layout(1, 1, 4, expert=4))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "layout"),
    [
        ("fsdp", Layout(2, 2, 2, sequence=True, expert=2)),
        ("ddp", Layout(1, 2, 2, context=2, expert=2)),
        ("ddp", Layout(2, 1, 2, context=2, expert=2)),
        ("hsdp", Layout(1, 1, 8, expert=2)),
    ],
    ids=str,
)
def test_eight_ranks(ranks, engine, layout):
    check_training(ranks, Recipe(engine, QWEN3, checkpointing="non-reentrant"), layout)
