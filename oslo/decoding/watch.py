"""Notices any change to a module that the native step would otherwise pass by.

The step has the addresses of the weights and copies of the settings, and calls no hook. It is not known which
attributes matter, so all count: every dict and list inside the module must hold the very objects that it held.
"""

import functools
from collections.abc import Iterable
from itertools import chain
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from oslo.compat.config_view import ConfigView
from oslo.compat.torch_private import count_of_writes, forward_hook_tables, member_tables
from oslo.compat.transformers_private import is_capturing_hook
from oslo.decoding.settings import DecodingSettings
from oslo.kernels import native
from oslo.mixers.attention.hooks import PerHeadArguments
from oslo.parallel.tensor.guard import SliceGuard
from oslo.parallel.tensor.region import Region

_MODULE_STATE = frozenset(vars(nn.Module()))  # torch's own tables and flags
_CONFIGS = (PreTrainedConfig, ConfigView)
_ROOT_SETTINGS = (int, float, str, tuple, list, dict, type(None), Tensor, *_CONFIGS)
_OWN_HOOKS = (Region, PerHeadArguments, SliceGuard)  # the step does their work, or makes it needless
_size_in_bytes = attrgetter("nbytes")


class Watch:
    """Everything inside one module, as it was. It does not keep that module alive, so the module may keep it."""

    def __init__(self, root: nn.Module) -> None:
        self._modules = [module for module in root.modules() if module is not root]
        self._classes = list(map(type, [root, *self._modules]))
        self._hook_tables = self._hook_tables_now()
        self._harmless_hooks: set[int] = set()
        self._root_settings = _settings_of(root)

        self._found: dict[int, Any] = {id(module): module for module in self._modules}
        self._found |= {id(vars(module)): vars(module) for module in self._modules}
        for module in (root, *self._modules):
            self._add([value for name, value in vars(module).items() if name not in _MODULE_STATE])
            self._add(member_tables(module))
        self._containers = [value for value in self._found.values() if isinstance(value, dict | list)]
        self._items = list(map(_items_of, self._containers))
        self._child_tables = [member_tables(module)[0] for module in (root, *self._modules)]
        self._children = list(map(_items_of, self._child_tables))
        self._sets = [value for value in self._found.values() if isinstance(value, set)]
        self._set_copies = list(map(set, self._sets))

        tensors = [value for value in self._found.values() if type(value) in (Tensor, nn.Parameter)]
        self._tensors = [tensor for tensor in tensors if tensor.layout is torch.strided]
        # A number may have been read from one of these. No parameter is read that way.
        self._constants = [tensor for tensor in self._tensors if type(tensor) is Tensor]
        self._places = self._places_now()

    def _add(self, values: Iterable[object]) -> None:
        """Notes the containers, configs and tensors among the values, and those inside them."""
        for value in values:
            if id(value) in self._found or not isinstance(value, (dict, list, tuple, set, Tensor, *_CONFIGS)):
                continue
            self._found[id(value)] = value
            if isinstance(value, _CONFIGS):
                self._add([vars(value)])
            elif isinstance(value, dict | list | tuple):
                self._add(value.values() if isinstance(value, dict) else value)

    def has_same_modules(self) -> bool:
        """Whether `has_hooks` still looks in the right places."""
        has_same_children = native.required_library("cpu").hold_same_items(self._child_tables, self._children)
        return has_same_children and all(map(is_, self._hook_tables_now(), self._hook_tables))

    def has_same_objects(self, root: nn.Module) -> bool:
        """Whether no module, parameter or setting has been added, removed or replaced."""
        settings = _settings_of(root)
        return (
            native.required_library("cpu").hold_same_items(self._containers, self._items)
            and len(settings) == len(self._root_settings)
            and all(map(is_, settings, self._root_settings))
            and list(map(type, [root, *self._modules])) == self._classes
            and self._sets == self._set_copies
        )

    def has_same_tensors(self) -> bool:
        """Whether each tensor lies where it did, and none but a parameter has been written to."""
        return self._places_now() == self._places

    def has_hooks(self, settings: DecodingSettings) -> bool:
        """Whether a hook on a module inside would miss the step."""
        tables = list(filter(None, self._hook_tables))
        if self._harmless_hooks.issuperset(chain(*tables)):
            return False
        hooks = {key: hook for table in tables for key, hook in table.items()}
        self._harmless_hooks = {key for key, hook in hooks.items() if is_harmless(hook, settings)}
        return len(self._harmless_hooks) < len(hooks)

    def covers(self, value: object) -> bool:
        """Whether a change to this object, or through it, could be a change to the module."""
        if isinstance(value, Tensor) and value.layout is torch.strided:
            return id(value) in self._found or id(value.untyped_storage()) in self._storage_ids
        return id(value) in self._found and not isinstance(value, tuple)

    @functools.cached_property
    def _storage_ids(self) -> set[int]:
        return {id(tensor.untyped_storage()) for tensor in self._tensors}

    def _hook_tables_now(self) -> list[dict[int, Any]]:
        return [*forward_hook_tables(), *chain(*map(forward_hook_tables, self._modules))]

    def _places_now(self) -> list[object]:
        tensors = self._tensors
        places = [*map(Tensor.data_ptr, tensors), *map(_size_in_bytes, tensors), *map(Tensor.stride, tensors)]
        return [*places, *map(count_of_writes, self._constants)]


def is_harmless(hook: object, settings: DecodingSettings) -> bool:
    """Whether nothing is lost if the native step does not call it."""
    method = hook.func if isinstance(hook, functools.partial) else hook
    owner = getattr(method, "__self__", None)
    is_row_adapter = owner is not None and owner is settings.row_adapters
    return is_row_adapter or isinstance(owner, _OWN_HOOKS) or is_capturing_hook(hook)


def _items_of(container: dict[Any, Any] | list[Any]) -> tuple[object, ...]:
    """In the form that the native `hold_same_items` compares."""
    return tuple(chain(*dict.items(container)) if isinstance(container, dict) else container)


def _settings_of(root: nn.Module) -> list[object]:
    """The names and values of its attributes, but for such as its decoder, and methods that peft binds anew."""
    return [part for item in vars(root).items() if isinstance(item[1], _ROOT_SETTINGS) for part in item]
