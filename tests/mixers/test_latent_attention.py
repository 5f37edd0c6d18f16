"""Latent attention is split by head, and mixtures of experts take sequence parallelism."""

import pytest
import torch
from peft import LoraConfig

import oslo
from tests.support import models
from tests.support.compare import backward, check, gradients
from tests.support.engines import Recipe, check_training
from tests.support.models import Layout

DEEPSEEK = "DeepseekV3ForCausalLM"  # three heads
LAYOUTS = [Layout(2, 1), Layout(2, 1, sequence=True)]


def step_and_tokens(name, layout, fused=False, **overrides):
    model = models.sharded(name, layout, fused, **overrides).train()
    loss = backward(model, models.labelled(name) | {"output_router_logits": "Qwen" in name})
    tokens = model.eval().generate(**models.tokens(side="left"), max_new_tokens=4, do_sample=False)
    return loss, gradients(model), tokens


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("q_lora_rank", [10, None])
@pytest.mark.parametrize("fused", [False, True])
def test_latent_attention(ranks, layout, q_lora_rank, fused):
    check(ranks, layout, step_and_tokens, DEEPSEEK, fused=fused, q_lora_rank=q_lora_rank)


@pytest.mark.parametrize("fused", [False, True])
def test_shared_experts_and_the_auxiliary_loss_under_sequence_parallelism(ranks, fused):
    check(ranks, LAYOUTS[1], step_and_tokens, "Qwen2MoeForCausalLM", fused=fused)


@pytest.mark.parametrize("layout", [Layout(2, 1, context=2), Layout(2, 1, 2, sequence=True, expert=2)], ids=str)
def test_beside_context_and_expert_ranks(ranks, layout):
    check_training(ranks, Recipe("fsdp", DEEPSEEK, checkpointing="non-reentrant"), layout)


def output_layer_shape(by_head):
    model = oslo.parallelize(models.plain(DEEPSEEK), tensor_parallel_size=2, split_latent_attention=by_head)
    return tuple(model.model.layers[0].self_attn.o_proj.weight.shape)


def test_each_rank_holds_its_own_heads(ranks):
    assert ranks.run(2, output_layer_shape, True) == [(36, 10), (36, 5)]
    assert ranks.run(2, output_layer_shape, False) == [(18, 15), (18, 15)]


def whole_gradients_with_dropout():
    targets = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]
    config = LoraConfig(r=2, target_modules=targets, lora_dropout=0.3)
    model = oslo.get_peft_model(models.sharded(DEEPSEEK, LAYOUTS[0], attention_dropout=0.3), config).train()
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.constant_(parameter, 0.1)
    backward(model, models.labelled(DEEPSEEK))
    return {name: value.grad for name, value in model.named_parameters() if "lora_A" in name and "o_proj" not in name}


def test_under_dropout_the_ranks_agree_on_the_adapters_that_they_all_hold(ranks):
    first, second = ranks.run(2, whole_gradients_with_dropout)
    assert all(gradient.any() for gradient in first.values())
    torch.testing.assert_close(first, second)
