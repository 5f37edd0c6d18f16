"""The fields of published configs that differ from transformers' defaults. published.py says whose they are."""

from typing import Any

PublishedFields = dict[str, Any]


def _sizes(blocks: int, hidden: int, heads: int, kv_heads: int, **more: Any) -> PublishedFields:
    sizes = {"num_hidden_layers": blocks, "hidden_size": hidden, "num_attention_heads": heads}
    return sizes | {"num_key_value_heads": kv_heads} | more


def _rope(theta: float, rope_type: str = "default", **more: Any) -> PublishedFields:
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": theta, **more}}


def _yarn(theta: float, factor: float, original: int, **more: Any) -> PublishedFields:
    ramp = {"beta_fast": 32.0, "beta_slow": 1.0}
    return _rope(theta, "yarn", factor=factor, original_max_position_embeddings=original, **ramp, **more)


def _with_qwen_tower(text: PublishedFields, **tower: Any) -> PublishedFields:
    return {"text_config": text, "vision_config": {"out_hidden_size": text["hidden_size"], **tower}}


_LONG: PublishedFields = {"max_position_embeddings": 262144}
_TIED = {"tie_word_embeddings": True}
_UNTIED = {"tie_word_embeddings": False}

_QWEN3 = {"max_position_embeddings": 40960, "head_dim": 128, "bos_token_id": 151643, "eos_token_id": 151645}
_QWEN3_8B = _QWEN3 | _sizes(36, 4096, 32, 8, intermediate_size=12288)
_QWEN3_30B = _QWEN3 | _sizes(48, 2048, 32, 4, intermediate_size=6144, norm_topk_prob=True)
QWEN3_8B = _QWEN3_8B | _rope(1e6) | {"max_window_layers": 36}
QWEN3_30B = _QWEN3_30B | _rope(1e6)
QWEN3_SMALL = _QWEN3 | _sizes(28, 1024, 16, 8, intermediate_size=3072) | _rope(1e6) | _TIED

_QWEN3_VL = _LONG | _rope(5e6, mrope_interleaved=True, mrope_section=[24, 20, 20])
_QWEN3_VL_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
QWEN3_VL_8B = _with_qwen_tower(_QWEN3_8B | _QWEN3_VL)
QWEN3_VL_30B = _with_qwen_tower(_QWEN3_30B | _QWEN3_VL | _QWEN3_VL_EXPERTS)

_QWEN3_5_ROPE = _rope(1e7, mrope_interleaved=True, mrope_section=[11, 11, 10], partial_rotary_factor=0.25)
_QWEN3_5 = _LONG | _QWEN3_5_ROPE | {"eos_token_id": 248044, "mtp_num_hidden_layers": 1}
QWEN3_5_27B = _with_qwen_tower(_QWEN3_5 | _sizes(64, 5120, 24, 4, intermediate_size=17408, linear_num_value_heads=48))
QWEN3_5_35B = _with_qwen_tower(_QWEN3_5 | _sizes(40, 2048, 16, 2))
QWEN3_5_SMALL = _TIED | _with_qwen_tower(
    _QWEN3_5 | _sizes(24, 1024, 8, 2, intermediate_size=3584, linear_num_value_heads=16) | _TIED,
    depth=12,
    hidden_size=768,
    intermediate_size=3072,
    num_heads=12,
)

QWEN3_NEXT = _LONG | _rope(1e7, partial_rotary_factor=0.25) | {"intermediate_size": 5120, "eos_token_id": 151645}
QWEN4 = {"text_config": _QWEN3_5_ROPE}
QWEN4_EXP = _with_qwen_tower(
    _QWEN3_5
    | _sizes(48, 2560, 24, 2, linear_num_value_heads=48, output_gate_type="sigmoid")
    | {"moe_intermediate_size": 640, "shared_expert_intermediate_size": 640}
    | {"ple_layer_ids": [2], "split_ngram_parts": 128}
    | {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128}
    | {"indexer_budget": 2048, "indexer_compress_ratio": 4}
)


def _nemotron(runs: list[int], last: int, expert_size: int, **more: Any) -> PublishedFields:
    """In each run, Mamba-2 and experts take turns so many times, with attention before the last experts."""
    pattern = "".join("ME" * (count - 1) + "M*E" for count in runs) + "ME" * last
    sizes = {"intermediate_size": expert_size, "moe_intermediate_size": expert_size}
    shared = {"moe_shared_expert_intermediate_size": 2 * expert_size}
    unused_rope = {"rope_theta": 10000, "partial_rotary_factor": 1.0}
    return _LONG | sizes | shared | unused_rope | {"hybrid_override_pattern": pattern, "num_key_value_heads": 2} | more


