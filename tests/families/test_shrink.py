"""A tiny model keeps each switch of its config alive, and takes images if it has a tower."""

import pytest
import torch
import transformers

from oslo.compat.transformers_private import build_on_meta
from oslo.families import tiny, tiny_images, verified
from oslo.families.shrink import shrink
from oslo.verification.check import class_for
from oslo.verification.defaults import default_config
from oslo.verification.published import CHECKPOINTS
from tests.support.tiers import slow_except


def text_of(name, **sizes):
    return shrink(CHECKPOINTS[name].config(), **sizes).get_text_config()


@pytest.mark.parametrize("blocks", [2, 4, 8])
def test_late_blocks_of_each_kind_still_read_the_keys_of_early_ones(blocks):
    text = text_of("google/gemma-4-E2B-it", blocks=blocks)
    pairs = set(zip(text.layer_types, text.kv_sharing_modes, strict=True))
    assert pairs >= {(kind, mode) for kind in ("sliding_attention", "full_attention") for mode in ("store", "reuse")}


def test_global_heads_stay_wider_and_fewer():
    text = text_of("google/gemma-4-31B-it")
    first, last = text.per_layer_config[0], text.per_layer_config[text.num_hidden_layers - 1]
    assert last.head_dim > first.head_dim and last.num_key_value_heads < first.num_key_value_heads


def test_each_kind_of_block_stays():
    assert set(text_of("zai-org/GLM-5.2").indexer_types) == {"full", "shared"}
    assert len(set(text_of("deepseek-ai/DeepSeek-V4-Flash").layer_types)) == 3
    assert len(text_of("Qwen/Qwen3.8-Flash-Next").ple_layer_ids) == 1


@pytest.mark.parametrize(
    ("name", "field"),
    [
        ("zai-org/GLM-5.2", "index_topk"),
        ("zai-org/GLM-5.3-Flash", "index_topk"),
        ("deepseek-ai/DeepSeek-V4-Flash", "index_topk"),
        ("Qwen/Qwen3.8-Flash-Next", "indexer_budget"),
    ],
)
def test_an_indexer_leaves_keys_out(name, field):
    def logits(**fields):
        config = shrink(CHECKPOINTS[name].config())
        config.get_text_config().update(fields)
        model = tiny.random_model(class_for(config, with_images=True), config)
        return model(**tiny.padded_tokens(model, "right")).logits[0]

    assert not torch.allclose(logits(), logits(**{field: 64}), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("Qwen/Qwen3.5-35B-A3B", 35.1),
        ("google/gemma-4-31B-it", 31.3),
        ("nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", 31.6),
        ("openai/gpt-oss-20b", 20.9),
        ("meta-llama/Llama-3.1-8B", 8.0),
    ],
)
def test_a_published_config_has_its_real_size(name, billions):
    config = CHECKPOINTS[name].config()
    parameters = build_on_meta(class_for(config, with_images=True), config).num_parameters()
    assert parameters / 1e9 == pytest.approx(billions, abs=0.1)


@pytest.mark.parametrize(
    "model_type", slow_except(["smolvlm", "qwen2_vl"], ["smolvlm", "qwen2_vl", "gemma4", "mistral3"])
)
def test_the_images_of_a_batch_reach_only_their_own_rows(model_type):
    config = default_config(model_type + verified.IMAGE_TEXT)
    cls = class_for(config, with_images=True)
    model = tiny.random_model(cls, tiny.tiny_config(cls, config)).eval()
    batch = tiny_images.labelled_batch(model)
    change = model(**batch).logits - model(**batch | {"pixel_values": -batch["pixel_values"]}).logits
    assert (change.abs().amax((1, 2)) > 1e-4).tolist() == [True, False, True]


@pytest.mark.parametrize(("width", "heads"), [(36, 6), (20, 5)])
def test_a_narrow_model_keeps_heads_that_rope_can_rotate(width, heads):
    config = transformers.Qwen2Config(hidden_size=width, num_attention_heads=heads, num_key_value_heads=heads)
    model = transformers.Qwen2ForCausalLM(shrink(config))
    assert model(torch.arange(9)[None]).logits.isfinite().all()
