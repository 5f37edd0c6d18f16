"""A config that the sweep has not seen proves itself when it loads."""

import contextlib
import os
import random
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
import transformers

import oslo
from oslo import families
from oslo.families import harness, verified
from oslo.families.config_fields import switches_of
from oslo.families.shrink import shrink
from oslo.mixers.attention.fused import FusedAttention
from oslo.modeling import trial
from oslo.modeling.mixin import ParallelMixin
from oslo.runtime import context_probe
from oslo.verification.defaults import default_config
from tests.support import models
from tests.support.compare import check, error_from, gradients
from tests.support.models import Layout

NAME = "LlamaForCausalLM"
# Its layer is packed head by head.
WRONG = oslo.Family(("gpt_neox",), attention=oslo.Attention("attention", oslo.Packed("query_key_value"), "dense"))


@contextlib.contextmanager
def checking(cache, skip="0"):
    """Yields the mock of the trial, to count its runs. Any warning is an error."""
    with (
        mock.patch.dict(os.environ, OSLO_CACHE=str(cache), OSLO_SKIP_CHECK=skip),
        mock.patch.dict(families.registered),
        mock.patch.dict(harness._answers, clear=True),
        mock.patch.object(trial, "observe", wraps=trial.observe) as observe,
        warnings.catch_warnings(action="error"),
    ):
        yield observe


def tiny(key, **switches):
    torch.manual_seed(0)
    return models.randomized(oslo.AutoModelForCausalLM.from_config(shrink(default_config(key, **switches))))


def next_random_numbers():
    return random.random(), np.random.rand(), torch.rand(()).item()


def loaded_twice(cache, layout):
    """For each time: whether a trial ran, and the random numbers that follow."""
    found = []
    for _ in range(2):
        model = tiny("llama", mlp_bias=True)
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(1)
        with checking(cache) as observe, torch.no_grad(), torch.autocast("cpu"):
            oslo.parallelize(model, **layout.arguments).fuse()
        found.append((observe.called, next_random_numbers()))
    return found


@pytest.mark.parametrize(
    "layout", [Layout(1, 1), Layout(2, 1, 2, sequence=True), Layout(2, 2, schedule="interleaved")], ids=str
)
def test_a_right_config_is_checked_once_in_silence_and_draws_no_random_number(ranks, tmp_path, layout):
    for (first_ran, first_numbers), (second_ran, second_numbers) in ranks.run(
        layout.size, loaded_twice, tmp_path, layout
    ):
        assert first_ran and not second_ran and first_numbers == second_numbers


def wrongly_described(cache, how, skip="0"):
    config = shrink(default_config("gpt_neox"))
    loaders = {
        "config": lambda **layout: oslo.GPTNeoXForCausalLM.from_config_with_parallel(config, **layout),
        "folder": lambda **layout: oslo.AutoModel.from_pretrained_with_parallel(cache / "model", **layout),
        "memory": lambda **layout: oslo.parallelize(transformers.GPTNeoXForTokenClassification(config), **layout),
    }
    with checking(cache, skip) as observe:
        oslo.register_family(WRONG)
        return error_from(loaders[how], tensor_parallel_size=2), observe.called


@pytest.mark.parametrize("how", ["config", "folder", "memory"])
def test_a_wrong_one_is_refused_on_every_rank_and_remembered_unless_the_check_is_skipped(ranks, tmp_path, how):
    shrink(default_config("gpt_neox")).save_pretrained(tmp_path / "model")  # no weights are read first
    for should_run in (True, False):
        for error, has_run in ranks.run(2, wrongly_described, tmp_path, how):
            assert "differ from plain transformers" in error and "OSLO_SKIP_CHECK=1" in error and has_run == should_run
    assert ranks.run(2, wrongly_described, tmp_path, "config", "1") == [("no error", False)] * 2


def test_a_config_that_the_kernels_get_wrong_is_refused_by_fuse(tmp_path):
    wrong_scale = mock.patch.object(FusedAttention, "score_scale", lambda self: 9.0)
    refusal = pytest.raises(ValueError, match="llama model cannot be fused: in a tiny model")
    with checking(tmp_path), wrong_scale, refusal:
        tiny("llama", mlp_bias=True).fuse()


def test_a_model_with_a_tower_is_checked_with_images_too(tmp_path):
    config = shrink(default_config("llava" + verified.IMAGE_TEXT, projector_hidden_act="silu"))
    model = oslo.AutoModelForImageTextToText.from_config(config)
    fuse = ParallelMixin.fuse

    def spoil_the_projector(self):
        self.model.multi_modal_projector.act = torch.nn.Tanh()
        return fuse(self)

    refusal = pytest.raises(ValueError, match="in a tiny model with the same config, the loss with images, logits with")
    with checking(tmp_path), mock.patch.object(ParallelMixin, "fuse", spoil_the_projector), refusal:
        model.fuse()


def test_a_damaged_verdict_or_a_cache_that_cannot_be_written_costs_only_another_check(tmp_path):
    with checking(tmp_path):
        tiny("llama", mlp_bias=True).fuse()
    (stored,) = tmp_path.rglob("*.json")
    stored.write_text('{"unfused')
    for cache in (tmp_path, stored):
        with checking(cache) as observe:
            tiny("llama", mlp_bias=True).fuse()
        assert observe.called


