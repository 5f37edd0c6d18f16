"""Three clipped steps on context ranks, with every other option, against plain transformers on the global batch."""

import pytest

from tests.support.engines import Recipe, check_16_bit_training, check_training
from tests.support.models import Layout

LLAMA, MISTRAL, GPT2 = "LlamaForCausalLM", "MistralForCausalLM", "GPT2LMHeadModel"
ALONE = Layout(1, 1, context=2)
BESIDE = [
    ALONE,
    Layout(2, 1, context=2),
    Layout(2, 1, sequence=True, context=2),
    Layout(1, 2, context=2),
    Layout(1, 2, schedule="zero_bubble", context=2),
]


@pytest.mark.parametrize("layout", BESIDE, ids=str)
@pytest.mark.parametrize("engine", ["plain", "ddp", "zero2", "fsdp"])
@pytest.mark.parametrize(("fused", "checkpointing"), [(False, None), (True, "non-reentrant")])
def test_one_replica(ranks, layout, engine, fused, checkpointing):
    check_training(ranks, Recipe(engine, MISTRAL, fused, checkpointing=checkpointing), layout)


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("engine", ["ddp", "zero0", "zero1", "zero3", "fsdp"])
def test_two_replicas(ranks, engine, tmp_path):
    check_training(ranks, Recipe(engine, LLAMA), Layout(1, 1, 2, context=2), tmp_path)


@pytest.mark.parametrize("checkpointing", [None, "reentrant"])
@pytest.mark.parametrize("layout", [Layout(1, 2, context=2), Layout(1, 1, context=4)], ids=str)
def test_tied_weights_learned_positions_and_more_ranks_than_heads(ranks, layout, checkpointing):
    check_training(ranks, Recipe("plain", GPT2, fused=False, checkpointing=checkpointing), layout)


def test_more_ranks_than_kv_heads(ranks):
    check_training(ranks, Recipe("plain", LLAMA), Layout(1, 1, context=4))


@pytest.mark.parametrize("fused", [False, True])
def test_autocast(ranks, fused):
    check_16_bit_training(ranks, Recipe("plain", LLAMA, fused, autocast=True), ALONE)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "layout"),
    [("plain", Layout(2, 2, context=2)), ("ddp", Layout(1, 2, 2, context=2)), ("hsdp", Layout(1, 1, 4, context=2))],
    ids=str,
)
def test_eight_ranks(ranks, engine, layout):
    check_training(ranks, Recipe(engine, LLAMA, checkpointing="non-reentrant"), layout)
