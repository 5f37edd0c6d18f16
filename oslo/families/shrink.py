"""Shrinks a config to a few thousand parameters a block, and keeps every switch that decides what the model computes.

Sizes are found by their names, which transformers' families share widely. A size that is absent or 0 stays so.
"""

import functools
import re
from typing import Any

from transformers import PreTrainedConfig

VOCABULARY = 101
MOST_POSITIONS = 64
_DEPTH = r"(num_hidden_|num_|n_|decoder_|encoder_|num_decoder_|num_encoder_)layers?|num_blocks"
HEADS = r"(swa_|decoder_|encoder_|num_decoder_|num_encoder_|num_|swa_num_|)attention_heads|num_heads|n_heads?"
KEY_HEADS = r"(swa_|)num_(global_|)(key_value|kv)_heads|kv_n_heads|num_query_groups"
_BLOCK_INDICES = r"(attn_layer_indices|full_attn_idxs|hybrid_layer_ids|(moe|mlp_only|cross_attention|index)_layers)"
_HEAD_WIDTH = 16


def _sizes(heads: int) -> dict[str, int]:
    """The first pattern that matches a name gives the most that it may be."""
    width = heads * _HEAD_WIDTH
    return {
        r"hidden_size|d_model|n_embd|emb_dim|embedding_dim|word_embed_proj_dim|lru_width|input_size": width,
        r"attention_hidden_size|ple_embed_dim|hidden_size_global": width,
        r"(decoder_|unpadded_|)vocab_size(_per_layer_input|)": VOCABULARY,
        r".*vocab(_size|_size_base)|codebook_size": 64,
        HEADS: heads,
        r"qk_(nope|rope)_head_dim|rotary_dim": _HEAD_WIDTH // 2,
        r"mamba_(n|num)_heads|n_mamba_heads": 2 * heads,
        r"mamba_d_ssm": 2 * width,
        r".*head_?dim|.*d_head|dim_head|d_kv|kv_channels|attention_head_size": _HEAD_WIDTH,
        r"(linear|index|indexer)_.*heads": heads,
        r".*intermediate_size.*|.*ffn_(dim|hidden_size)|d_ff|dff|dim_ff|n_inner|d_inner|feed_forward_size": 80,
        r".*(_rank|lowrank|d_state|state_size|embedding_size|_embed_dim|per_layer_input|router_hidden_size)": 16,
        r"num_experts_per_tok(en|)|moe_(top_?)?k|top_k_experts": 2,
        r"(moe_|)num_(local_|)experts|n_routed_experts|zero_expert_num": heads,
        r"n_groups?|num_expert_group|o_groups|mamba_n_groups|(attn|expert)_layer_period|layer_group_size": 2,
        r"num_kv_shared_layers": 2,
        r"topk_group|first_k_dense_replace|num_dense_layers|(attn|expert)_layer_offset": 1,
        r"sliding_window(_size|)|(attention_|)window_size|attention_chunk_size|local_attention": 5,
        r"(mamba_|)chunk_size|block_multiple_of|.*divisible_by|split_ngram_parts": 4,
        r"max_position_embeddings|n_positions|n_ctx|max_seq_len|context_length": MOST_POSITIONS,
        r"max_(source|target)_positions": MOST_POSITIONS,
        r"original_max_position_embeddings": MOST_POSITIONS // 4,
        r"image_size": 16,
        r"patch_size|encoder_stride": 4,
    }


@functools.cache
def is_size(name: str) -> bool:
    return any(re.fullmatch(pattern, name) for pattern in (_DEPTH, KEY_HEADS, *_sizes(4)))


def without_dropout(config: PreTrainedConfig) -> PreTrainedConfig:
    """A copy with its sizes as they are."""

    def cleared(stored: dict[str, Any]) -> dict[str, Any]:
        nested = {name: cleared(value) for name, value in stored.items() if isinstance(value, dict)}
        return stored | nested | {name: type(value)(0) for name, value in stored.items() if _is_rate(name, value)}

    return type(config).from_dict(cleared(config.to_dict()))


def _is_rate(name: Any, value: Any) -> bool:
    return type(value) in (float, int) and bool(re.search("drop|jitter", str(name)))


