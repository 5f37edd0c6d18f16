"""Tells whether code that runs between two tokens, such as a streamer, could change the model or look into its cache.

To do so it needs a reference to some part of them. So this follows all references from the object: its attributes, its
class's methods, and their closures and the globals that they name. Whatever cannot be followed counts as a way in.
"""

import dis
import gc
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType, ModuleType

from torch import nn
from transformers import Cache, PreTrainedTokenizerBase
from transformers.cache_utils import CacheLayerMixin

_MOST_OBJECTS = 2000
_LIBRARIES = {"numpy", "oslo", "tokenizers", "torch", "transformers", *sys.stdlib_module_names}  # which keep no model
_WAYS_TO_ANYTHING = {"__import__", "eval", "exec", "globals", "gc", "importlib", "inspect", "modules", "_getframe"}
_SCALARS = (bool, int, float, str, bytes, type(None))


def may_reach_model(callbacks: Iterable[object], is_part_of_model: Callable[[object], bool]) -> bool:
    """False only if no reference leads from the callbacks to a module, a cache or a part of the model."""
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
