"""Hybrids, sinks, soft caps, wide heads and experts on packed rows, at sizes that a GPU's fast kernels take."""

import os
import warnings
from unittest import mock

import pytest
import torch
import transformers

import oslo
from oslo.modeling import proof
from oslo.verification.check import Subject, class_for
from oslo.verification.published import CHECKPOINTS
from tests.gpu.support import MARKS, TOLERANCE, run, with_replays
from tests.mixers import hybrids
from tests.support import models
from tests.support.compare import Slices, gradients
from tests.support.kernels import DEVICE
from tests.support.models import Layout

pytestmark = MARKS
ALONE, TENSOR = Layout(1, 1), Layout(2, 1)
_COMMON = {"vocab_size": models.VOCABULARY, "pad_token_id": 0, "hidden_size": 32, "intermediate_size": 32}
_COMMON |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "num_hidden_layers": 2}
_WINDOW = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"], "rms_norm_eps": 0.01}
_DELTA = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}
CONFIGS = {
    "qwen3_5_text": _HYBRID | _DELTA,
    "nemotron_h": _HYBRID | {"mamba_num_heads": 4, "mamba_head_dim": 64, "n_groups": 2, "ssm_state_size": 64},
    "gpt_oss": _WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 4},  # all, since rounding would choose others
    "gemma2": _WINDOW | {"attn_logit_softcapping": 2.0, "attn_implementation": "eager"},
    "gemma4_text": _WINDOW | {"global_head_dim": 512, "hidden_size_per_layer_input": 0},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 32},
}


def plain(model_type):
    config = transformers.AutoConfig.for_model(model_type, **_COMMON | CONFIGS[model_type])
    model = models.randomized(transformers.AutoModelForCausalLM.from_config(config))
    with torch.no_grad():  # or the wide heads would magnify rounding
        model.get_input_embeddings().weight.mul_(6)
        for name, parameter in model.named_parameters():
            if "q_norm" in name:
                parameter.mul_(0.05)
    return model.train()


def in_dtype(model, dtype):
    for parameter in model.parameters():  # the rotary frequencies stay in fp32, as in a loaded model
        parameter.data = parameter.data.to(dtype)
    return model


def reference(model_type, dtype):
    """Each document alone, on the CPU."""
    model = in_dtype(plain(model_type), dtype)
    hybrids.reference_loss(model, hybrids.batch(is_packed=True)).backward()
    return {name: parameter.grad.double() for name, parameter in model.named_parameters()}


def packed_step(model_type, layout, dtype):
    model = oslo.parallelize(in_dtype(plain(model_type), dtype), **layout.arguments).fuse()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Fused modules are using PyTorch")
        warnings.filterwarnings("ignore", ".* multiplies fp32 in TF32")
        model(**hybrids.batch(is_packed=True)).loss.backward()
    return gradients(model)


def distance(found: Slices, truth):
    parts = [value - shard.take(truth[name], torch.empty(value.shape)) for name, (shard, value) in found.values.items()]
    return torch.cat([part.flatten() for part in parts]).norm()


@pytest.mark.parametrize("model_type", CONFIGS)
@pytest.mark.parametrize(
    ("layout", "dtype"), [(ALONE, torch.float32), (ALONE, torch.bfloat16), (TENSOR, torch.bfloat16)], ids=str
)
def test_a_packed_step_has_the_gradients_of_each_document_alone(ranks, model_type, layout, dtype):
    truth = reference(model_type, torch.float32)
    if dtype == torch.float32:
        allowed = TOLERANCE * torch.cat([one.flatten() for one in truth.values()]).norm()
    else:
        eager = reference(model_type, dtype)
        allowed = 2 * torch.cat([(eager[name] - truth[name]).flatten() for name in truth]).norm()
    for found in run(ranks, layout, packed_step, model_type, layout, dtype):
        assert distance(found, truth) < allowed


def decoded_logits(model_type, is_fused, dtype):
    """Of each step of a given answer. Fused, it is long enough for graphs."""
    model = in_dtype(plain(model_type), dtype).eval()
    model = oslo.parallelize(model).fuse() if is_fused else model
    logits = []

    def follow(processors, ids, scores):
        logits.append(scores.cpu())
        return torch.zeros_like(scores).index_fill(1, torch.tensor([ids.shape[1]], device=scores.device), 1)

    with mock.patch.object(transformers.LogitsProcessorList, "__call__", follow):
        model.generate(**models.tokens(3, 20, side="left"), max_new_tokens=17, eos_token_id=None, suppress_tokens=[1])
    return torch.stack(logits)


@pytest.mark.parametrize("model_type", CONFIGS)
def test_generate_in_bf16_replays_graphs_and_stays_near_fp32(ranks, model_type):
    truth, eager = (decoded_logits(model_type, False, dtype) for dtype in (torch.float32, torch.bfloat16))
    ((ours, has_graphs),) = run(ranks, ALONE, with_replays, decoded_logits, model_type, True, torch.bfloat16)
    assert (ours - truth).norm() < 2 * (eager - truth).norm()
    assert has_graphs == (DEVICE == "cuda")


def checks_at_loading(model_type, layout, changes):
    """The sweep has not seen these switches."""
    config = transformers.AutoConfig.for_model(model_type, **_COMMON | CONFIGS.get(model_type, {}) | changes)
    with (
        mock.patch.dict(os.environ, OSLO_SKIP_CHECK="0"),
        mock.patch.object(proof.trial, "results_of", wraps=proof.trial.results_of) as trials,
    ):
        model = oslo.AutoModelForCausalLM.from_config_with_parallel(config, **layout.arguments).fuse()
    model(**models.tokens())
    return {call.args[1].type for call in trials.call_args_list}


@pytest.mark.parametrize(
    ("model_type", "layout", "changes"),
    [("llama", TENSOR, {"hidden_act": "gelu"}), ("qwen3_5_text", ALONE, {})],
    ids=["llama", "hybrid"],
)
def test_a_config_that_the_sweep_has_not_seen_is_checked_on_the_device(ranks, model_type, layout, changes):
    changes = changes | {"attention_bias": True}
    assert run(ranks, layout, checks_at_loading, model_type, layout, changes) == [{DEVICE}] * layout.size


@pytest.mark.parametrize("name", ["Qwen/Qwen3.5-35B-A3B", "Qwen/Qwen3-VL-8B-Instruct", "google/gemma-4-26B-A4B"])
def test_oslo_check_passes_with_images(ranks, name):
    config = CHECKPOINTS[name].config()
    with Subject.of(class_for(config, with_images=True), config) as subject:
        comparisons = subject.compare(ranks.pool(1), (False, True))
    assert not any(one.faults for one in comparisons), str([one.differences for one in comparisons])