NEMOTRON_NANO = _nemotron([3, 3, 3, 3, 3, 4], 4, 1856, hidden_size=2688, mamba_num_heads=64) | {
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "routed_scaling_factor": 2.5,
}
NEMOTRON_SUPER = _nemotron([4, 4, 4, 5, 5, 5, 5, 4], 4, 2688, moe_latent_size=1024, num_nextn_predict_layers=1) | {
    "n_routed_experts": 512,
    "num_experts_per_tok": 22,
    "routed_scaling_factor": 5.0,
    "moe_shared_expert_overlap": False,
}

_GEMMA4: PublishedFields = {"global_head_dim": 512, "final_logit_softcapping": 30.0}
_GEMMA4_LARGE: PublishedFields = (
    _GEMMA4 | _LONG | {"sliding_window": 1024, "attention_k_eq_v": True, "hidden_size_per_layer_input": 0}
)
_GEMMA4_LARGE |= {"use_bidirectional_attention": "vision"}
_GEMMA4_TOWER = _sizes(27, 1152, 16, 16, head_dim=72, intermediate_size=4304, standardize=True)
GEMMA4_31B = {
    "text_config": _GEMMA4_LARGE | _sizes(60, 5376, 32, 16, intermediate_size=21504, num_global_key_value_heads=4),
    "vision_config": _GEMMA4_TOWER,
}
GEMMA4_26B = {
    "text_config": _GEMMA4_LARGE
    | _sizes(30, 2816, 16, 8, intermediate_size=2112, num_global_key_value_heads=2)
    | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
    "vision_config": _GEMMA4_TOWER,
}
GEMMA4_E2B = {
    "text_config": _GEMMA4
    | _sizes(35, 1536, 8, 1, intermediate_size=6144, num_kv_shared_layers=20, use_double_wide_mlp=True)
    | {"layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7},
    "vision_config": {"use_clipped_linears": True},
    "audio_config": {"model_type": "gemma4_audio"},
}
GEMMA4_12B = {
    "text_config": _GEMMA4_LARGE | _sizes(48, 3840, 16, 8, intermediate_size=15360, num_global_key_value_heads=1),
    "vision_config": {"model_type": "gemma4_unified_vision"},
    "audio_config": {"model_type": "gemma4_unified_audio"},
}

GPT_OSS_20B = {"num_hidden_layers": 24, "num_local_experts": 32, "router_aux_loss_coef": 0.9}
GPT_OSS_20B |= {"pad_token_id": 199999, "eos_token_id": 200002}

_MSCALES = {"mscale": 1.0, "mscale_all_dim": 1.0}
DEEPSEEK_V3 = {"max_position_embeddings": 163840} | _yarn(1e4, 40.0, 4096, **_MSCALES)
KIMI_K25 = _UNTIED | {
    "text_config": _LONG
    | _sizes(61, 7168, 64, 64, vocab_size=163840, first_k_dense_replace=1, num_nextn_predict_layers=0)
    | {"n_routed_experts": 384, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.827, "rms_norm_eps": 1e-5}
    | {"bos_token_id": 163584, "eos_token_id": 163585, "pad_token_id": 163839}
    | _yarn(5e4, 64.0, 4096, **_MSCALES)
}
DEEPSEEK_V4 = {"compress_ratios": [0, 0, *[4, 128] * 20, 4], "expert_dtype": "fp4"} | _yarn(1e4, 16.0, 65536)

_GLM = {"num_nextn_predict_layers": 1, "pad_token_id": 154820, "eos_token_id": [154820, 154827, 154829]}
GLM_5 = _GLM | _rope(1e6)
GLM_5_2 = _GLM | _rope(8e6) | {"max_position_embeddings": 1048576, "index_topk_freq": 4, "index_skip_topk_offset": 3}
GLM_5_3_FLASH = {
    "text_config": _GLM | {"index_kpool": 4},
    "vision_config": {"image_size": 448, "out_hidden_size": 4096},
}

MISTRAL_SMALL_3 = _UNTIED
MISTRAL_SMALL_4 = _UNTIED | {"text_config": {"model_type": "mistral4"}}

_LLAMA_3 = {"vocab_size": 128256, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5}
_LLAMA_3 |= {"bos_token_id": 128000, "eos_token_id": 128001}
_LLAMA_3 |= _rope(
    5e5, "llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=8192
)
LLAMA_8B = _LLAMA_3 | _sizes(32, 4096, 32, 8, intermediate_size=14336)
LLAMA_70B = _LLAMA_3 | _sizes(80, 8192, 64, 8, intermediate_size=28672)
