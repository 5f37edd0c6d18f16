"""int8 weights give what plain transformers gives with weights that are rounded alike."""

import warnings
import weakref

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers

import oslo
from oslo.decoding.int8_only import keep_only_int8
from oslo.kernels.int8 import Int8Weight
from oslo.serving import DeployConfig
from oslo.serving.server import Server
from tests.decoding.support import fused, logits, native_calls, plain, prompts, relative_error
from tests.support import models
from tests.support.kernels import CPU_BUILDS, Recorder, library_of
from tests.support.serving import call, running

pytestmark = pytest.mark.filterwarnings("ignore:Fused modules are using PyTorch")

PROMPT = list(range(3, 43))  # too long to join a decoding call


def rounded(weight):
    """(..., in_features): each 32 are integers up to 127, times a scale that is rounded up to bf16."""
    groups = F.pad(weight, (0, -weight.shape[-1] % 32)).unflatten(-1, (-1, 32))
    scales = groups.abs().amax(-1, keepdim=True) / 127
    scales = ((scales.view(torch.int32) + 0xFFFF) & ~0xFFFF).view(torch.float32)
    return ((groups * (1 / scales)).round() * scales).flatten(-2)[..., : weight.shape[-1]]


@torch.no_grad()
def next_logits(model, rows, change=lambda model: None):
    """Of one token, after a prompt that is read before the change."""
    ids = models.tokens(rows)["input_ids"]
    cache = model(ids[:, :-1]).cache
    change(model)
    return model(ids[:, -1:], cache=cache).logits


def round_weights(model):
    for name, module in model.named_modules():
        if isinstance(module, transformers.Conv1D):
            module.weight.data = rounded(module.weight.T).T
        elif isinstance(module, torch.nn.Linear) and "lora_" not in name:
            module.weight = torch.nn.Parameter(rounded(module.weight))  # which unties the head
        elif name.endswith("experts"):
            for parameter in module.parameters():
                parameter.data = rounded(parameter)


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "qwen3_moe"])
@pytest.mark.parametrize("build", CPU_BUILDS)
def test_the_step_reads_rounded_weights_and_the_prompt_does_not(build, model_type):
    with Recorder(library_of(build)), native_calls() as calls:
        ours = fused(model_type, weights="int8")
        for rows in (1, 70):
            found = next_logits(ours, rows)
            assert relative_error(found, next_logits(plain(model_type), rows, round_weights)) < 3e-4
            assert relative_error(found, next_logits(plain(model_type), rows)) > 3e-3
    assert calls == ["logits"] * 2


@pytest.mark.parametrize("through_data", [False, True])
@torch.no_grad()
def test_the_copies_follow_the_weights(through_data):
    ours, expected = fused("llama", weights="int8"), fused("llama", weights="int8")
    before = logits(ours)
    for model in (ours, expected):
        weight = model.model.layers[1].mlp.down_proj.weight
        weight.data.neg_() if through_data else weight[0].mul_(9)
    assert torch.equal(logits(ours), logits(expected)) and not torch.equal(logits(ours), before)


def all_rounded(model_type, **overrides):
    model = plain(model_type, **overrides)
    table = model.get_input_embeddings()
    round_weights(model)
    table.weight = torch.nn.Parameter(rounded(table.weight))
    return model


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(("model_type", "is_tied"), [("llama", False), ("gpt2", True), ("qwen2_moe", True)])
def test_a_model_may_keep_only_them(model_type, is_tied, mode):
    model = fused(model_type, weights="int8", tie_word_embeddings=is_tied)
    wide = {name: weakref.ref(parameter) for name, parameter in model.named_parameters() if parameter.ndim > 1}
    keep_only_int8(model)
    assert all(name.endswith(("mlp.gate.weight", "wpe.weight")) for name, kept in wide.items() if kept() is not None)
    assert (model.get_input_embeddings().weight is model.get_output_embeddings().weight) == is_tied

    reference = all_rounded(model_type, tie_word_embeddings=is_tied)
    batch = models.tokens(30, 9)
    with mode(), Recorder(), warnings.catch_warnings(action="error"), native_calls() as calls:
        assert relative_error(model(**batch).logits, reference(**batch).logits) < 3e-4
        assert relative_error(logits(model), logits(reference)) < 3e-4
    assert calls == ["logits"] * 6


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_int8_weight_under_torchs_own_operators(mode):
    values, x, bias = torch.randn(70, 45), torch.randn(2, 3, 45), torch.randn(70)
    weight, expected = Int8Weight.of(values, is_transposed=False), F.linear(x, rounded(values), bias)
    with mode(), Recorder():
        with warnings.catch_warnings(action="error"):
            assert relative_error(F.linear(x, weight, bias), expected) < 1e-4
            assert relative_error(F.linear(x, weight) + bias, expected) < 1e-4
        with pytest.warns(UserWarning, match="no kernel for int8 weights"):
            assert torch.equal(weight[3:], rounded(values)[3:])
        with pytest.raises(ValueError, match="cannot be changed"):
            weight.zero_()
        with pytest.raises(IndexError, match="outside the embedding table"):
            F.embedding(torch.tensor([70]), weight)
        with pytest.raises(ValueError, match="an input of this width"):
            F.linear(x[..., 1:], weight)


