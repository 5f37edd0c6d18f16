"""A digest of what a config makes a model compute, as opposed to how large it makes it."""

import hashlib
import json
import re
from typing import Any

from transformers import PreTrainedConfig

from oslo.families.shrink import HEADS, KEY_HEADS, is_size

_NO_SWITCH = re.compile(
    r"_.*|.*_token_id|.*(drop|jitter).*|architectures|auto_map|dtype|id2label|label2id|initializer_\w+|problem_type"
    r"|quantization_config|task_specific_params|transformers_version|use_cache"
)


def switches_of(config: PreTrainedConfig) -> str:
    """The same for two configs that differ only in sizes, rates, names and token ids."""
    described = json.dumps(_described(config.to_dict()), sort_keys=True, default=repr)
    return hashlib.blake2b(described.encode(), digest_size=8).hexdigest()


def _described(stored: dict[Any, Any]) -> dict[str, Any]:
    def most(pattern: str) -> int:
        return max((v for name, v in stored.items() if re.fullmatch(pattern, str(name)) and type(v) is int), default=0)

    switches = {
        str(name): _kind(str(name), value) for name, value in stored.items() if not _NO_SWITCH.fullmatch(str(name))
    }
    return switches | {"groups its heads": most(KEY_HEADS) < most(HEADS)}


def _kind(name: str, value: Any) -> Any:
    """Of a size or a factor, code asks at most whether it is 0 or 1."""
    if isinstance(value, dict):
        return _described(value)
    if isinstance(value, list | tuple):
        return sorted({repr(_kind(name, entry)) for entry in value})
    if isinstance(value, float) or (type(value) is int and is_size(name)):
        return int(value) if value in (0, 1) else "other"
    return value
