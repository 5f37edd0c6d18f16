"""Shrinks a config to a few thousand parameters a block, and keeps every switch that decides what the model computes.

`config_fields.py` says which fields are sizes, and how small they become. A size that is absent or 0 stays so.
"""

import math
import re
from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedConfig

from oslo.families.config_fields import DEPTH, HEADS, KV_HEADS, ConfigDict, is_rate, largest, size_limit

_BLOCK_INDICES = r"(attn_layer_indices|full_attn_idxs|hybrid_layer_ids|(moe|mlp_only|cross_attention|index)_layers)"
_SPECIAL_TOKEN = r"(pad|bos|eos|decoder_start|forced_eos|sep|cls|mask)_token_id"


def shrink(config: PreTrainedConfig, heads: int = 4, blocks: int = 4) -> PreTrainedConfig:
    """A tiny copy of the config, with at most `heads` attention heads and `blocks` blocks, and no dropout."""
    return type(config).from_dict(_shrunk(config.to_dict(), heads, blocks))


def without_dropout(config: PreTrainedConfig) -> PreTrainedConfig:
    """A copy of the config with no dropout, and with its sizes as they are."""
    return type(config).from_dict(_with_zero_rates(config.to_dict()))


def _with_zero_rates(fields: ConfigDict) -> ConfigDict:
    cleared = dict(fields)
    for name, value in fields.items():
        if isinstance(value, dict):
            cleared[name] = _with_zero_rates(value)
        elif is_rate(name, value):
            cleared[name] = type(value)(0)
    return cleared


def _shrunk(fields: ConfigDict, heads: int, blocks: int) -> ConfigDict:
    """The tiny form of a config's fields, or of a dict inside them such as a sub-config."""
    depth = largest(fields, DEPTH)
    # Lists with an entry for each block, such as `layer_types`.
    per_block = {name: value for name, value in fields.items() if _is_list(value) and len(value) == depth}
    kept_blocks = _varied_blocks(list(per_block.values()), depth, blocks)

    small = dict(fields)
    for name, value in fields.items():
        if name == "per_layer_config" and value:
            small[name] = _shrunk_block_overrides(value, kept_blocks, heads, blocks)
        elif isinstance(value, dict):
            small[name] = _shrunk(value, heads, blocks)
        elif not isinstance(name, str) or value is None or isinstance(value, bool | str):
            continue
        elif is_rate(name, value):
            small[name] = type(value)(0)
        elif re.fullmatch(_SPECIAL_TOKEN, name):
            small[name] = _small_token_id(name, value)
        elif _is_list(value) and re.fullmatch(_BLOCK_INDICES, name):
            small[name] = [new_index for new_index, old_index in enumerate(kept_blocks) if old_index in value]
        elif name in per_block:
            small[name] = _shrunk_per_block(name, value, kept_blocks, heads)
        elif type(value) is not int:
            continue
        elif re.fullmatch(DEPTH, name):
            # A shallow model gets more blocks, unless a list would then need entries for them.
            small[name] = min(value, blocks) if per_block or value == 0 else blocks
        elif re.fullmatch(KV_HEADS, name):
            small[name] = _small_kv_heads(value, largest(fields, HEADS), heads)
        elif (limit := size_limit(name, heads)) is not None:
            # The heads of a state-space layer must fill its inner size exactly, so they may have to grow.
            small[name] = limit if name.startswith("mamba_d_head") else min(value, limit)
    return small | _dependent_sizes(fields, small)


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple)


def _varied_blocks(per_block_lists: list[Sequence[Any]], depth: int, count: int) -> list[int]:
    """The indices of the `count` blocks that stay: the first of each kind, and then the earliest others.

    A block's kind is the strings that the lists have for it, such as "sliding_attention".
    """
    first_of_kind: dict[tuple[str, ...], int] = {}
    for index in range(depth):
        kind = tuple(values[index] for values in per_block_lists if isinstance(values[index], str))
        first_of_kind.setdefault(kind, index)
    firsts = list(first_of_kind.values())
    others = [index for index in range(depth) if index not in firsts]
    return sorted((firsts + others)[:count])


def _shrunk_block_overrides(overrides: ConfigDict, kept_blocks: list[int], heads: int, blocks: int) -> ConfigDict:
    """`per_layer_config`, which maps a block's index to fields of its own, for the blocks that stay."""
    return {
        kept_blocks.index(int(old_index)): _shrunk(fields, heads, blocks)
        for old_index, fields in overrides.items()
        if int(old_index) in kept_blocks
    }


def _shrunk_per_block(name: str, values: Sequence[Any], kept_blocks: list[int], heads: int) -> list[Any]:
    """The entries of the blocks that stay, each shrunk if it is a size."""
    kept = [values[index] for index in kept_blocks]
    limit = heads if name.startswith("num_attention_heads") else size_limit(name, heads)
    if limit is None:
        return kept
    return [min(value, limit) for value in kept]


def _small_token_id(name: str, token_id: Any) -> Any:
    """An id below 3, which a tiny batch leaves to the special tokens."""
    if token_id in (0, 1, 2):
        return token_id
    return {"pad_token_id": 0, "bos_token_id": 1}.get(name, 2)


def _small_kv_heads(kv_heads: int, old_heads: int, heads: int) -> int:
    """Keeps the kind of attention: multi-head, grouped-query or multi-query. `old_heads` is 0 if it is not known."""
    if kv_heads < old_heads:
        return min(kv_heads, heads // 2)
    return min(old_heads, heads) if old_heads else heads


def _dependent_sizes(fields: ConfigDict, small: ConfigDict) -> ConfigDict:
    """New values for the sizes that a config ties to others, given its fields before and after shrinking."""
    sizes: ConfigDict = {}
    if fields.get("qk_rope_head_dim") and fields.get("head_dim") == fields["qk_rope_head_dim"]:
        sizes["head_dim"] = small["qk_rope_head_dim"]
    if "expand" in fields and "num_heads" in fields:
        sizes["num_heads"] = small["expand"] * small["hidden_size"] // small["head_dim"]
    if "linear_num_key_heads" in fields and fields.get("linear_num_value_heads"):  # a delta net's heads stay grouped
        heads = small["linear_num_value_heads"]
        is_grouped = fields["linear_num_key_heads"] < fields["linear_num_value_heads"]
        sizes["linear_num_key_heads"] = math.gcd(heads, heads // 2) if is_grouped else heads
    if "attention_types" in fields:  # GPT-Neo's run-length form of its `attention_layers`
        sizes["attention_types"] = [[small["attention_layers"], 1]]
    rope = small.get("rope_parameters") or {}
    if "long_factor" in rope:  # LongRoPE has a factor for each frequency
        frequencies = len(rope["long_factor"]) * _rope_head_dim(small) // _rope_head_dim(fields)
        factors = {name: rope[name][-frequencies:] for name in ("long_factor", "short_factor")}
        sizes["rope_parameters"] = rope | factors
    return sizes


def _rope_head_dim(fields: ConfigDict) -> int:
    """The head_dim that the number of RoPE frequencies is in proportion to."""
    return (
        fields.get("qk_rope_head_dim")
        or fields.get("head_dim")
        or fields["hidden_size"] // fields["num_attention_heads"]
    )
