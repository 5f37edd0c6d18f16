"""The native step gives the logits of plain transformers, and passes nothing by."""

import copy
import gc
import pickle
import weakref
from dataclasses import replace
from functools import partial
from unittest import mock

import peft
import pytest
import torch
from torch import nn

import oslo
from oslo.decoding.reading import block as reader
from tests.decoding.support import BLOCKS, SWITCHES, fused, logits, native_calls, plain, relative_error
from tests.fusion import families
from tests.fusion.test_fuse import Adapted, doubled
from tests.support.compare import assert_same
from tests.support.kernels import CPU_BUILDS, Recorder, forget_kernels, library_of

pytestmark = pytest.mark.filterwarnings("ignore:Fused modules are using PyTorch")


@pytest.mark.parametrize("model_type", SWITCHES)
def test_a_token_is_one_native_call_and_gives_the_logits_of_transformers(model_type):
    ours, expected = fused(model_type), logits(plain(model_type))
    with native_calls() as calls:
        assert_same([logits(ours)], expected)
    assert calls == ["logits"] * 6
    with native_calls() as calls:  # transformers' own forward has to run for these
        assert_same([logits(ours, output_hidden_states=True)], expected)
    assert calls == ["hidden"] * 6 * BLOCKS


@pytest.mark.parametrize("model_type", ["qwen3", "gpt2", "qwen2_moe"])
@pytest.mark.parametrize("build", CPU_BUILDS)
def test_each_build_with_any_rows_and_threads(build, model_type):
    sizes = {"hidden_size": 264, "num_hidden_layers": 1}  # wide enough for threads
    sizes |= {"moe_intermediate_size": 24, "shared_expert_intermediate_size": 40, "num_experts_per_tok": 5}
    ours, theirs = fused(model_type, **sizes), plain(model_type, **sizes)
    threads = torch.get_num_threads()
    with Recorder(library_of(build)), native_calls() as calls:
        try:
            for rows, count in ((1, 1), (1, 3), (5, 2)):
                torch.set_num_threads(count)
                truth = logits(theirs, rows, steps=2)
                assert relative_error(logits(ours, rows, steps=2), truth) < 1e-5
            errors = [relative_error(logits(model.bfloat16(), 5, steps=2), truth) for model in (ours, theirs)]
        finally:
            torch.set_num_threads(threads)
    assert errors[0] < 1.5 * errors[1] and calls == ["logits"] * 8


@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_rows_of_several_chunks_of_keys(model_type):
    sizes = {"rows": 2, "prompt": 255, "steps": 3}
    assert_same(
        [logits(fused(model_type, sliding_window=130), **sizes)], logits(plain(model_type, sliding_window=130), **sizes)
    )


def rewired_forward(block, branches, x, **arguments):
    """A Llama block's `forward` with other branches: each is its number in the stock block, and `is_parallel`."""
    for number, is_parallel in branches:
        if not is_parallel:
            source = x
        if number == 0:
            x = x + block.self_attn(block.input_layernorm(source), **arguments)[0]
        else:
            x = x + block.mlp(block.post_attention_layernorm(source))
    return x


@pytest.mark.parametrize("by_block", [False, True])
@torch.no_grad()
def test_a_block_may_have_any_branches(by_block):
    wirings = [[(0, False)], [(1, False)], [(1, False), (0, False), (1, True), (1, True), (1, False)]]
    stock_branches = reader.branches_of

    def rewired_branches(block):
        wired = [(stock_branches(block)[number], flag) for number, flag in wirings[block.self_attn.layer_idx]]
        return [replace(one, residual=replace(one.residual, is_parallel=is_parallel)) for one, is_parallel in wired]

    theirs = plain("llama")
    for block, branches in zip(theirs.model.layers, wirings, strict=True):
        block.forward = partial(rewired_forward, block, branches)
    prompt, token = torch.arange(3, 15).view(2, 6).split(5, dim=1)
    cache = theirs(prompt).cache
    expected = theirs(token, cache=copy.deepcopy(cache)).logits
    with mock.patch.object(reader, "branches_of", rewired_branches), native_calls() as calls:
        assert_same([fused("llama")(token, cache=cache, output_hidden_states=by_block).logits], expected)
    assert calls == (["hidden"] * BLOCKS if by_block else ["logits"])
    assert [cache.get_seq_length(layer) for layer in range(BLOCKS)] == [6, 0, 6]


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize(
    "model_type",
    ["opt", "persimmon", "phi", "stablelm", "glm4", "gpt_bigcode", "starcoder2", "smollm3", "exaone4", "olmoe"],
)
def test_other_formulas(model_type):
    ours, theirs = families.pair(model_type)
    with native_calls() as calls:
        assert_same([families.generated_logits(ours)], families.generated_logits(theirs))
    assert calls


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("model_type", ["gpt2", "llama", "mixtral"])
def test_no_hooked_or_wrapped_module_is_passed_by(model_type):
    ours, theirs = fused(model_type), plain(model_type)
    paths = [path for path, _ in theirs.named_modules() if path and ".0" not in path and ".2" not in path]
    for path in paths:
        if isinstance(theirs.get_submodule(path), nn.ModuleList) or "." not in path.replace("lm_head", "."):
            continue
        logits(ours, steps=1)  # so that there is a step to go stale
        layers = [model.get_submodule(path) for model in (ours, theirs)]
        with layers[0].register_forward_hook(doubled), layers[1].register_forward_hook(doubled):
            if path.rpartition(".")[2] != "gate":  # a router's second output is what counts
                assert_same([logits(ours, steps=1)], logits(theirs, steps=1), 1e-4, path)
        if isinstance(layers[1], nn.Linear):
            for model, layer in zip((ours, theirs), layers, strict=True):
                model.set_submodule(path, Adapted(layer).eval())
            assert_same([logits(ours, steps=1)], logits(theirs, steps=1), where=path)
            for model, layer in zip((ours, theirs), layers, strict=True):
                model.set_submodule(path, layer)
    with native_calls() as calls:
        logits(ours, steps=1)
    assert calls == ["logits"]


