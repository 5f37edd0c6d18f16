"""Shrinks a config to a few thousand parameters a block, and keeps every switch that decides what the model computes.

`config_fields.py` says which fields are sizes, and how small they become. A size that is absent or 0 stays so.
"""

import re
from typing import Any

from transformers import PreTrainedConfig

from oslo.families.config_fields import (
    DEPTH,
    HEADS,
    KV_HEADS,
    TOKEN_ID,
    VOCABULARY,
    ConfigDict,
    is_rate,
    largest,
    size_limit,
)
from oslo.families.dependent_sizes import dependent_sizes
from oslo.families.kept_blocks import KeptBlocks

_SPECIAL_TOKEN = r"(pad|bos|eos|decoder_start|forced_eos|sep|cls|mask)_token_id"
# The other tokens, which mark media. Those that features replace get ids that no tiny batch of text has.
_MARKERS = {
    r"image_(token|patch)_(id|index)": VOCABULARY - 1,
    r"video_token_(id|index)": VOCABULARY - 2,
    r"audio_token_(id|index)": VOCABULARY // 2,
    r"((vision|image|im)_start|boi)_.*": VOCABULARY - 3,
    r"((vision|image|im)_end|eoi)_.*": VOCABULARY - 4,
    r".*(start|bo[as])_.*": VOCABULARY - 5,
    r".*": VOCABULARY - 6,
}


def shrink(config: PreTrainedConfig, heads: int = 4, blocks: int = 4) -> PreTrainedConfig:
    """A tiny copy of the config, with no dropout, at most `heads` attention heads, and `blocks` blocks.

    It has more blocks if the config has more kinds of them.
    """
    fields = config.to_dict()
    # A config may count its blocks in another way when it is saved.
    fields |= {name: value for name, value in vars(config).items() if name in fields and isinstance(value, int | list)}
    return type(config).from_dict(_shrunk(fields, heads, blocks))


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
    kept = KeptBlocks(fields, blocks)
    renumbered = kept.renumbered()
    # A shallow model gets more blocks, unless a list would then need entries for them.
    depth = len(kept.indices) if kept.per_block else max(blocks, len(kept.indices))

    small = dict(fields)
    for name, value in (fields | renumbered).items():
        if name == "per_layer_config" or not isinstance(name, str):
            continue
        if isinstance(value, dict):
            small[name] = _shrunk(value, heads, blocks)
        elif name in renumbered and name not in kept.per_block:
            small[name] = value
        elif type(value) is int and value and re.fullmatch(DEPTH, name):
            small[name] = min(value, depth) if kept.per_block else depth
        else:
            small[name] = _small_value(name, value, fields, heads)
    small = dependent_sizes(fields, small)
    if overrides := fields.get("per_layer_config"):  # by a block's index, the fields in which it differs
        small["per_layer_config"] = {
            kept.indices.index(int(index)): _shrunk_overrides(own, fields, small, heads)
            for index, own in overrides.items()
            if int(index) in kept.indices
        }
    return small


def _small_value(name: str, value: Any, fields: ConfigDict, heads: int) -> Any:
    """The tiny form of one of the fields, or of an entry of one that is a list."""
    if value is not None and re.fullmatch(_SPECIAL_TOKEN, name):
        return value if value in (0, 1, 2) else {"pad_token_id": 0, "bos_token_id": 1}.get(name, 2)
    if isinstance(value, list | tuple):
        return type(value)(_small_value(name, entry, fields, heads) for entry in value)
    if is_rate(name, value):
        return type(value)(0)
    if type(value) is not int:
        return value
    if re.fullmatch(TOKEN_ID, name) and value >= VOCABULARY:
        return next(marker for pattern, marker in _MARKERS.items() if re.fullmatch(pattern, name))
    if re.fullmatch(KV_HEADS, name):
        return _small_kv_heads(value, largest(fields, HEADS), heads)
    limit = heads if name.startswith("num_attention_heads") else size_limit(name, heads)
    if limit is None:
        return value
    # The heads of a state-space layer must fill its inner size exactly, so they may have to grow.
    return limit if name.startswith("mamba_d_head") else min(value, limit)


def _shrunk_overrides(own: ConfigDict, fields: ConfigDict, small: ConfigDict, heads: int) -> ConfigDict:
    """The fields of one block. Heads that are wider than the other blocks', or key heads that are fewer, stay so."""
    shrunk = {name: _small_value(name, value, fields | own, heads) for name, value in own.items()}
    if fields.get("head_dim") and own.get("head_dim", 0) > fields["head_dim"]:
        shrunk["head_dim"] = min(own["head_dim"], 2 * small["head_dim"])
    key_heads = "num_key_value_heads"
    if key_heads in own and own[key_heads] < min(fields[key_heads], largest(fields | own, HEADS)):
        shrunk[key_heads] = max(1, min(own[key_heads], small[key_heads] // 2))
    return shrunk


def _small_kv_heads(kv_heads: int, old_heads: int, heads: int) -> int:
    """Keeps the kind of attention: multi-head, grouped-query or multi-query. `old_heads` is 0 if it is not known."""
    if kv_heads < old_heads:
        return min(kv_heads, heads // 2)
    return min(old_heads, heads) if old_heads else heads
