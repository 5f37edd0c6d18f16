"""Notices any change to a module that the native step would otherwise pass by.

The step has the addresses of the weights and copies of the settings, and calls no hook. Each check here is one `map`
over a flat list, so that a whole model takes a fraction of a millisecond.
"""

import functools
from collections.abc import Iterable
from itertools import chain
from operator import attrgetter, is_
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig

from oslo.compat.config_view import ConfigView
from oslo.compat.torch_private import forward_hook_tables, member_tables
from oslo.compat.transformers_private import is_capturing_hook
from oslo.decoding.settings import Settings
from oslo.parallel.tensor.attention_hooks import PerHeadArguments
from oslo.parallel.tensor.guard import SliceGuard
from oslo.parallel.tensor.region import Region

_SCALARS = (bool, int, float, str, type(None))
_MODULE_STATE = frozenset(vars(nn.Module())) - {"training"}  # torch's own tables and flags
_OWN_HOOKS = (Region, PerHeadArguments, SliceGuard)  # the step does their work, or makes it needless
_size_in_bytes = attrgetter("nbytes")


class Watch:
    """Everything inside one module, as it was. It does not keep that module alive, so the module may keep it."""

    def __init__(self, root: nn.Module) -> None:
        self._modules = [module for module in root.modules() if module is not root]
        self._classes = list(map(type, self._modules))
        self._hook_tables = [*forward_hook_tables(), *chain(*map(forward_hook_tables, self._modules))]
        self._harmless_hooks: set[int] = set()
        self._root_settings = _settings_in(vars(root))

        configs = {id(config): config for module in root.modules() for config in _configs_of(module)}
        self._attributes = [vars(owner) for owner in (*self._modules, *configs.values())]
        self._tables = [*self._attributes, *chain(*map(member_tables, root.modules()))]
        self._lengths = list(map(len, self._tables))

        scalars = [(table, name) for table in self._attributes for name in _settings_in(table)]
        self._scalar_tables, self._scalar_names = _unzipped(scalars)
        self._scalars = list(map(dict.get, self._scalar_tables, self._scalar_names))

        members = [(table, name) for table in self._tables[len(self._attributes) :] for name in table]
        containers = [(table, name) for table in self._attributes for name in _containers_in(table)]
        self._member_tables, self._member_names = _unzipped([*members, *containers])
        self._members: list[Any] = list(map(dict.get, self._member_tables, self._member_names))
        self._containers = self._members[len(members) :]
        self._contents = [container.copy() for container in self._containers]

        self._tensors = [member for member in self._members if type(member) in (Tensor, nn.Parameter)]
        self._places = self._places_now()

    def has_same_members(self) -> bool:
        """Whether no module or parameter has been replaced."""
        return all(map(is_, map(dict.get, self._member_tables, self._member_names), self._members))

    def is_unchanged(self, root: nn.Module) -> bool:
        """Whether all modules, parameters and settings are the same, and each tensor lies where it did."""
        return (
            list(map(len, self._tables)) == self._lengths
            and self.has_same_members()
            and all(map(is_, map(dict.get, self._scalar_tables, self._scalar_names), self._scalars))
            and all(map(is_, map(vars(root).get, self._root_settings), self._root_settings.values()))
            and list(map(type, self._modules)) == self._classes
            and self._containers == self._contents
            and self._places_now() == self._places
        )

    def has_hooks(self, settings: Settings) -> bool:
        """Whether a hook on a module inside would miss the step."""
        tables = list(filter(None, self._hook_tables))
        if self._harmless_hooks.issuperset(chain(*tables)):
            return False
        hooks = {key: hook for table in tables for key, hook in table.items()}
        self._harmless_hooks = {key for key, hook in hooks.items() if is_harmless(hook, settings)}
        return len(self._harmless_hooks) < len(hooks)

    def storages(self) -> list[object]:
        """Whoever holds these keeps the weights' memory from being freed."""
        return list(map(Tensor.untyped_storage, self._tensors))

    def _places_now(self) -> list[object]:
        tensors = self._tensors
        return [*map(Tensor.data_ptr, tensors), *map(_size_in_bytes, tensors), *map(Tensor.stride, tensors)]


def is_harmless(hook: object, settings: Settings) -> bool:
    """Whether nothing is lost if the native step does not call it."""
    method = hook.func if isinstance(hook, functools.partial) else hook
    owner = getattr(method, "__self__", None)
    is_row_adapter = owner is not None and owner is settings.row_adapters
    return is_row_adapter or isinstance(owner, _OWN_HOOKS) or is_capturing_hook(hook)


def _configs_of(module: nn.Module) -> Iterable[PreTrainedConfig]:
    config = vars(module).get("config")
    while isinstance(config, ConfigView):
        config = config.whole_config
    return [config] if isinstance(config, PreTrainedConfig) else []


def _settings_in(attributes: dict[str, Any]) -> dict[str, object]:
    return {name: value for name, value in attributes.items() if type(value) in _SCALARS and name not in _MODULE_STATE}


def _containers_in(attributes: dict[str, Any]) -> list[str]:
    """The names of the lists and dicts of plain values, such as peft's active adapters and their scales."""
    names = []
    for name, value in attributes.items():
        if type(value) in (list, dict) and name not in _MODULE_STATE:
            items = value.values() if isinstance(value, dict) else value
            if all(type(item) in _SCALARS for item in items):
                names.append(name)
    return names


def _unzipped(pairs: list[tuple[dict[str, Any], str]]) -> tuple[list[dict[str, Any]], list[str]]:
    return [table for table, _ in pairs], [name for _, name in pairs]
