"""Whatever is changed after `fuse()`, prompts, training and the native step follow it as plain transformers does."""

import copy
import gc
import weakref
from functools import partial
from unittest import mock

import numpy as np
import peft
import pytest
import torch
import transformers
from torch import nn

from oslo.kernels.weight_casts import cast_weight, sharing_casts
from tests.decoding.support import BLOCKS, fused, logits, native_calls, plain, prompts, relative_error
from tests.fusion import families
from tests.support import models
from tests.support.compare import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:Fused modules are using PyTorch")

LARGE = {"intermediate_size": 4096}  # so that a token compares only a few of an int8 copy's rows
GLM = {"n_routed_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 20, "head_dim": 8}
GLM |= {"first_k_dense_replace": 0, "n_group": 1, "topk_group": 1}


def generated(model, **options):
    return model.generate(**prompts(), max_new_tokens=5, **options)


def assert_follows(model_type, change, **overrides):
    """The change shows, in the same way on both sides. Returns the native calls of six tokens after it."""
    ours, theirs = fused(model_type, **overrides), plain(model_type, **overrides)
    before = logits(ours)
    for model in (ours, theirs):
        torch.manual_seed(0)
        change(model)
    with native_calls() as calls:
        assert_same([logits(ours)], expected := logits(theirs))
    assert relative_error(before, expected) > 1e-3
    return calls


def assert_has_new_copies(model, decode):
    with native_calls() as calls:
        found = decode(model)
    assert calls and torch.equal(found, decode(copy.deepcopy(model)))


def scores(model):
    return torch.stack(generated(model, output_logits=True, return_dict_in_generate=True).logits)


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_int8_copies_follow_a_fused_optimizer(model_type):
    model = fused(model_type, weights="int8", **LARGE)
    generated(model)
    for parameter in model.parameters():  # as for tokens, experts and units that the batch did not reach
        parameter.grad = torch.zeros_like(parameter)
        parameter.grad.view(-1)[-40:] = 1
    torch.optim.AdamW(model.parameters(), lr=0.5, weight_decay=0, fused=True).step()
    assert_has_new_copies(model, scores)


WRITES = {
    "data": lambda weight: weight.data[7, 5].fill_(9),
    "numpy": lambda weight: weight.detach().numpy().__setitem__((7, 5), 9),
    "swapped columns": lambda weight: weight.data[7, :32].copy_(weight.data[7, :32].roll(16)),
    "two signs": lambda weight: weight.data[7, 1:34:32].neg_(),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("decode", [scores, logits])
def test_int8_copies_follow_a_write_that_torch_does_not_count(decode, write):
    model = fused("llama", weights="int8", **LARGE)
    before = decode(model)
    WRITES[write](model.model.layers[1].mlp.down_proj.weight)
    assert_has_new_copies(model, decode)
    assert not torch.equal(decode(model), before)


def test_int8_copies_follow_an_optimizer_between_two_tokens():
    model, ids = fused("llama", weights="int8", **LARGE), prompts(1)["input_ids"]
    weight = model.model.layers[1].mlp.down_proj.weight
    weight.grad = torch.zeros_like(weight).index_fill_(0, torch.tensor(7), 1)
    with torch.no_grad():
        cache = model(ids[:, :1], cache=model(ids).cache).cache
        torch.optim.AdamW([weight], lr=0.5, weight_decay=0, fused=True).step()
        assert_has_new_copies(model, lambda model: model(ids[:, :1], cache=copy.deepcopy(cache)).logits)


@pytest.mark.parametrize("is_copied", [False, True])
@torch.no_grad()
def test_int8_copies_follow_a_write_before_an_answer_goes_on(is_copied):
    model = fused("llama", weights="int8", **LARGE)
    first = model.generate(prompts(1)["input_ids"], max_new_tokens=3, return_dict_in_generate=True)
    ids, cache = first.sequences[:, -1:], first.cache
    if is_copied:
        cache = copy.deepcopy(model(ids, cache=cache).cache)
    WRITES["data"](model.model.layers[1].mlp.down_proj.weight)
    expected = partial(copy.deepcopy(model), ids, cache=copy.deepcopy(cache))
    assert torch.equal(model(ids, cache=cache).logits, expected().logits)


def test_a_routers_scale_may_be_numpys_number():
    ours, theirs = fused("glm4_moe", **GLM), plain("glm4_moe", **GLM)
    for scale in np.linspace(1, 2, 2):
        for model in (ours, theirs):
            model.model.layers[1].mlp.gate.routed_scaling_factor = scale
        assert_same([logits(ours, steps=1)], logits(theirs, steps=1))


@pytest.mark.parametrize(
    ("model_type", "name", "value"),
    [
        ("mixtral", "top_k", 3),
        ("qwen2_moe", "top_k", 1),
        ("qwen3_moe", "norm_topk_prob", True),
        ("glm4_moe", "routed_scaling_factor", 2.5),
    ],
)
def test_the_step_follows_a_routers_settings(model_type, name, value):
    def change(model):
        for module in model.model.layers[1].mlp.modules():
            if hasattr(module, name):
                setattr(module, name, value)

    assert assert_follows(model_type, change, **GLM if model_type == "glm4_moe" else {}) == ["logits"] * 6


def test_a_mixture_with_adapters_takes_the_step():
    config = {"target_modules": ["shared_expert_gate", "q_proj"], "init_lora_weights": False}
    calls = assert_follows("qwen2_moe", lambda model: peft.get_peft_model(model, peft.LoraConfig(**config)).eval())
    assert calls == ["logits"] * 6


def arranged(order, renumbers=True):
    def change(model):
        model.model.layers = nn.ModuleList(model.model.layers[index] for index in order)
        model.config.num_hidden_layers = len(order) if renumbers else BLOCKS
        for index, block in enumerate(model.model.layers if renumbers else ()):
            block.self_attn.layer_idx = index

    return change


def replicated(model):
    peft.get_peft_model(model, peft.LoraConfig(layer_replication=[(0, 2), (1, 3)], init_lora_weights=False)).eval()


def swapped_attention(model):
    first, _, last = model.model.layers
    first.self_attn, last.self_attn = last.self_attn, first.self_attn


ARRANGEMENTS = {
    "layer_replication": (replicated, "logits"),
    "dropped": (arranged([0, 2]), "logits"),
    "reordered": (arranged([2, 0, 1]), "logits"),
    "dropped, with the old numbers": (arranged([0, 2], renumbers=False), "hidden"),
    "reordered, with the old numbers": (arranged([2, 0, 1], renumbers=False), "hidden"),
    "swapped attention": (swapped_attention, "hidden"),
}


@pytest.mark.parametrize("name", ARRANGEMENTS)
def test_blocks_may_be_dropped_repeated_and_reordered(name):
    change, output = ARRANGEMENTS[name]
    assert set(assert_follows("llama", change)) == {output}


def test_a_weight_that_is_a_plain_attribute_may_be_replaced():
    ours, theirs = fused("llama", **LARGE), plain("llama", **LARGE)
    for seed in range(3):
        for model in (ours, theirs):
            layer = model.model.layers[1].mlp.up_proj
            del layer.weight
            layer.weight = 0.1 * torch.randn(4096, 72, generator=torch.Generator().manual_seed(seed))
        with native_calls() as calls:
            assert_same([scores(ours)], scores(theirs), 1e-4)
        assert calls == ["logits"] * 4


def test_a_step_that_is_not_checked_never_reads_freed_memory():
    model = fused("llama", **LARGE)
    expected = logits(model)
    model._decoder.settings.is_frozen = True
    weight = model.model.layers[1].mlp.up_proj.weight
    weight.data = weight.data.clone()
    with pytest.raises(RuntimeError, match="A weight was replaced"):
        logits(model)
    model._decoder.settings.is_frozen = False
    assert torch.equal(logits(model), expected)


@pytest.mark.parametrize("model_type", ["gpt2", "mixtral"])
def test_casting_a_model_that_has_decoded_frees_its_old_weights(model_type):
    model = fused(model_type, weights="int8")
    generated(model)
    storages = [weakref.ref(parameter.untyped_storage()) for parameter in model.parameters()]
    model.bfloat16()
    gc.collect()
    assert not any(storage() is not None for storage in storages)


def with_other_heads(model):
    attention = model.model.layers[1].self_attn
    attention.q_proj.weight = nn.Parameter(attention.q_proj.weight[:36])
    attention.q_proj.bias = None
    attention.o_proj.weight = nn.Parameter(attention.o_proj.weight[:, :36].clone())
    attention.num_key_value_groups = 1


def with_other_attention(model):
    config = copy.deepcopy(model.config)
    config.update({"num_attention_heads": 6, "num_key_value_heads": 6})
    block = model.model.layers[1]
    block.self_attn = transformers.models.llama.modeling_llama.LlamaAttention(config, 1).eval()


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


def setting(path, value):
    owner, _, name = path.rpartition(".")
    return lambda model: setattr(model.get_submodule(owner), name, value)


def configured(**values):
    return lambda model: model.config.update(values)


OTHER_CHANGES = {
    "a switch of a block": ("gpt_neox", setting("gpt_neox.layers.1.use_parallel_residual", False)),
    "a cap that was None": ("olmo", configured(clip_qkv=0.3)),
    "a scale that is a tensor": ("llama", setting("model.layers.1.self_attn.scaling", torch.tensor(2.0))),
    "an activation's function": ("gpt_neox", setting("gpt_neox.layers.1.mlp.act.act", torch.sin)),
    "an expert's gate": ("mixtral", setting("model.layers.1.mlp.experts._apply_gate", lambda x: x[..., :44].sin())),
    "an option of the embedding": ("llama", setting("model.embed_tokens.max_norm", 0.5)),
    "a switch of the mask": ("gemma3_text", configured(use_bidirectional_attention=True)),
    "a model that is no longer causal": ("llama", configured(is_causal=False)),
    "pruned heads": ("llama", with_other_heads),
    "another attention": ("llama", with_other_attention),
    "a parametrized norm": (
        "llama",
        lambda model: nn.utils.parametrize.register_parametrization(model.model.norm, "weight", Doubled()),
    ),
    "a list in the config": ("gemma3_text", lambda model: model.config.layer_types.__setitem__(0, "full_attention")),
}


@pytest.mark.parametrize("name", OTHER_CHANGES)
def test_a_change_that_the_formula_does_not_cover_takes_effect(name):
    assert_follows(*OTHER_CHANGES[name])


@pytest.mark.parametrize("in_place", [False, True])
def test_a_modules_own_causal_mask_may_change(in_place):
    ours, theirs = families.pair("gpt_neo")
    before = families.generated_logits(ours)
    for model in (ours, theirs):
        attention = model.transformer.h[0].attn.attention
        attention.bias = attention.bias.triu_(-1) if in_place else attention.bias.triu(-1)
    assert_same([families.generated_logits(ours)], expected := families.generated_logits(theirs))
    assert relative_error(before, expected) > 1e-3


def test_a_changed_switch_is_named_and_fusing_again_brings_the_step_back(launches):
    ours, theirs = fused("gpt_neox"), plain("gpt_neox", use_parallel_residual=False)
    for block in ours.gpt_neox.layers:
        block.use_parallel_residual = False
    with pytest.warns(UserWarning, match=r"has had its use_parallel_residual changed since fuse\(\)"):
        logits(ours, steps=1)
    with native_calls() as calls:
        assert_same([logits(ours.fuse())], logits(theirs))
    assert calls == ["logits"] * 6


class Meddler(transformers.generation.BaseStreamer, transformers.StoppingCriteria):
    def __init__(self, change):
        self.change = change

    def put(self, value):
        self.change()

    def end(self):
        pass

    def __call__(self, input_ids, scores, **kwargs):
        self.change()
        return torch.zeros(len(input_ids), dtype=torch.bool)


_GLOBAL = {}


def through_global(attention):
    _GLOBAL["attention"] = attention
    return lambda: setattr(_GLOBAL["attention"], "scaling", -3 * _GLOBAL["attention"].scaling)


def through_memory(attention):
    weight = attention.o_proj.weight
    return lambda: setattr(weight, "data", -3 * weight.data)


@pytest.mark.parametrize("argument", ["streamer", "stopping_criteria"])
@pytest.mark.parametrize("way", [through_global, through_memory])
def test_code_that_runs_between_two_tokens_may_change_the_model(way, argument):
    def tokens(model):
        meddler = Meddler(way(model.model.layers[0].self_attn))
        return generated(model, **{argument: meddler if argument == "streamer" else [meddler]})

    with native_calls() as calls:
        assert torch.equal(tokens(fused("llama")), tokens(plain("llama")))
    assert len(calls) == 4


def test_a_streamer_that_has_no_way_to_the_model_keeps_the_fastest_loop():
    seen = [torch.ones(1)]
    with native_calls() as calls:
        generated(fused("llama"), streamer=Meddler(lambda: seen.append(torch.ones(1))))
    assert calls == ["tokens"] * 4 and len(seen) == 7


def other_values(value):
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [value + 1, value // 2]
    if isinstance(value, float):
        return [0.5 * value + 0.25, None]
    return [2, 0.3, True] if value is None else []


@torch.no_grad()
def prompt_and_token(model):
    return model(**models.tokens(2, side="left")).logits[:, -1], logits(model, rows=2, steps=1)


WALKED = ["gpt_neox", "llama", "gemma2", "gemma3_text", "granite", "gpt2", "gptj", "qwen2_moe", "cohere", "smollm3"]


@pytest.mark.slow
@pytest.mark.parametrize("model_type", WALKED)
def test_each_attribute_of_each_module_and_of_the_config(model_type):
    ours, theirs = fused(model_type), plain(model_type)
    paths = [path for path, _ in theirs.named_modules() if ".0" not in path and ".2" not in path]
    owners = [(ours.config, theirs.config), *((ours.get_submodule(path), theirs.get_submodule(path)) for path in paths)]
    before = prompt_and_token(theirs)
    effective = 0
    for pair in owners:
        for name, old in [item for item in vars(pair[1]).items() if item[0] != "training" and item[0][0] != "_"]:
            for new in other_values(old):
                vars(pair[1])[name] = new
                try:
                    expected = prompt_and_token(theirs)
                except Exception:  # transformers does not run with this value
                    expected = None
                if expected is not None and all(tensor.isfinite().all() for tensor in expected):
                    vars(pair[0])[name] = new
                    where = f"{type(pair[1]).__name__}.{name} = {new}"
                    assert_same([prompt_and_token(ours)], expected, 1e-4, where)
                    effective += not all(map(torch.equal, before, expected))
                for owner in pair:
                    vars(owner)[name] = old
    assert effective > 3


def test_the_step_is_made_once_for_a_model_that_does_not_change():
    model = peft.get_peft_model(fused("qwen3_moe", weights="int8"), peft.LoraConfig(target_modules=["q_proj"])).eval()
    generated(model)
    with mock.patch("oslo.decoding.step.Watch", side_effect=AssertionError), native_calls() as calls:
        generated(model, output_scores=True)
        generated(model)
    assert calls == ["logits"] * 4 + ["tokens"] * 4


def test_micro_batches_share_a_cast_only_until_its_weight_is_written_to():
    weight = torch.ones(2, 2)
    with sharing_casts({}):
        first, second = (cast_weight(weight, torch.bfloat16) for _ in range(2))
        assert first.data_ptr() == second.data_ptr() and cast_weight(weight.mul_(2), torch.bfloat16).eq(2).all()