def shrink(config: PreTrainedConfig, heads: int = 4, blocks: int = 4) -> PreTrainedConfig:
    return type(config).from_dict(_shrunk(config.to_dict(), heads, blocks))


def _shrunk(stored: dict[str, Any], heads: int, blocks: int) -> dict[str, Any]:
    def numbers(pattern: str) -> list[int]:
        return [value for name, value in stored.items() if re.fullmatch(pattern, str(name)) and type(value) is int]

    depth, old_heads = max(numbers(_DEPTH), default=0), max(numbers(HEADS), default=0)
    by_block = {
        name: value for name, value in stored.items() if isinstance(value, list | tuple) and len(value) == depth
    }
    kept, sizes, small = _varied_blocks(list(by_block.values()), depth, blocks), _sizes(heads), dict(stored)
    for name, value in stored.items():
        most = next((size for pattern, size in sizes.items() if re.fullmatch(pattern, str(name))), None)
        if name == "per_layer_config" and value:
            small[name] = {
                kept.index(int(i)): _shrunk(own, heads, blocks) for i, own in value.items() if int(i) in kept
            }
        elif isinstance(value, dict):
            small[name] = _shrunk(value, heads, blocks)
        elif not isinstance(name, str) or value is None or isinstance(value, bool | str):
            continue
        elif _is_rate(name, value):
            small[name] = type(value)(0)
        elif re.fullmatch(r"(pad|bos|eos|decoder_start|forced_eos|sep|cls|mask)_token_id", name):
            small[name] = value if value in (0, 1, 2) else {"pad": 0, "bos": 1}.get(name[:3], 2)
        elif isinstance(value, list | tuple):
            small[name] = _shrunk_list(name, value, kept, name in by_block, most, heads)
        elif type(value) is not int:
            continue
        elif re.fullmatch(_DEPTH, name):
            small[name] = min(value, blocks) if by_block else blocks * bool(value)
        elif re.fullmatch(KEY_HEADS, name):
            small[name] = min(heads, old_heads or heads) if value >= old_heads else min(value, heads // 2)
        elif most is not None:
            small[name] = most if name.startswith("mamba_d_head") else min(value, most)
    return small | _dependent_sizes(stored, small)


def _dependent_sizes(stored: dict[str, Any], small: dict[str, Any]) -> dict[str, Any]:
    """Those that a config ties to others."""
    sizes: dict[str, Any] = {}
    if stored.get("qk_rope_head_dim") and stored.get("head_dim") == stored["qk_rope_head_dim"]:
        sizes["head_dim"] = small["qk_rope_head_dim"]
    if "expand" in stored and "num_heads" in stored:
        sizes["num_heads"] = small["expand"] * small["hidden_size"] // small["head_dim"]
    if "attention_types" in stored:  # GPT-Neo's run-length form of its `attention_layers`
        sizes["attention_types"] = [[small["attention_layers"], 1]]
    rope = small.get("rope_parameters") or {}
    if "long_factor" in rope:  # LongRoPE has a factor for each frequency
        count = len(rope["long_factor"]) * _head_dim(small) // _head_dim(stored)
        factors = {name: rope[name][-count:] for name in ("long_factor", "short_factor")}
        sizes["rope_parameters"] = rope | factors
    return sizes


def _head_dim(stored: dict[str, Any]) -> int:
    return (
        stored.get("qk_rope_head_dim")
        or stored.get("head_dim")
        or stored["hidden_size"] // stored["num_attention_heads"]
    )


def _shrunk_list(name: str, values: Any, kept: list[int], is_by_block: bool, most: int | None, heads: int) -> list[Any]:
    if re.fullmatch(_BLOCK_INDICES, name):
        return [new for new, old in enumerate(kept) if old in values]
    if not is_by_block:
        return values
    most = heads if name.startswith("num_attention_heads") else most
    return [values[old] if most is None else min(values[old], most) for old in kept]


def _varied_blocks(properties: list[Any], depth: int, count: int) -> list[int]:
    """Which blocks stay: the first of each kind, and then the earliest others."""
    firsts: dict[str, int] = {}
    for index in range(depth):
        firsts.setdefault(repr([values[index] for values in properties if isinstance(values[index], str)]), index)
    return sorted([*dict.fromkeys([*firsts.values(), *range(depth)])][:count])
