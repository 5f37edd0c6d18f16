"""Context ranks and expert ranks, whose all-to-alls go over NCCL, and activations that are offloaded to the host."""

from unittest import mock

import pytest

from oslo.parallel import expert
from tests.gpu.support import LLAMA, MARKS, TOLERANCE, cases, check_mixed_precision, check_training, run
from tests.support import engines, models
from tests.support.compare import assert_same, backward, gradients
from tests.support.engines import Recipe
from tests.support.models import Layout

pytestmark = MARKS
MISTRAL, QWEN3 = "MistralForCausalLM", "Qwen3MoeForCausalLM"
CONTEXT, EXPERTS = Layout(1, 1, context=2), Layout(1, 1, 2, expert=2)


@cases(
    (CONTEXT, Recipe("plain", MISTRAL)),
    (Layout(2, 1, context=2), Recipe("fsdp", LLAMA, checkpointing="non-reentrant")),
    (EXPERTS, Recipe("ddp", QWEN3)),
    (Layout(1, 2, 2, expert=2), Recipe("fsdp", QWEN3)),
)
def test_training_gives_the_reference_weights(ranks, layout, recipe):
    check_training(ranks, recipe, layout)


@cases((CONTEXT, Recipe("plain", MISTRAL, autocast=True)))
def test_training_in_bf16_stays_near_fp32(ranks, layout, recipe):
    check_mixed_precision(ranks, recipe, layout)


def in_halves(recipe, layout):
    with mock.patch.object(expert, "_FEWEST_ROWS_IN_A_HALF", 0):
        return engines.train(recipe, layout)


@cases((EXPERTS, Recipe("fsdp", QWEN3, checkpointing="non-reentrant")))
def test_tokens_that_travel_while_others_are_computed_arrive(ranks, layout, recipe):
    assert_same(run(ranks, layout, in_halves, recipe, layout), list(engines.reference(recipe, layout.data)), TOLERANCE)


def offloaded_step(layout):
    options = {"offload_activations": True, "mlp_tile_size": 8}
    model = models.sharded(LLAMA, layout, fused=layout is not None, fsdp=options).train()
    return [backward(model, models.labelled(LLAMA)), gradients(model)]


@pytest.mark.parametrize("layout", [Layout(1, 1), CONTEXT], ids=str)
def test_offloaded_activations_come_back(ranks, layout):
    assert_same(run(ranks, layout, offloaded_step, layout), offloaded_step(None), TOLERANCE)
