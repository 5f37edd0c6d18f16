"""Tells a config's sizes and rates from its switches, by the names that transformers' families share widely.

Switches decide what a model computes, as opposed to how large it is. A check that passed for one config holds for every
config with the same digest of them. `verified.json` stores digests, so a change in how they are made needs a new sweep.
"""

import functools
import hashlib
import json
import re
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig

ConfigDict = dict[Any, Any]  # from `config.to_dict()`, or a dict inside it, whose keys may be numbers

# The sizes of a tiny model.
VOCABULARY = 101
MOST_POSITIONS = 64
LENGTH = 9  # of a row of tokens
IMAGE_SIZE = 16
_HEAD_DIM = 16
_PATCH_SIZE = 4

# Patterns for whole names.
DEPTH = r"(num_hidden_|num_|n_|decoder_|encoder_|num_decoder_|num_encoder_)layers?|num_blocks|depth|layers"
HEADS = r"(swa_|decoder_|encoder_|num_decoder_|num_encoder_|num_|swa_num_|)attention_heads|num_heads|n_heads?"
KV_HEADS = r"(swa_|)num_(global_|)(key_value|kv)_heads|kv_n_heads|num_query_groups"
EXPERTS_PER_TOKEN = r"num_experts_per_tok(en|)|moe_(top_?)?k|top_k_experts"
TOKEN_ID = r".*_token_(id|ids|index)|(im|image|slice|point|seg|center|newline)_(\w+_|)id"
_NOT_A_SWITCH = re.compile(
    rf"_.*|{TOKEN_ID}|.*(drop|jitter).*|architectures|auto_map|dtype|id2label|label2id|initializer_\w+|problem_type"
    r"|quantization_config|task_specific_params|transformers_version|use_cache"
)
_FACTOR = re.compile(r".*rope_theta|factor|beta_(fast|slow)")  # which a config may write as a whole number
# Published configs carry these for other libraries, or for transformers to work out other fields from. No model of
# transformers reads one unless its config class declares it.
_LEFT_OVER = re.compile(
    r"attn_output_gate|mamba_ssm_dtype|mtp_use_dedicated_embeddings|mlp_only_layers|full_attention_interval"
    r"|deepstack_visual_indexes|ep_size|moe_layer_freq|scoring_func|topk_method|aux_loss_alpha|experts_per_token"
    r"|initial_context_length|norm_eps|default_output_length|vision_soft_tokens_per_image|expert_intermediate_size"
    r"|(image|video)_seq_length|(indexer_|)rope_interleave|pretraining_tp|moe_router_dtype|index_topk_pattern"
    r"|index_share_for_mtp_iteration|global_head_dim|max_window_layers|norm_topk_prob"
)


