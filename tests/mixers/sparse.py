"""Tiny models with latent, indexed, compressed or shared attention. Their budgets are shorter than a row."""

import copy

import torch
import transformers

from oslo.families import tiny
from tests.support import models

_LINEAR, _INDEXED, _SLIDING, _FULL = "linear_attention", "indexed_attention", "sliding_attention", "full_attention"
_COMMON = {
    "vocab_size": models.VOCABULARY,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "hidden_size": 24,
    "num_hidden_layers": 3,
    "rms_norm_eps": 0.01,
}
_EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
_LATENT = {
    **_EXPERTS,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "intermediate_size": 20,
    "q_lora_rank": 10,
    "kv_lora_rank": 7,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 6,
    "v_head_dim": 5,
    "n_routed_experts": 4,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
# With two heads, a quarter of an indexer's scores are zero, and tie.
_INDEXER = {"index_n_heads": 2, "index_head_dim": 8, "index_topk": 6}
_QWEN = {
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 8,
    "layer_types": [_LINEAR, _INDEXED, _INDEXED],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 5,
    "hc_count": 3,
    "hc_lowrank": 5,
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 8,
    "indexer_budget": 6,
    "indexer_compress_ratio": 3,
    "rope_parameters": {"rope_theta": 100.0, "partial_rotary_factor": 0.75, "mrope_section": [1, 1, 1]},
}
_NGRAMS = {"ple_layer_ids": [1], "ple_embed_dim": 12, "heads_per_ngram": 2, "ngram_vocab_size_base": 20}
_GEMMA = {
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 4,
    "global_head_dim": 8,
    "intermediate_size": 20,
    "sliding_window": 5,
    "layer_types": [_SLIDING, _SLIDING, _FULL],
    "vocab_size_per_layer_input": models.VOCABULARY,
    "hidden_size_per_layer_input": 0,
}
_ONE_GLOBAL_HEAD = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_GROWING = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 16}
_GROWING |= {"llama_4_scaling_beta": 0.3}
_CONFIGS = {
    "latent": ("deepseek_v3", _LATENT),
    "growing latent": ("mistral4", _LATENT | {"rope_parameters": _GROWING, "max_position_embeddings": 128}),
    "indexed": ("deepseek_v32", _LATENT | _INDEXER),
    "shared indices": ("glm_moe_dsa", _LATENT | _INDEXER | {"indexer_types": ["full", "shared", "full"]}),
    "pooled": (
        "glm5_next_text",
        _LATENT
        | _INDEXER
        | {"qk_rope_head_dim": 0, "index_kpool": 3, "linear_num_heads": 3, "linear_head_dim": 4, "hc_mult": 3}
        | {"layer_types": [_LINEAR, _INDEXED, _INDEXED], "indexer_types": ["full", "full", "shared"]}
        | {"mlp_layer_types": ["dense", "sparse", "dense"], "swiglu_limit": 0.5, "hc_sinkhorn_iters": 3},
    ),
    "means": ("qwen4_text", _QWEN | {"intermediate_size": 20}),
    "ngrams": (
        "qwen4_exp_text",
        _QWEN | _EXPERTS | _NGRAMS | {"num_experts": 4, "shared_expert_intermediate_size": 12},
    ),
    "compressed": (
        "deepseek_v4",
        _EXPERTS
        | _INDEXER
        | {"num_attention_heads": 6, "o_groups": 3, "head_dim": 8, "partial_rotary_factor": 0.5, "index_topk": 2}
        | {"q_lora_rank": 10, "o_lora_rank": 5, "n_routed_experts": 4, "sliding_window": 5, "hc_sinkhorn_iters": 3}
        | {"layer_types": [_SLIDING, "compressed_sparse_attention", "heavily_compressed_attention"]}
        | {"compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 7}}
        | {"mlp_layer_types": ["hash_moe", "moe", "moe"]},
    ),
    "keys as values": ("gemma4_unified_text", _GEMMA | _ONE_GLOBAL_HEAD),
    "shared keys": (
        "gemma4_text",
        _GEMMA
        | {"num_hidden_layers": 4, "layer_types": [_SLIDING, _FULL] * 2, "num_kv_shared_layers": 2}
        | {"num_key_value_heads": 1, "hidden_size_per_layer_input": 6, "use_double_wide_mlp": True},
    ),
    "experts beside": (
        "gemma4_text",
        _GEMMA
        | _ONE_GLOBAL_HEAD
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16},
    ),
}
EVERY = list(_CONFIGS)
POOLING = ["indexed", "shared indices", "pooled", "means", "ngrams", "compressed"]


def plain(name, **changes):
    model_type, fields = _CONFIGS[name]
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(_COMMON | fields | changes))
    if model_type == "glm5_next_text":  # its only class with a head has a tower
        tower = {"depth": 1, "hidden_size": 8, "num_heads": 2, "intermediate_size": 8, "out_hidden_size": 24}
        config = transformers.Glm5NextConfig(
            text_config=config, vision_config=tower | {"projection_intermediate_size": 8}
        )
        cls = transformers.Glm5NextForConditionalGeneration
    else:
        cls = getattr(transformers, type(config).__name__.removesuffix("Config").removesuffix("Text") + "ForCausalLM")
    model = tiny.random_model(cls, config)
    with torch.no_grad():
        model.get_input_embeddings().weight.mul_(6)  # as for the hybrids
        for path, buffer in model.named_buffers():
            if path.endswith("tid2eid"):
                buffer.copy_(torch.arange(buffer.numel()).view_as(buffer) % 3)
    return model.train()
