"""A digest of a config's switches: the fields that decide what a model computes, as opposed to how large it is.

A check that passed for one config holds for every config with the same digest. `verified.json` stores digests, so a
change in how they are made needs a new sweep.
"""

import hashlib
import json
import re
from typing import Any

from transformers import PreTrainedConfig

from oslo.families.config_fields import HEADS, KV_HEADS, ConfigDict, is_size, largest

_NOT_A_SWITCH = re.compile(
    r"_.*|.*_token_id|.*(drop|jitter).*|architectures|auto_map|dtype|id2label|label2id|initializer_\w+|problem_type"
    r"|quantization_config|task_specific_params|transformers_version|use_cache"
)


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