def new_parameters(model):
    for index, layer in enumerate(module for module in model.modules() if hasattr(module, "weight")):
        strided = torch.stack([0.9 * layer.weight.detach()] * (1 + (index % 11 == 3)), dim=-1)[..., 0]
        layer.weight = nn.Parameter(strided)


def new_data(model):
    for parameter in model.parameters():
        parameter.data = 0.9 * parameter.data


def new_settings(model):
    model.model.layers[1].self_attn.scaling = 2.0
    model.model.layers[2].input_layernorm.variance_epsilon = 1.0
    model.model.layers[0].residual_multiplier = 0.7


def patched_instance(model):
    model.model.norm.forward = torch.tanh


CHANGES = {
    "parameters": new_parameters,
    "data": new_data,
    "values": lambda model: [parameter.data.mul_(0.9) for parameter in model.parameters()],
    "settings": new_settings,
    "config": lambda model: setattr(model.config, "logits_scaling", 5.0),
    "fewer blocks": lambda model: model.model.layers.pop(2),
    "patch": patched_instance,
    "activation": lambda model: setattr(model.model.layers[1].mlp, "act_fn", nn.Tanh().eval()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_first_token_takes_effect(change):
    ours, theirs = fused("granite"), plain("granite")
    before = logits(ours)
    for model in (ours, theirs):
        CHANGES[change](model)
    assert_same([logits(ours)], expected := logits(theirs))
    assert relative_error(before, expected) > 1e-3


def test_training_mode_takes_the_step_only_without_dropout():
    ours, theirs = fused("gpt2", resid_pdrop=1.0), plain("gpt2", resid_pdrop=1.0)
    for model in (ours, theirs):
        model.transformer.h[1].mlp.dropout.train()
    assert_same([logits(ours)], logits(theirs))
    with native_calls() as calls:
        assert_same([logits(fused("llama").train())], logits(plain("llama")))
        logits(fused("llama", attention_dropout=0.5).train())
    assert calls == ["hidden"] * 6 * BLOCKS


def test_a_fallback_says_why():
    model = fused("llama")
    model.model.layers[0].mlp.up_proj.register_forward_hook(doubled)
    forget_kernels()
    with pytest.warns(UserWarning, match="decoding runs layer by layer, since a module inside a block has a hook"):
        logits(model)


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_unmerged_lora_is_part_of_the_step(model_type):
    def adapted(model, get_peft_model):
        config = peft.LoraConfig(
            r=5, target_modules="all-linear", lora_dropout=0.1, fan_in_fan_out=model_type == "gpt2"
        )
        made = get_peft_model(model, config).eval()
        generator = torch.Generator().manual_seed(0)
        for name, parameter in made.named_parameters():
            if "lora_" in name:
                parameter.data.normal_(0, 0.1, generator=generator)
        return made

    ours, theirs = adapted(fused(model_type), oslo.get_peft_model), adapted(plain(model_type), peft.get_peft_model)
    with native_calls() as calls:
        assert_same([logits(ours)], logits(theirs))
        with ours.disable_adapter():
            assert_same([logits(ours)], logits(plain(model_type)))
        for model in (ours, theirs):
            for layer in model.modules():
                if isinstance(layer, peft.tuners.lora.LoraLayer):
                    layer.scale_layer(0.5)
        assert_same([logits(ours)], logits(theirs))
        ours.merge_adapter()
        assert_same([logits(ours)], logits(theirs))
    assert calls == ["logits"] * 24


def test_lora_on_experts_is_not_passed_by():
    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"], init_lora_weights=False)
        return peft.get_peft_model(model, config).eval()

    ours = fused("mixtral")
    before = logits(ours)
    assert_same([logits(adapted(ours))], expected := logits(adapted(plain("mixtral"))))
    assert relative_error(before, expected) > 1e-3


@torch.no_grad()
def test_a_mask_or_a_weight_that_does_not_fit_is_an_error():
    model, ids = fused("llama"), torch.ones(2, 1, dtype=torch.long)
    for mask in (torch.zeros(2, 1, 1, 5), torch.zeros(3, 1, 1, 2)):
        with pytest.raises((ValueError, RuntimeError)):
            model(ids, attention_mask=mask, cache=model(ids).cache)
    cache = model(ids).cache
    model.model.layers[0].mlp.down_proj.weight = nn.Parameter(torch.zeros(72, 99))
    with pytest.raises(ValueError, match="Cannot multiply"):
        model(ids, cache=cache)


@pytest.mark.parametrize("weights", [None, "int8"])
def test_a_model_that_has_decoded_can_be_copied_and_is_freed_at_once(weights):
    model = fused("llama", weights=weights)
    expected = logits(model)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    gc.collect()
    gc.disable()
    try:
        weight = weakref.ref(model.model.layers[0].mlp.up_proj.weight)
        del model
        assert weight() is None
    finally:
        gc.enable()
    with native_calls() as calls:
        assert_same(list(map(logits, copies)), expected)
    assert calls == ["logits"] * 12
