"""The switches that published checkpoints set and that their type's default config does not, for the sweep."""

from typing import Any


def _longrope(frequencies: int, **more: Any) -> dict[str, Any]:
    rope = {
        "rope_type": "longrope",
        "rope_theta": 10000.0,
        "original_max_position_embeddings": 4096,
        "short_factor": [1 + index / frequencies for index in range(frequencies)],
        "long_factor": [1.0 + index for index in range(frequencies)],
    }
    return {"max_position_embeddings": 131072, "rope_parameters": rope | more}


def _scaled_rope(rope_type: str, **more: Any) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 500000.0, "factor": 4.0, **more}}


_ORIGINAL = {"original_max_position_embeddings": 512}
_LLAMA_3 = {"num_key_value_heads": 8, **_scaled_rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **_ORIGINAL)}
_YARN = _scaled_rope("yarn", **_ORIGINAL)
_DEEPSEEK_YARN = _scaled_rope("yarn", mscale=0.707, mscale_all_dim=0.707, **_ORIGINAL)
_TIED = {"tie_word_embeddings": True}

VARIANTS: dict[str, dict[str, dict[str, Any]]] = {
    "bert": {"as an encoder": {"is_decoder": False}},
    "cohere": {"QK norms": {"use_qk_norm": True, "num_key_value_heads": 8}},
    "deepseek_v2": {"YaRN and whole queries": {"q_lora_rank": None, "first_k_dense_replace": 1, **_DEEPSEEK_YARN}},
    "deepseek_v3": {"YaRN": _DEEPSEEK_YARN},
    "falcon": {
        "grouped heads": {"new_decoder_architecture": True, "num_attention_heads": 32, "num_kv_heads": 8},
        "ALiBi": {"alibi": True, "bias": True, "multi_query": False, "parallel_attn": False},
    },
    "gemma": {"one KV head": {"num_key_value_heads": 1}},
    "glm4_moe": {"QK norms": {"use_qk_norm": True, "attention_bias": True}},
    "gpt2": {"upcast attention": {"reorder_and_upcast_attn": True, "scale_attn_by_inverse_layer_idx": True}},
    "gpt_bigcode": {"all heads": {"multi_query": False}},
    "gpt_neox": {"serial branches": {"use_parallel_residual": False}},
    "granite": {
        "multipliers": {
            "attention_multiplier": 0.015625,
            "embedding_multiplier": 12.0,
            "logits_scaling": 8.0,
            "residual_multiplier": 0.22,
            "num_key_value_heads": 8,
            **_TIED,
        }
    },
    "llama": {
        "grouped heads": {"num_key_value_heads": 8},
        "Llama 3's RoPE": _LLAMA_3,
        "Llama 3's RoPE, tied": _LLAMA_3 | _TIED,
        "dynamic RoPE and biases": {"attention_bias": True, "mlp_bias": True, **_scaled_rope("dynamic")},
    },
    "mistral": {"no window": {"sliding_window": None}},
    "olmo": {"clipped QKV": {"clip_qkv": 8.0, "num_key_value_heads": 8}},
    "opt": {"late norms and projections": {"do_layer_norm_before": False, "word_embed_proj_dim": 32}},
    "phi": {"QK norms": {"qk_layernorm": True}},
    "phi3": {
        "LongRoPE": _longrope(48),
        "partial LongRoPE, tied": {"num_key_value_heads": 8, **_longrope(36, partial_rotary_factor=0.75), **_TIED},
    },
    "phimoe": {"LongRoPE": {"lm_head_bias": True, **_longrope(64, short_mscale=1.1, long_mscale=1.2)}},
    "qwen2": {
        "grouped heads, tied": {"num_key_value_heads": 4, **_TIED},
        "YaRN and windows": {"num_key_value_heads": 4, "use_sliding_window": True, **_YARN},
    },
    "qwen3": {"grouped heads, tied": {"num_key_value_heads": 8, **_TIED}, "YaRN": {"num_key_value_heads": 8, **_YARN}},
    "qwen3_moe": {"normalised routing": {"norm_topk_prob": True}},
    "roberta": {"as an encoder": {"is_decoder": False}},
    "stablelm": {
        "a norm for each head": {"qk_layernorm": True, "use_parallel_residual": True, "num_key_value_heads": 8},
        "QKV biases": {"use_qkv_bias": True},
    },
    "starcoder2": {"windows": {"sliding_window": 4096}},
    "t5 (encoder-decoder)": {"gated GELU, untied": {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}},
}
