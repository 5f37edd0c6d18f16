"""The families that are supported by name, through the check that `make sweep` runs on all."""

import pytest
import transformers

from oslo.families import verified
from oslo.modeling.trial import MOST_SHARE
from oslo.verification.check import Subject, class_for
from oslo.verification.defaults import default_config
from tests.support.models import Layout
from tests.support.tiers import slow_except

DENSE = (
    "gpt_neox codegen opt bloom falcon gpt_bigcode mistral qwen2 qwen3 gemma2 gemma3_text phi phi3 glm granite olmo2"
)
NAMED = [*DENSE.split(), "ernie4_5", "mixtral", "qwen3_moe", "bert", "roberta", "vit", "oslo_baichuan2"]
ENCODER_DECODERS = ["t5 (encoder-decoder)", "bart (encoder-decoder)"]


def compare(ranks, key, layout, **overrides):
    config = default_config(key)
    if overrides:
        config = type(config).from_dict(config.to_dict() | overrides)
    with Subject.of(class_for(config), config) as subject:
        unfused, fused = subject.compare(ranks.pool(layout.size), (False, True), **layout.arguments)
    assert not unfused.faults and not fused.faults, (unfused.differences, fused.differences)
    assert {"activation_backward", "norm_backward"} <= fused.kernels and not unfused.kernels
    return unfused


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("key", slow_except(["gpt_neox", "gemma3_text", "qwen3_moe", "bert", "oslo_baichuan2"], NAMED))
def test_sharded_both_ways_and_fused_it_matches_transformers(ranks, key):
    comparison = compare(ranks, key, Layout(2, 2))
    assert comparison.share < MOST_SHARE**2 and "GatheredColumnParallel" not in comparison.kinds
    assert not {"tensor", "pipeline", "fused"} & {*verified.results()[key]["refused"]}


@pytest.mark.parametrize("key", slow_except(ENCODER_DECODERS[:1], ENCODER_DECODERS))
def test_an_encoder_decoder_runs_over_tensor_ranks_and_over_stages(ranks, key):
    assert compare(ranks, key, Layout(3, 1)).share < MOST_SHARE
    assert compare(ranks, key, Layout(1, 2)).share < MOST_SHARE


@pytest.mark.sampled(every=6)
@pytest.mark.parametrize(
    ("key", "layout", "overrides"),
    [
        # Packed queries, keys and values in each order, with uneven heads and with more ranks than KV heads.
        ("bloom", Layout(3, 1), {}),
        ("codegen", Layout(3, 1), {}),
        ("falcon", Layout(3, 1), {}),
        ("falcon", Layout(2, 1), {"multi_query": False, "parallel_attn": False, "alibi": True, "bias": True}),
        ("falcon", Layout(2, 1), {"alibi": True}),
        ("falcon", Layout(2, 1), {"new_decoder_architecture": True, "num_kv_heads": 8}),
        ("falcon", Layout(3, 1), {"new_decoder_architecture": True, "num_kv_heads": 8, "bias": True}),
        ("gpt_bigcode", Layout(3, 1), {"multi_query": False}),
        ("phi3", Layout(4, 1), {"num_key_value_heads": 8}),
        # Norms over a head, and over all heads.
        ("phi", Layout(3, 1), {"qk_layernorm": True}),
        ("olmo2", Layout(3, 1), {"num_key_value_heads": 8}),
        ("qwen3", Layout(4, 1, sequence=True), {"num_key_value_heads": 8}),
        ("olmo2", Layout(2, 2, sequence=True), {}),
        # What happens around the blocks happens once.
        ("granite", Layout(2, 2), {"embedding_multiplier": 12.0, "logits_scaling": 8.0, "residual_multiplier": 0.2}),
        ("gemma2", Layout(2, 2, schedule="zero_bubble"), {"final_logit_softcapping": 1.5}),
        ("opt", Layout(2, 2), {"do_layer_norm_before": False}),
        ("vit", Layout(2, 2, schedule="interleaved"), {}),
        ("t5 (encoder-decoder)", Layout(2, 1), {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
        # The auxiliary loss, large enough to show in every gradient.
        ("mixtral", Layout(3, 1), {"router_aux_loss_coef": 1.0}),
        ("mixtral", Layout(1, 4), {"router_aux_loss_coef": 1.0}),
        ("mixtral", Layout(2, 2, schedule="zero_bubble"), {"router_aux_loss_coef": 1.0}),
        ("qwen3_moe", Layout(2, 2), {"router_aux_loss_coef": 1.0, "mlp_only_layers": [0, 1, 2]}),
        ("qwen3_moe", Layout(2, 2), {"output_router_logits": False}),
        ("oslo_baichuan2", Layout(3, 1), {"alibi": False}),
    ],
    ids=str,
)
def test_other_configs_and_layouts_match(ranks, key, layout, overrides):
    compare(ranks, key, layout, **overrides)


def test_blocks_that_share_keys_are_divided_by_head_and_into_stages(ranks):
    kinds = ["sliding_attention", "full_attention"] * 2
    sharing = {"num_hidden_layers": 4, "layer_types": kinds, "num_kv_shared_layers": 2, "per_layer_config": {}}
    config = transformers.Gemma4UnifiedTextConfig(**sharing)
    with Subject.of(class_for(config), config) as subject:
        assert not subject.compare(ranks.pool(2), (False,), tensor_parallel_size=2)[0].faults
        assert not subject.compare(ranks.pool(2), (False,), pipeline_parallel_size=2)[0].faults
