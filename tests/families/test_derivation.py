"""`fuse()` finds what a block computes by running it, and leaves alone what fits no formula."""

from unittest import mock

import pytest
import torch
import transformers
from torch import nn

from oslo import mixers
from oslo.compat.transformers_private import build_on_meta
from oslo.families import anatomy_of
from oslo.families.description import Packed
from oslo.families.formula import Attribute, Residual
from oslo.fusion.block import FusedBlock
from oslo.mixers.attention.formula import Angles, NormInput
from oslo.verification.check import coverage
from tests.fusion.families import generated_logits, pair, plain, step, twin
from tests.fusion.test_fuse import doubled
from tests.support import models
from tests.support.compare import assert_same
from tests.support.tiers import slow_except

pytestmark = pytest.mark.filterwarnings("ignore:Fused modules are using PyTorch")

NAMED = ["qwen3", "gemma2", "gemma3_text", "phi3", "gpt_neox", "granite", "mixtral", "qwen3_moe"]
# Each has a part of the formula that those lack.
OTHERS = ["bert", "opt", "gpt_oss", "olmo", "olmo2", "cohere", "glm4", "codegen", "nanochat", "afmoe", "bitnet", "phi"]
SWITCHES = {
    "gemma2": {"attn_logit_softcapping": 0.05},
    "granite": {"residual_multiplier": 0.3},
    "olmo": {"clip_qkv": 0.6},
}


def blocks_of(model):
    return anatomy_of(model).local_blocks


def branches_of(model):
    return mixers.blocks_of(anatomy_of(model))[-1].whole.formula.branches


@pytest.mark.parametrize("model_type", slow_except([*NAMED, "bert", "opt", "gpt_oss"], [*NAMED, *OTHERS]))
def test_whole_blocks_run_on_the_kernels_and_equal_transformers(launches, model_type):
    ours, theirs = pair(model_type, **SWITCHES.get(model_type, {}))
    expected = step(theirs)
    assert all(isinstance(block, FusedBlock) for block in blocks_of(ours))
    with (
        mock.patch.object(type(blocks_of(theirs)[0]), "forward", side_effect=AssertionError),
        mock.patch("oslo.modeling.mixin.refuse_late_patch"),
    ):
        assert_same([step(ours)], expected)
    assert launches["attention_backward"] == 2
    assert_same([generated_logits(ours)], generated_logits(theirs))


def test_queries_that_grow_with_their_position(launches):
    ours, theirs = pair("ministral3")
    batch = models.labelled("LlamaForCausalLM") | {"position_ids": 5000 * torch.arange(9)[None]}
    assert all(isinstance(block, FusedBlock) for block in blocks_of(ours))
    assert_same([(ours(**batch).loss, generated_logits(ours))], (theirs(**batch).loss, generated_logits(theirs)))
    assert launches["attention_forward"] > 2


def test_the_formula_names_each_part():
    attention, _ = branches_of(plain("gemma3_text"))
    assert attention.residual == Residual("input_layernorm", "post_attention_layernorm")
    assert attention.formula.qk_norm.input == NormInput.HEAD_MAJOR
    assert attention.formula.cache_layer == Attribute("self_attn.layer_idx")

    attention, mlp = branches_of(plain("gpt_neox"))
    assert mlp.residual.is_parallel
    assert attention.formula.qkv == Packed("attention.query_key_value", parts=attention.formula.heads)

    attention, mixture = (branch.formula for branch in branches_of(plain("gpt_oss")))
    assert attention.sinks == "self_attn.sinks" and attention.rotary.angles == Angles.ONCE
    assert mixture.router.bias == "mlp.router.bias" and mixture.router.normalizes

    assert branches_of(plain("granite"))[1].residual.multiplier == Attribute("residual_multiplier")


def test_a_number_that_is_set_after_fusing_takes_effect():
    ours, theirs = pair("granite")
    for model in (ours, theirs):
        model.model.layers[1].residual_multiplier = 0.4
        model.model.layers[0].self_attn.scaling = 2.0
    assert_same([step(ours)], step(theirs))


def test_a_full_size_block_needs_no_weights_and_leaves_the_random_stream_alone():
    config = transformers.Qwen3Config(
        hidden_size=8192, num_attention_heads=64, num_key_value_heads=8, num_hidden_layers=1
    )
    model = build_on_meta(transformers.Qwen3ForCausalLM, config)
    state = torch.get_rng_state()
    attention = branches_of(model)[0].formula
    assert (attention.heads, attention.kv_heads, attention.head_dim) == (64, 8, 128)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("model_type", "obstacle"),
    [
        ("deepseek_v2", "other numbers"),  # its angles are complex numbers
        ("roformer", "sinusoidal_pos"),
    ],
)
def test_what_fits_no_formula_is_reported_and_keeps_its_answer(model_type, obstacle):
    ours, theirs = pair(model_type)
    found = coverage(theirs)
    assert (found.blocks, found.whole, str(found)) == (2, 0, "by layers") and obstacle in found.obstacle
    assert_same([step(ours)], step(theirs))


def test_a_block_with_a_layer_put_in_is_not_taken_for_the_usual_one():
    theirs = plain("qwen3")
    ours = twin(theirs)
    for model in (ours, theirs):
        mlp = model.model.layers[1].mlp
        mlp.up_proj = nn.Sequential(mlp.up_proj, nn.Tanh())
    assert [isinstance(block, FusedBlock) for block in blocks_of(ours.fuse())] == [True, False]
    assert str(coverage(theirs)) == "some whole blocks"
    assert_same([step(ours)], step(theirs))


@pytest.mark.parametrize("model_type", slow_except(["bert"], ["bert", "opt", "gemma3_text", "gpt_neox"]))
def test_a_hook_on_any_module_of_a_block_takes_effect(model_type):
    ours, theirs = pair(model_type)
    for path, _ in blocks_of(theirs)[1].named_modules():
        hooks = [blocks_of(model)[1].get_submodule(path).register_forward_hook(doubled) for model in (ours, theirs)]
        assert_same([step(ours)], step(theirs), where=path)
        for hook in hooks:
            hook.remove()


@pytest.mark.parametrize("model_type", ["llama", "bert"])
def test_a_hook_on_attention_sees_the_arguments_that_it_sees_unfused(model_type):
    seen = []
    for model in pair(model_type):
        attention = next(module for module in blocks_of(model)[0].modules() if hasattr(module, "scaling"))
        attention.register_forward_hook(
            lambda _, args, kwargs, out: seen.append((len(args), {*kwargs})), with_kwargs=True
        )
        step(model)
    assert seen[0] == seen[1]


@pytest.mark.parametrize("model_type", slow_except(["falcon_mamba"], ["falcon_mamba", "nemotron", "nanochat"]))
def test_norms_of_other_forms_keep_their_answer(launches, model_type):
    """One has a buffer named `weight` that it does not use, one stores its gain less one, and one has no gain."""
    ours, theirs = pair(model_type)
    assert_same([step(ours)], step(theirs))
    assert launches["norm_backward"]
