"""Tells a config's sizes and rates from its switches, by the names that transformers' families share widely.

Switches decide what a model computes, as opposed to how large it is. A check that passed for one config holds for every
config with the same digest of them. `verified.json` stores digests, so a change in how they are made needs a new sweep.
"""

import functools
import hashlib
import json
import re
from typing import Any

from transformers import PreTrainedConfig

ConfigDict = dict[Any, Any]  # from `config.to_dict()`, or a dict inside it, whose keys may be numbers

# The sizes of a tiny model.
VOCABULARY = 101
MOST_POSITIONS = 64
_HEAD_DIM = 16

# Patterns for whole names.
DEPTH = r"(num_hidden_|num_|n_|decoder_|encoder_|num_decoder_|num_encoder_)layers?|num_blocks"
HEADS = r"(swa_|decoder_|encoder_|num_decoder_|num_encoder_|num_|swa_num_|)attention_heads|num_heads|n_heads?"
KV_HEADS = r"(swa_|)num_(global_|)(key_value|kv)_heads|kv_n_heads|num_query_groups"
EXPERTS_PER_TOKEN = r"num_experts_per_tok(en|)|moe_(top_?)?k|top_k_experts"
_NOT_A_SWITCH = re.compile(
    r"_.*|.*_token_id|.*(drop|jitter).*|architectures|auto_map|dtype|id2label|label2id|initializer_\w+|problem_type"
    r"|quantization_config|task_specific_params|transformers_version|use_cache"
)


def _size_limits(heads: int) -> dict[str, int]:
    """Each other size's pattern, and the most that it may be in a tiny model. The first pattern that matches holds."""
    hidden_size = heads * _HEAD_DIM
    return {
        r"hidden_size|d_model|n_embd|emb_dim|embedding_dim|word_embed_proj_dim|lru_width|input_size": hidden_size,
        r"attention_hidden_size|ple_embed_dim|hidden_size_global": hidden_size,
        r"(decoder_|unpadded_|)vocab_size(_per_layer_input|)": VOCABULARY,
        r".*vocab(_size|_size_base)|codebook_size": 64,
        # Heads, of attention and of state-space layers.
        HEADS: heads,
        r"qk_(nope|rope)_head_dim|rotary_dim": _HEAD_DIM // 2,
        r"mamba_(n|num)_heads|n_mamba_heads": 2 * heads,
        r"mamba_d_ssm": 2 * hidden_size,
        r".*head_?dim|.*d_head|dim_head|d_kv|kv_channels|attention_head_size": _HEAD_DIM,
        r"(linear|index|indexer)_.*heads": heads,
        # Inner sizes.
        r".*intermediate_size.*|.*ffn_(dim|hidden_size)|d_ff|dff|dim_ff|n_inner|d_inner|feed_forward_size": 80,
        r".*(_rank|lowrank|d_state|state_size|embedding_size|_embed_dim|per_layer_input|router_hidden_size)": 16,
        # Experts, groups, and which blocks are of which kind.
        EXPERTS_PER_TOKEN: 2,
        r"(moe_|)num_(local_|)experts|n_routed_experts|zero_expert_num": heads,
        r"n_groups?|num_expert_group|o_groups|mamba_n_groups|(attn|expert)_layer_period|layer_group_size": 2,
        r"num_kv_shared_layers": 2,
        r"topk_group|first_k_dense_replace|num_dense_layers|(attn|expert)_layer_offset": 1,
        # Lengths. Windows and chunks are shorter than a tiny batch's rows, so that they show.
        r"sliding_window(_size|)|(attention_|)window_size|attention_chunk_size|local_attention": 5,
        r"(mamba_|)chunk_size|block_multiple_of|.*divisible_by|split_ngram_parts": 4,
        r"max_position_embeddings|n_positions|n_ctx|max_seq_len|context_length": MOST_POSITIONS,
        r"max_(source|target)_positions": MOST_POSITIONS,
        r"original_max_position_embeddings": MOST_POSITIONS // 4,
        # Images.
        r"image_size": 16,
        r"patch_size|encoder_stride": 4,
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
        if not _NOT_A_SWITCH.fullmatch(str(name)):
            switches[str(name)] = _as_switch(str(name), value)
    switches["groups its heads"] = largest(fields, KV_HEADS) < largest(fields, HEADS)
    return switches


def _as_switch(name: str, value: Any) -> Any:
    """As much of the value as a model's code may branch on. Of a size or a factor, that is whether it is 0 or 1."""
    if isinstance(value, dict):
        return _switches(value)
    if isinstance(value, list | tuple):  # which entries occur, whatever their number and order
        return sorted({repr(_as_switch(name, entry)) for entry in value})
    is_size_or_factor = isinstance(value, float) or (type(value) is int and is_size(name))
    if is_size_or_factor:
        return int(value) if value in (0, 1) else "other"
    return value
