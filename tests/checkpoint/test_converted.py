"""Checkpoints whose tensors are not simply the model's parameters."""

import torch
import transformers
from safetensors.torch import load_file, save_file

import oslo
from oslo.families.shrink import shrink
from oslo.verification.defaults import default_config
from tests.support import models
from tests.support.compare import assert_same, check, error_from, weights
from tests.support.models import Layout, write_checkpoint


def write(name, key, folder):
    write_checkpoint(getattr(transformers, name), shrink(default_config(key)), folder)


def load(name, layout, folder, **options):
    if layout is None:
        return getattr(transformers, name).from_pretrained(folder, **options)
    return getattr(oslo, name).from_pretrained_with_parallel(folder, **layout.arguments, **options)


def loaded_weights(name, layout, folder, **options):
    return weights(load(name, layout, folder, **options))


def test_a_missing_expert_is_named_on_every_rank(ranks, tmp_path):
    write("MixtralForCausalLM", "mixtral", tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    del stored["model.layers.3.block_sparse_moe.experts.2.w1.weight"]
    save_file(stored, tmp_path / "model.safetensors")
    errors = ranks.run(2, error_from, load, "MixtralForCausalLM", Layout(1, 2), tmp_path)
    assert all("layers.3.mlp.experts.gate_up_proj" in error for error in errors), errors


def test_weights_that_transformers_keeps_in_fp32_stay_so(ranks, tmp_path):
    write("T5ForConditionalGeneration", "t5 (encoder-decoder)", tmp_path)
    check(ranks, Layout(2, 1), loaded_weights, "T5ForConditionalGeneration", tmp_path, dtype=torch.float16)


def logits_after_resharding(name, layout, folder):
    model = load(name, layout, folder)
    if layout:
        model.save_pretrained_with_parallel(folder / "split")
        model = load(name, Layout(4, 1), folder / "split")
    biases = {key: value for key, value in model.state_dict().items() if key.endswith("e_score_correction_bias")}
    assert biases and all(bias.any() for bias in biases.values())
    return biases, model(**models.tokens(side="right")).logits.detach()


def test_a_routers_stored_bias_survives_a_split_checkpoint(ranks, tmp_path):
    write("DeepseekV3ForCausalLM", "deepseek_v3", tmp_path)
    check(ranks, Layout(2, 2), logits_after_resharding, "DeepseekV3ForCausalLM", tmp_path)


def test_the_language_model_of_a_multimodal_checkpoint_loads(ranks, tmp_path):
    config = shrink(transformers.Qwen3_5Config(vision_config={"depth": 1, "out_hidden_size": 64}))
    write_checkpoint(transformers.Qwen3_5ForConditionalGeneration, config, tmp_path)
    expected = loaded_weights("AutoModelForCausalLM", None, tmp_path)
    assert_same(ranks.run(4, loaded_weights, "AutoModelForCausalLM", Layout(2, 2), tmp_path), expected, tolerance=0)
