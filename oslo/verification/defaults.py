"""The configs that stand for a model type when no checkpoint is named: its default one, and the sweep's variants."""

import copy
from typing import Any

from transformers import AutoConfig, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from oslo.checkpoint import vendors
from oslo.families.verified import ENCODER_DECODER, IMAGE_TEXT

_EXPERTS = {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2}


def _sections(*sections: int, **more: Any) -> dict[str, Any]:
    """A RoPE whose sections are those that the model's code assumes, which fit only its real size."""
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections), **more}}


_COMPASS = {"rope_parameters": {"full_attention": _sections(24, 20, 20)["rope_parameters"]}}
_INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 256}
_INDEXER |= {"indexer_budget": 2048, "indexer_compress_ratio": 4}
# Where transformers' defaults are incomplete, or leave out a part that the type's checkpoints have.
_COMPLETIONS: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"use_cache": False},  # transformers cannot make its cache
    "cohere_compass_text": _COMPASS,
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}},
    "deepseek_v2": _EXPERTS,
    "dots1": _EXPERTS,
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 16},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 8, "moe_topk": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "t5": {"decoder_start_token_id": 0},
    "xlstm": {"use_cache": False},  # with a cache, its backward pass fails
    "xmod": {"default_language": "en_XX"},
}

_GLM_4V = {"text_config": _sections(8, 12, 12, partial_rotary_factor=0.5)}
_QWEN_2_VL = {"text_config": _sections(16, 24, 24)}
_IMAGE_TOKEN = {"image_token_id": 200000}
_VISION_START = {"vision_start_token_id": 151652}
_VISION: dict[str, Any] = {"vision_config": {}}
# The same for a type's image-text class.
_IMAGE_COMPLETIONS: dict[str, dict[str, Any]] = {
    "blip-2": _IMAGE_TOKEN,
    "cohere_compass": {"text_config": _COMPASS},
    "ernie4_5_vl_moe": {"text_config": _sections(22, 22, 20)},
    "gemma4": _VISION,
    "gemma4_unified": _VISION,
    "glm46v": _GLM_4V,
    "glm4v": _GLM_4V,
    "glm4v_moe": {"text_config": _GLM_4V["text_config"] | {"head_dim": 128}},
    "glm_ocr": {"text_config": _sections(8, 12, 12)},
    "glmga": _GLM_4V,
    "hunyuan_vl": {"text_config": _sections(16, 16, 16, 16) | {"head_dim": 128}},
    "instructblip": _IMAGE_TOKEN,
    "minicpm_ocr": _IMAGE_TOKEN,
    "minicpmv4_6": _IMAGE_TOKEN,
    "minicpmv4_7": _IMAGE_TOKEN,
    "nemotron_h_omni": _IMAGE_TOKEN,
    "paddleocr_vl": _QWEN_2_VL,
    "qwen2_5_omni_thinker": _QWEN_2_VL | _VISION_START,
    "qwen2_5_vl": _QWEN_2_VL,
    "qwen2_vl": _QWEN_2_VL,
    "qwen3_omni_moe_thinker": _VISION_START,
    "step3p7": {"text_config": {"sliding_window": 512}},
}


def default_config(key: str, **switches: Any) -> PreTrainedConfig:
    """The config for `key`, a model type or a key of `verified.results`, with the fields in `switches` set."""
    model_type = key.removesuffix(ENCODER_DECODER).removesuffix(IMAGE_TEXT)
    if key.startswith("oslo_"):  # a type that oslo defines itself, for a vendor's checkpoints
        own = vendors.native_config({"model_type": model_type, "alibi": True})
        if own:
            return own
    fields = _COMPLETIONS.get(model_type, {})
    if key.endswith(IMAGE_TEXT):
        fields = fields | _IMAGE_COMPLETIONS.get(model_type, {})
    config = AutoConfig.for_model(model_type, **copy.deepcopy(fields | switches))
    if key in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        config.is_encoder_decoder = False
        if hasattr(config, "is_decoder"):
            config.is_decoder = switches.get("is_decoder", True)
    text_config = config.get_text_config()
    has_no_experts = switches.get("num_local_experts") == 0
    if hasattr(text_config, "output_router_logits") and not has_no_experts:  # so that the auxiliary loss is checked too
        text_config.output_router_logits = True
    return config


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

# The switches that published checkpoints set and that their type's default config does not.
VARIANTS: dict[str, dict[str, dict[str, Any]]] = {
    "bert": {"as an encoder": {"is_decoder": False}},
    "cohere": {"QK norms": {"use_qk_norm": True, "num_key_value_heads": 8}},
    "deepseek_v2": {"YaRN and whole queries": {"q_lora_rank": None, "first_k_dense_replace": 1, **_DEEPSEEK_YARN}},
    "deepseek_v3": {"YaRN": _DEEPSEEK_YARN},
    "falcon": {
        "grouped heads": {"new_decoder_architecture": True, "num_attention_heads": 32, "num_kv_heads": 8},
        "ALiBi": {"alibi": True, "bias": True, "multi_query": False, "parallel_attn": False},
    },
    "falcon_h1": {
        "multipliers and a norm": {
            "mamba_rms_norm": True,
            "mamba_norm_before_gate": False,
            "ssm_in_multiplier": 1.25,
            "ssm_multipliers": [0.35, 0.25, 0.18, 0.5, 0.35],
            "key_multiplier": 0.4,
            "mlp_multipliers": [0.9, 0.6],
        }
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
    "granitemoehybrid": {"no experts": {"num_local_experts": 0, "num_experts_per_tok": 0, "residual_multiplier": 0.22}},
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
