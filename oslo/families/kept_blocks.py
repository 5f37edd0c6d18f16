"""Chooses the blocks of a config that stay in its tiny form, and renumbers the fields that speak of blocks."""

import re
from collections.abc import Hashable
from typing import Any

from oslo.families.config_fields import DEPTH, ConfigDict, largest

# Lists of some blocks' numbers, and the number of the first block in each.
_MEMBERS = {
    r"attn_layer_indices|full_attn_(idxs|layers)|(hybrid|local)_layer_ids": 0,
    r"(moe|mlp_only|cross_attention|index|rope_scaling)_layers": 0,
    r"(fullatt_block|global_attn|deepstack_visual)_indexes|intermediate_layers_indices": 0,
    r"ple_layer_ids": 1,
}
_KEY_SOURCES = "kv_source_layers"  # for each block, the one whose keys it reads
_LAST_THAT_SHARE_KEYS = "num_kv_shared_layers"


class KeptBlocks:
    """The first block of each kind, and then the earliest others until there are `count`."""

    def __init__(self, fields: ConfigDict, count: int) -> None:
        self._fields = fields
        lists = {name: value for name, value in fields.items() if isinstance(value, list | tuple)}
        self._members = {name: first for name in lists if (first := _first_number(name)) is not None}
        self.depth = largest(fields, DEPTH) or len(lists.get("layers_block_type", ()))
        # Lists with an entry for each block, such as `layer_types`.
        self.per_block = {
            name: value for name, value in lists.items() if 0 < len(value) == self.depth and name not in self._members
        }

        kinds: dict[Hashable, int] = {}
        for index in range(self.depth):
            kinds.setdefault(self._kind(index), index)
        if fields.get("per_layer_config") and self.depth:  # such a config may insist on the kind of its last block
            kinds[self._kind(self.depth - 1)] = self.depth - 1
        needed = set(kinds.values())
        if _KEY_SOURCES in self.per_block:
            needed |= {fields[_KEY_SOURCES][index] for index in needed}
        others = [index for index in range(self.depth) if index not in needed]
        self.indices = sorted([*needed, *others[: max(0, count - len(needed))]])

    def _kind(self, index: int) -> Hashable:
        fields = self._fields
        words = [values[index] for values in self.per_block.values() if isinstance(values[index], str)]
        lists = [name for name, first in self._members.items() if index + first in fields[name]]
        reads_keys = _KEY_SOURCES in self.per_block and fields[_KEY_SOURCES][index] != index
        # The "hybrid" blocks after the first borrow its weights.
        borrows = "hybrid" in words and any("hybrid" in values[:index] for values in self.per_block.values())
        return *words, *lists, reads_keys or self._shares_keys(index), borrows

    def _shares_keys(self, index: int) -> bool:
        return index >= self.depth - (self._fields.get(_LAST_THAT_SHARE_KEYS) or 0)

    def renumbered(self) -> ConfigDict:
        """New values for the fields that list or count blocks."""
        fields = self._fields
        small: dict[str, Any] = {
            name: [values[index] for index in self.indices] for name, values in self.per_block.items()
        }
        for name, first in self._members.items():
            small[name] = [new + first for new, old in enumerate(self.indices) if old + first in fields[name]]
        if _KEY_SOURCES in self.per_block:
            small[_KEY_SOURCES] = [self.indices.index(source) for source in small[_KEY_SOURCES]]
        if fields.get(_LAST_THAT_SHARE_KEYS):
            small[_LAST_THAT_SHARE_KEYS] = sum(self._shares_keys(index) for index in self.indices)
        return small


def _first_number(name: object) -> int | None:
    return next((first for pattern, first in _MEMBERS.items() if re.fullmatch(pattern, str(name))), None)
