"""Notices any change to a module that the native step would otherwise pass by, and any callback that could make one.

The step has the addresses of the weights and copies of the settings, and calls no hook. It is not known which
attributes matter, so all count: every dict and list inside the module must hold the very objects that it held.
"""

import dis
import functools
import gc
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from operator import attrgetter, is_
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.cache_utils import CacheLayerMixin

from oslo.compat.config_view import ConfigView
from oslo.compat.torch_private import count_of_writes, forward_hook_tables, member_tables
from oslo.compat.transformers_private import is_capturing_hook, only_asks_for_gradients
from oslo.decoding.settings import DecodingSettings
from oslo.kernels import native
from oslo.mixers.attention.hooks import PerHeadArguments
from oslo.parallel.tensor.exposure import SliceGuard
from oslo.parallel.tensor.region import Region

# The attribute in which a model notes how its images shift the positions. `generate` sets it anew, and only a call
# without `position_ids` reads it, which the step then does not take.
POSITION_OFFSETS = "rope_deltas"

_UNWATCHED = frozenset([*vars(nn.Module()), POSITION_OFFSETS])  # with torch's own tables and flags
_CONFIGS = (PreTrainedConfig, ConfigView)
_ROOT_SETTINGS = (int, float, str, tuple, list, dict, type(None), Tensor, *_CONFIGS)
_OWN_HOOKS = (Region, PerHeadArguments, SliceGuard)  # the step does their work, or makes it needless
_size_in_bytes = attrgetter("nbytes")
_MOST_OBJECTS = 2000
_LIBRARIES = {"numpy", "oslo", "tokenizers", "torch", "transformers", *sys.stdlib_module_names}  # which keep no model
_WAYS_TO_ANYTHING = {"__import__", "eval", "exec", "globals", "gc", "importlib", "inspect", "modules", "_getframe"}
_SCALARS = (bool, int, float, str, bytes, type(None))


class Watch:
    """Everything inside one module, as it was. It does not keep that module alive, so the module may keep it."""

    def __init__(self, root: nn.Module) -> None:
        self._modules = [module for module in root.modules() if module is not root]
        self._classes = list(map(type, [root, *self._modules]))
        self._hook_tables = self._hook_tables_now()
        self._harmless_hooks: set[int] = set()
        self._with_offsets = [vars(module) for module in self._modules if POSITION_OFFSETS in vars(module)]
        self._settings = self._settings_now(root)

        self._found: dict[int, Any] = {id(module): module for module in self._modules}
        self._found |= {
            id(vars(module)): vars(module) for module in self._modules if POSITION_OFFSETS not in vars(module)
        }
        for module in (root, *self._modules):
            self._add([value for name, value in vars(module).items() if name not in _UNWATCHED])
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
        self._places = _places_of(self._tensors)
        self._state_of_constants = self._constants_now()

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
        settings = self._settings_now(root)
        return (
            native.required_library("cpu").hold_same_items(self._containers, self._items)
            and len(settings) == len(self._settings)
            and all(map(is_, settings, self._settings))
            and list(map(type, [root, *self._modules])) == self._classes
            and self._sets == self._set_copies
        )

    def has_same_tensors(self) -> bool:
        """Whether each tensor lies where it did."""
        return _places_of(self._tensors) == self._places

    def has_same_constants(self) -> bool:
        """Whether no tensor but a parameter has been moved or written to."""
        return self._constants_now() == self._state_of_constants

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

    def _settings_now(self, root: nn.Module) -> list[object]:
        """The names and values of the attributes whose dicts are not compared whole."""
        items = [item for attributes in self._with_offsets for item in attributes.items()]
        return [*_settings_of(root), *(part for item in items if item[0] != POSITION_OFFSETS for part in item)]

    def _hook_tables_now(self) -> list[dict[int, Any]]:
        return [*forward_hook_tables(), *chain(*map(forward_hook_tables, self._modules))]

    def _constants_now(self) -> list[object]:
        return [*_places_of(self._constants), *map(count_of_writes, self._constants)]


def _places_of(tensors: list[Tensor]) -> list[object]:
    return [*map(Tensor.data_ptr, tensors), *map(_size_in_bytes, tensors), *map(Tensor.stride, tensors)]


def is_harmless(hook: object, settings: DecodingSettings) -> bool:
    """Whether nothing is lost if the native step does not call it."""
    method = hook.func if isinstance(hook, functools.partial) else hook
    owner = getattr(method, "__self__", None)
    is_row_adapter = owner is not None and owner is settings.row_adapters
    return is_row_adapter or isinstance(owner, _OWN_HOOKS) or is_capturing_hook(hook) or only_asks_for_gradients(hook)


def _items_of(container: dict[Any, Any] | list[Any]) -> tuple[object, ...]:
    """In the form that the native `hold_same_items` compares."""
    return tuple(chain(*dict.items(container)) if isinstance(container, dict) else container)


def _settings_of(root: nn.Module) -> list[object]:
    """The names and values of its attributes, but for such as its decoder, and methods that peft binds anew."""
    return [part for item in vars(root).items() if isinstance(item[1], _ROOT_SETTINGS) for part in item]


def may_reach_model(callbacks: Iterable[object], is_part_of_model: Callable[[object], bool]) -> bool:
    """False only if no reference leads from the callbacks to a module, a cache or a part of the model.

    Code that runs between two tokens, such as a streamer, needs one to change the model or look into its cache. So
    this follows each object's attributes, its class's methods, and their closures and the globals that they name.
    Whatever cannot be followed counts as a way in.
    """
    waiting = list(callbacks)
    seen: dict[int, object] = {}
    while waiting:
        value = waiting.pop()
        if id(value) in seen or _is_dead_end(value):
            continue
        seen[id(value)] = value
        is_way_in = isinstance(value, nn.Module | Cache | CacheLayerMixin | ModuleType) or is_part_of_model(value)
        if is_way_in or len(seen) > _MOST_OBJECTS:
            return True
        if isinstance(value, weakref.ref):
            waiting.append(value())
        if not isinstance(value, FunctionType):
            waiting += gc.get_referents(value)
            continue
        waiting += [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
        if not _is_library(value.__globals__.get("__name__", "")):  # or it is a decorator, around anyone's function
            instructions = list(_instructions(value.__code__))
            names = {one.argval for one in instructions if one.opcode in dis.hasname}
            if names & _WAYS_TO_ANYTHING or any(one.opname == "IMPORT_NAME" for one in instructions):
                return True
            waiting += [value.__globals__.get(one.argval) for one in instructions if one.opname == "LOAD_GLOBAL"]
    return False


def _is_dead_end(value: object) -> bool:
    if isinstance(value, ModuleType):
        return _is_library(value.__name__)
    if isinstance(value, type):
        return _is_library(value.__module__)
    return type(value) in _SCALARS or isinstance(value, PreTrainedTokenizerBase)


def _is_library(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
