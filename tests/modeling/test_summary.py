"""`model.summary()` says what has been made of the whole model, on any rank."""

import pytest
import transformers

import oslo
from oslo.families import tiny
from tests.support import models
from tests.support.models import Layout

LLAMA = "LlamaForCausalLM"


def test_a_model_that_is_not_parallel():
    model = models.drop_in(LLAMA).bfloat16()
    assert model.summary().splitlines() == [
        "LlamaForCausalLM in bfloat16, on cpu",
        "  Layout: not parallel.",
        "  Kernels: not fused.",
        "  4 blocks: LlamaAttention + LlamaMLP; not fused.",
    ]
    assert "fused whole" in model.fuse().summary() and "Fallback" not in model.summary()
    in_part = model.unfuse().fuse(type(model.model.norm)).summary()
    assert "fused by layers" in in_part and "Fallback: 4 of the blocks run their own forward" in in_part


def of_hybrid(**layout):
    cls = transformers.Qwen3_5MoeForCausalLM
    model = tiny.random_model(cls, tiny.tiny_config(cls, transformers.Qwen3_5MoeTextConfig()))
    return oslo.parallelize(model, **layout).fuse().summary()


@pytest.mark.slow
def test_each_stage_describes_every_block(ranks):
    first, second = ranks.run(2, of_hybrid, **Layout(1, 2).arguments)
    assert first == second
    assert "1 x 2 x 1, 1f1b over" in first and "GatedDeltaNet" in first and "Qwen3_5MoeAttention" in first


def test_a_split_by_layers_is_a_fallback_with_its_cost(ranks):
    by_head, _ = ranks.run(2, of_hybrid, tensor_parallel_size=2)
    by_layer, _ = ranks.run(2, of_hybrid, tensor_parallel_size=2, split_recurrent_layers=False)
    assert "GatedDeltaNet (split by its " in by_head and "Fallback" not in by_head
    assert "GatedDeltaNet (split by layers)" in by_layer and "exchanges in place of one" in by_layer