def test_the_choice_outlasts_an_adapter_and_ends_with_unfuse():
    model = fused("llama", weights="int8")
    expected = logits(model)
    adapted = oslo.get_peft_model(model, peft.LoraConfig()).eval()  # which adds zero so far
    assert relative_error(logits(adapted), expected) < 3e-4
    exact = logits(plain("llama"))
    assert relative_error(logits(adapted.unfuse().fuse()), exact) < 1e-5
    assert relative_error(logits(adapted.fuse(weights="int8")), expected) < 3e-4 < relative_error(exact, expected) / 10


def test_a_weight_that_is_not_finite_shows():
    model = fused("llama", weights="int8")
    found = next_logits(model, 1, lambda model: model.model.layers[0].mlp.up_proj.weight[3, 5].fill_(torch.nan))
    assert found.isnan().all()


def test_a_call_that_cannot_use_them_says_so():
    with Recorder(), pytest.warns(UserWarning, match="without the int8 weights, since the cache is a StaticCache"):
        fused("llama", weights="int8").generate(**prompts(), max_new_tokens=2, cache_implementation="static")


def log_probs(model):
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    return torch.cat(model.generate(torch.tensor([PROMPT]), **options).logits).log_softmax(-1).amax(-1)


def served_log_probs(server, name):
    asked = {"model": name, "prompt": PROMPT, "max_tokens": 4, "logprobs": 1, "temperature": 0}
    return torch.tensor(call(server.url, "completions", asked)[1]["choices"][0]["logprobs"]["token_logprobs"])


@pytest.mark.slow
def test_the_server_holds_only_them(tmp_path):
    transformers.AutoTokenizer.from_pretrained("openai-community/gpt2").save_pretrained(tmp_path)
    plain("llama").save_pretrained(tmp_path)
    with running(DeployConfig(model=tmp_path, weights="int8", port=0)) as server:
        found = served_log_probs(server, str(tmp_path))
    assert relative_error(found, log_probs(all_rounded("llama"))) < 3e-4
    assert relative_error(found, log_probs(plain("llama"))) > 3e-4
    with pytest.raises(ValueError, match="is for the fused decoding step"):
        Server(DeployConfig(model=tmp_path, weights="int8", fuse=False, port=0)).load()


@pytest.mark.slow
def test_the_server_keeps_experts_and_adapters_on_tensor_ranks(tmp_path):
    sizes = {"head_dim": 32, "num_key_value_heads": 2, "moe_intermediate_size": 64}  # so that no cut divides a group
    transformers.AutoTokenizer.from_pretrained("openai-community/gpt2").save_pretrained(tmp_path / "base")
    plain("qwen3_moe", **sizes).save_pretrained(tmp_path / "base")
    lora = peft.LoraConfig(r=3, target_modules=["q_proj", "o_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(all_rounded("qwen3_moe", **sizes), lora).eval()
    tuned.save_pretrained(tmp_path / "tuned")

    options = {"name": "base", "adapters": {"tuned": tmp_path / "tuned"}, "tensor_parallel_size": 2}
    with running(DeployConfig(model=tmp_path / "base", weights="int8", port=0, **options)) as server:
        assert relative_error(served_log_probs(server, "tuned"), log_probs(tuned)) < 3e-4
        assert relative_error(served_log_probs(server, "base"), log_probs(all_rounded("qwen3_moe", **sizes))) < 3e-4


def test_refusals():
    with pytest.raises(ValueError, match="weights must be \"int8\" or None, not 'int4'"):
        fused("llama", weights="int4")
    with pytest.raises(ValueError, match="not a decoder-only language model"):
        models.drop_in("GPT2ForSequenceClassification").fuse(weights="int8")
    with pytest.raises(ValueError, match=r"cannot take.*this weight"):
        plain("llama", oslo.AutoModelForCausalLM).half().fuse(weights="int8")