def _size_limits(heads: int) -> dict[str, int]:
    """Each other size's pattern, and the most that it may be in a tiny model. The first pattern that matches holds."""
    hidden_size = heads * _HEAD_DIM
    return {
        r"hidden_size|d_model|n_embd|emb_dim|embedding_dim|word_embed_proj_dim|lru_width|input_size": hidden_size,
        r"attention_hidden_size|ple_embed_dim|hidden_size_global|dim": hidden_size,
        # Where a tower and the language model meet.
        r"(out|text|vision|encoder|decoder|projection|projector|patch_embed|downsample)_hidden_(size|dim)": hidden_size,
        r"(mm_|audio_|image_token_|)embed_dim|projection_dim|output_(proj_dims|dim)|vision_output_dim": hidden_size,
        r"codebook_dim|downsample_channels|post_conv_out_channels": hidden_size,
        r"(adapter|projector)_(in|input|out|output)_(dim|size)": hidden_size,
        r"(decoder_|unpadded_|output_|)vocab_size(_per_layer_input|)": VOCABULARY,
        r".*vocab(_size|_size_base|)|codebook_size": 64,
        # Heads, of attention and of state-space layers.
        HEADS: heads,
        r"qk_(nope|rope)_head_dim|rotary_dim": _HEAD_DIM // 2,
        r"mamba_(n|num)_heads|n_mamba_heads": 2 * heads,
        r"mamba_d_ssm": 2 * hidden_size,
        r".*head_?dim|.*d_head|dim_head|d_kv|kv_channels|attention_head_size": _HEAD_DIM,
        r"index_num_heads": 2,  # some of the query heads that share the first key head
        r"index(er|)_n_heads": 4 * heads,  # with few, the scores of many keys are 0, and tie
        r"(linear|index|indexer)_.*heads|resampler_(n_|)heads": heads,
        # Inner sizes.
        r".*intermediate_size.*|.*ffn_(dim|hidden_size)|d_ff|dff|dim_ff|n_inner|d_inner|feed_forward_size": 80,
        r"mlp_dim|share_expert_dim|hidden_dim": 80,
        r"moe_(latent|hidden)_size": hidden_size // 2,
        r".*(_rank|lowrank|d_state|state_size|embedding_size|_embed_dim|per_layer_input|router_hidden_size)": 16,
        # Experts, groups, and which blocks are of which kind.
        EXPERTS_PER_TOKEN: 2,
        r"(moe_|)num_(local_|)experts|n_routed_experts|zero_expert_num|o_groups": heads,
        r"n_groups?|num_expert_group|mamba_n_groups|(attn|expert)_layer_period|layer_group_size": 2,
        r"num_kv_shared_layers": 2,
        r"topk_group|first_k_dense_replace|num_dense_layers|(attn|expert)_layer_offset": 1,
        # Lengths. Windows and chunks are shorter than a tiny batch's rows, so that they show.
        r"sliding_window(_size|)|(attention_|)window_size|attention_chunk_size|local_attention": 5,
        r"(mamba_|)chunk_size|block_multiple_of|.*divisible_by|split_ngram_parts": 4,
        r"local_attention_window_len": 5,
        r"rescale_every|n_layers_per_attn_res_block": 2,
        # An indexer picks fewer keys than a row has, and a row has several groups of pooled keys.
        r"index_topk|indexer_budget|heavily_compressed_attention": 4,
        r"index_(kpool|compression|block_size|topk_blocks)|indexer_compress_ratio|compressed_sparse_attention": 2,
        r"index_pool_size": 8,
        r"index_num_(local|sink)_tokens": 1,
        r"mrope_section": MOST_POSITIONS,  # see `_shrunk_rope` in dependent_sizes.py
        r"max_position_embeddings|n_positions|n_ctx|max_seq_len|context_length": MOST_POSITIONS,
        r"max_(source|target)_positions": MOST_POSITIONS,
        r"original_max_position_embeddings": MOST_POSITIONS // 4,
        # Images.
        r"(force_|min_|)image_size": IMAGE_SIZE,
        r"patch_size|encoder_stride": _PATCH_SIZE,
        r"max_(image|img)_size": 4 * IMAGE_SIZE,
        r"num_(position_embeddings|patches|image_tokens)|mm_posemb_size": (IMAGE_SIZE // _PATCH_SIZE) ** 2,
        r"pos_emb_(height|width)|posemb_grid_size": IMAGE_SIZE // _PATCH_SIZE,
        r"mm_tokens_per_image|num_query_tokens|latent_query_num|resampler_(n|num)_latents": 4,
        r"pooling_kernel_size|scale_factor|resampler_depth|num_global_layers": 2,
        r"(output|latent|post_conv_in|post_conv_mid)_channels": 16,
        r"base_channels|hidden_sizes": 32,
    }


def size_limit(name: str, heads: int) -> int | None:
    """The most that the field may be in a tiny model with so many heads. None if the table has no limit for it."""
    for pattern, limit in _size_limits(heads).items():
        if re.fullmatch(pattern, name):
            return limit
    return None


@functools.cache
def is_size(name: str) -> bool:
    """Whether a field of that name says how large the model is."""
    is_depth_or_kv_heads = bool(re.fullmatch(DEPTH, name) or re.fullmatch(KV_HEADS, name))
    return is_depth_or_kv_heads or size_limit(name, heads=4) is not None


def is_rate(name: object, value: object) -> bool:
    """Whether the field sets how much noise training adds, as a dropout rate or a router's jitter does."""
    return type(value) in (float, int) and bool(re.search("drop|jitter", str(name)))


def largest(fields: ConfigDict, pattern: str) -> int:
    """The largest whole number among the fields whose names match, or 0 if there is none."""
    numbers = [value for name, value in fields.items() if re.fullmatch(pattern, str(name)) and type(value) is int]
    return max(numbers, default=0)


def switches_of(config: PreTrainedConfig) -> str:
    """16 hex digits, which are the same for two configs that differ only in sizes, rates, names and token ids."""
    text = json.dumps(_switches(config.to_dict()), sort_keys=True, default=repr)
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def _switches(fields: ConfigDict) -> dict[str, Any]:
    switches = {}
    for name, value in fields.items():
        if not _NOT_A_SWITCH.fullmatch(str(name)) and not _is_left_over(str(name), fields):
            switches[str(name)] = _as_switch(str(name), value)
    switches["groups its heads"] = largest(fields, KV_HEADS) < largest(fields, HEADS)
    return switches


def _is_left_over(name: str, fields: ConfigDict) -> bool:
    if name == "type":  # the older name, which transformers keeps beside the newer
        return bool(fields[name] == fields.get("rope_type"))
    model_type = str(fields.get("model_type"))
    if not _LEFT_OVER.fullmatch(name) or model_type not in CONFIG_MAPPING:
        return False
    cls = CONFIG_MAPPING[model_type]
    return cls.__module__.startswith("transformers.") and not hasattr(cls, name)


def _as_switch(name: str, value: Any) -> Any:
    """As much of the value as a model's code may branch on. Of a size or a factor, that is whether it is 0 or 1."""
    if name == "per_layer_config" and value:  # by the index of a block
        value = list(value.values())
        name = "overrides"
    if isinstance(value, dict):
        return _switches(value)
    if isinstance(value, list | tuple):  # which entries occur, whatever their number and order
        return sorted({_as_text(_as_switch(name, entry)) for entry in value})
    is_size_or_factor = isinstance(value, float) or (type(value) is int and (is_size(name) or _FACTOR.fullmatch(name)))
    if is_size_or_factor:
        return int(value) if value in (0, 1) else "other"
    return value


def _as_text(switch: Any) -> str:
    return repr(sorted(switch.items()) if isinstance(switch, dict) else switch)
