"""The config that stands for a model type when no checkpoint is named."""

import copy
from typing import Any

from transformers import AutoConfig, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from oslo.checkpoint import vendors
from oslo.families.verified import ENCODER_DECODER

_EXPERTS = {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2}
# Where transformers' defaults are incomplete, or leave out a part that the type's checkpoints have.
_COMPLETIONS: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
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
    "t5": {"decoder_start_token_id": 0},
    "xmod": {"default_language": "en_XX"},
}


def default_config(key: str, **switches: Any) -> PreTrainedConfig:
    """The config for `key`, a model type or a key of `verified.results`, with the fields in `switches` set."""
    model_type = key.removesuffix(ENCODER_DECODER)
    if key.startswith("oslo_"):  # a type that oslo defines itself, for a vendor's checkpoints
        own = vendors.native_config({"model_type": model_type, "alibi": True})
        if own:
            return own
    config = AutoConfig.for_model(model_type, **copy.deepcopy(_COMPLETIONS.get(model_type, {}) | switches))
    if key in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        config.is_encoder_decoder = False
        if hasattr(config, "is_decoder"):
            config.is_decoder = switches.get("is_decoder", True)
    text_config = config.get_text_config()
    if hasattr(text_config, "output_router_logits"):  # so that the auxiliary loss is checked too
        text_config.output_router_logits = True
    return config