def test_the_sweep_is_trusted_for_its_own_switches_and_release_of_transformers(tmp_path):
    with checking(tmp_path) as observe:
        with mock.patch.dict(verified.versions(), transformers=transformers.__version__):
            tiny("qwen3").fuse()
        assert not observe.called
        with mock.patch.dict(verified.versions(), transformers="5.0.0"):
            tiny("qwen3").fuse()
        assert observe.called


def test_switches_leave_out_sizes_rates_and_names():
    usual = switches_of(transformers.LlamaConfig())
    same = {"hidden_size": 2048, "head_dim": 64, "attention_dropout": 0.1, "eos_token_id": [5, 6], "rms_norm_eps": 1e-5}
    assert switches_of(transformers.LlamaConfig(**same)) == usual
    for switch in ({"num_key_value_heads": 8}, {"hidden_act": "gelu"}, {"mlp_bias": True}, {"unknown": 3}):
        assert switches_of(transformers.LlamaConfig(**switch)) != usual


def without_a_tiny_form(layout, folder):
    """Its rows are too short for the check's."""

    def load():
        model = models.drop_in("GPT2LMHeadModel", n_positions=4)
        return oslo.parallelize(model, **layout.arguments) if layout else model.fuse()

    with checking(folder):
        error = error_from(load)
        with mock.patch.dict(os.environ, OSLO_SKIP_CHECK="1"):
            return error, error_from(load)


@pytest.mark.parametrize("layout", [None, Layout(2, 1)], ids=["fused", "sharded"])
def test_a_config_that_cannot_be_checked_is_refused_unless_the_check_is_skipped(ranks, tmp_path, layout):
    for checked, skipped in ranks.run(2, without_a_tiny_form, layout, tmp_path):
        assert "cannot verify this gpt2 config" in checked and "OSLO_SKIP_CHECK=1" in checked
        assert skipped == "no error"


def pack(model):
    return model(input_ids=torch.arange(3, 9)[None], position_ids=torch.arange(6)[None] % 3)


def check_context_ranks(model):
    context_probe.check_context(families.anatomy_of(model), 2, 1)


@pytest.mark.parametrize("use", [pack, check_context_ranks])
def test_so_are_packing_and_context_ranks_unless_the_sweep_passed_those_very_switches(tmp_path, use):
    unseen, swept = tiny("qwen3", attention_bias=True).fuse(), tiny("qwen3").fuse()
    with mock.patch("oslo.families.tiny.tiny_config", side_effect=ValueError("it has unknown sizes")):
        with checking(tmp_path):
            with pytest.raises(ValueError, match=r"cannot check that.*it has unknown sizes.*OSLO_SKIP_CHECK=1"):
                use(unseen)
            use(swept)
        with checking(tmp_path, skip="1"):
            use(unseen)


def recorded_as(key, entry):
    """Has the sweep fail a type in every way, or with None, leave it out."""
    results = {name: found for name, found in verified.results().items() if name != key}
    return mock.patch.object(verified, "results", return_value=results | ({key: entry} if entry else {}))


FAILED = {"switches": "others", "refused": dict.fromkeys(verified.FEATURES, "it fails"), "isolates documents": False}


def used_in_every_way(cache, entry):
    with checking(cache) as observe, recorded_as("llama", entry):
        oslo.parallelize(tiny("llama"), context_parallel_size=2)
        pack(tiny("llama").fuse())
    return observe.called


@pytest.mark.parametrize("entry", [FAILED, None], ids=["failed", "absent"])
def test_a_right_config_runs_whatever_the_sweep_says_of_its_type(ranks, tmp_path, entry):
    assert all(ranks.run(2, used_in_every_way, tmp_path, entry))


def with_other_switches(cache, key, layout):
    with checking(cache):
        return error_from(oslo.parallelize, tiny(key, another_switch=True), **layout)


@pytest.mark.parametrize(
    ("key", "layout", "words"),
    [
        ("reformer", {"pipeline_parallel_size": 2}, "a step fails with AttributeError"),
        ("mamba", {"tensor_parallel_size": 2, "split_recurrent_layers": False}, "divide little of this"),  # a warning
    ],
    ids=["fails on a stub", "right but hardly divided"],
)
def test_another_config_of_a_type_that_failed_is_told_its_own_fault(ranks, tmp_path, key, layout, words):
    for error in ranks.run(2, with_other_switches, tmp_path, key, layout):
        assert words in error and "in a tiny model with the same config" in error


@pytest.mark.parametrize("skip", ["0", "1"])
def test_a_switch_that_lets_packed_documents_see_each_other_is_refused(tmp_path, skip):
    leaky, tight = tiny("llama", is_causal=False).fuse(), tiny("llama", mlp_bias=True).fuse()
    with checking(tmp_path, skip):
        with pytest.raises(ValueError, match="lets packed documents see each other"):
            pack(leaky)
        assert pack(tight).logits.shape[:2] == (1, 6)


def with_a_norm_for_each_head(key, layout):
    model = tiny(key, qk_layernorm=True, num_key_value_heads=8)
    output = (oslo.parallelize(model, **layout.arguments) if layout else model).eval()(**models.labelled(NAME))
    output.loss.backward()
    return output.logits.detach(), gradients(model)


def test_a_norm_for_each_head_is_not_taken_for_a_shared_one(ranks):
    check(ranks, Layout(2, 1), with_a_norm_for_each_head, "stablelm")
