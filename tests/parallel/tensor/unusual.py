"""Tiny models whose blocks have unusual parts, with sizes that do not divide."""

import transformers

import oslo
from oslo.families import verified
from tests.support import models

_LLAMA = {**models.CONFIGS["llama"], "num_hidden_layers": 2, "head_dim": 6}
_MAMBA = {"hidden_size": 9, "expand": 3, "state_size": 5, "time_step_rank": 4, "num_hidden_layers": 2, "use_bias": True}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}

# Each mixture has five experts, and a token chooses two.
CONFIGS = {
    "dbrx": {
        **{"d_model": 36, "n_heads": 6, "n_layers": 2},
        "attn_config": {"kv_n_heads": 3, "rope_theta": 1e4, "clip_qkv": 1.0},
        "ffn_config": {"hidden_size": 36, "ffn_hidden_size": 13, "moe_num_experts": 5, "moe_top_k": 2},
    },
    "jetmoe": {
        **{"hidden_size": 20, "num_key_value_heads": 3, "kv_channels": 4, "num_hidden_layers": 2},
        **{"intermediate_size": 13, "num_local_experts": 5, "num_experts_per_tok": 2},
    },
    "llama4_text": {**_LLAMA, "intermediate_size_mlp": 37, "num_local_experts": 5, "num_experts_per_tok": 2},
    "inkling_text": {
        **_LLAMA,
        **{"swa_num_attention_heads": 6, "swa_num_key_value_heads": 3, "swa_head_dim": 6, "rel_extent": 8, "d_rel": 4},
        **{"moe_intermediate_size": 20, "n_routed_experts": 5, "num_experts_per_tok": 2, "route_scale": 1.0},
        "mlp_layer_types": ["dense", "sparse"],
    },
    "mamba": _MAMBA,
    "falcon_mamba": _MAMBA,
    "jamba": {
        **_LLAMA,
        **{"mamba_d_state": 5, "mamba_dt_rank": 4, "attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1},
        "num_experts_per_tok": 1,
    },
    "xlnet": {"d_model": 24, "n_head": 3, "d_inner": 37, "n_layer": 2, "dropout": 0.0},
    "openai-gpt": {**models.CONFIGS["gpt2"], "n_layer": 2},
    "roformer": {**_LLAMA, **_NO_DROPOUT, "embedding_size": 36, "is_decoder": True, "rotary_value": True},
    "reformer": {
        **{"hidden_size": 24, "num_attention_heads": 3, "attention_head_size": 6, "feed_forward_size": 37},
        **{"attn_layers": ["local", "lsh"], "local_attn_chunk_length": 3, "lsh_attn_chunk_length": 3, "num_buckets": 4},
        **{"axial_pos_embds": False, "is_decoder": True, "hash_seed": 0},
        **{"hidden_dropout_prob": 0.0, "local_attention_probs_dropout_prob": 0.0},
    },
    "gemma3n_text": {
        **_LLAMA,
        **{"vocab_size_per_layer_input": models.VOCABULARY, "hidden_size_per_layer_input": 4, "laurel_rank": 4},
        **{"num_kv_shared_layers": 0, "activation_sparsity_pattern": [0.6, 0.0]},
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "qwen4_moe_text": {
        **_LLAMA,
        **{"layer_types": ["linear_attention"] * 2, "linear_num_key_heads": 3, "linear_num_value_heads": 3},
        **{"linear_key_head_dim": 4, "linear_value_head_dim": 4, "hc_lowrank": 4},
        **{"moe_intermediate_size": 12, "shared_expert_intermediate_size": 13, "num_experts": 5},
        **{"num_experts_per_tok": 2, "ple_layer_ids": [1], "heads_per_ngram": 2, "ngram_vocab_size_base": 20},
        "make_ngram_vocab_size_divisible_by": 7,
    },
}


def plain(model_type, **overrides):
    tokens = {"vocab_size": models.VOCABULARY, "pad_token_id": models.PAD, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(model_type, **{**tokens, **CONFIGS[model_type], **overrides})
    return models.randomized(transformers.AutoModelForCausalLM.from_config(config)).requires_grad_().train()


def sharded(model_type, layout, fused=False, options=None, **overrides):
    """The model of `plain`, or with no layout that model itself."""
    model = plain(model_type, **overrides)
    if layout is None:
        return model
    with verified.checking():
        oslo.parallelize(model, **layout.arguments, **(options or {}))
        return model.fuse() if fused else model


def batch(seed=0, rows=3):
    return models.labelled("ForCausalLM", rows, seed=seed, side="right") | {"use_cache": False}
