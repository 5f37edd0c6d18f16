"""Tells whether a module still runs the code that its class was written with.

A patch made with `functools.wraps` has the name, the module and the source of the original. What it cannot copy is its
globals, which name the module that really defined it.
"""

import functools
import inspect
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch
from torch import nn

from oslo.compat.mixins import original_classes, wraps_inherited

# Those that transformers' own classes are written with.
_LIBRARIES = {"torch", "transformers", "huggingface_hub", "kernels", "typing_extensions", *sys.stdlib_module_names}


@dataclass
class ForwardCode:
    """A class's `forward`, with the methods and the functions of its file that it calls, as they were when read."""

    names: set[str] = field(default_factory=set)  # every attribute, global and variable that the code mentions
    bindings: list[tuple[Any, str, Any]] = field(default_factory=list)  # (class or module, name, function)
    patch: str | None = None  # the first function that someone else has replaced

    def is_current(self) -> bool:
        return all(getattr(holder, name, None) is function for holder, name, function in self.bindings)


_read: dict[type, ForwardCode] = {}


def package_of(cls: type) -> str:
    return cls.__module__.partition(".")[0]


def _wrappers_and_original(function: Any) -> Iterator[Any]:
    while function is not None:
        yield function
        function = getattr(function, "__wrapped__", None)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from (*code.co_names, *code.co_varnames, *code.co_cellvars)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def is_foreign(function: Any, package: str = "transformers") -> bool:
    """Whether the function, or a wrapper around it, is from outside `package` and the libraries under it."""
    for layer in _wrappers_and_original(function):
        home = layer.__globals__.get("__name__", "") if inspect.isfunction(layer) else type(layer).__module__
        if isinstance(layer, functools.partial) or home.startswith("unittest."):
            return True
        if home.partition(".")[0] not in _LIBRARIES | {package}:
            return True
    return False


def _follow(found: ForwardCode, cls: type, holder: Any, name: str) -> None:
    if any(holder is seen and name == seen_name for seen, seen_name, _ in found.bindings):
        return
    function = getattr(holder, name)
    found.bindings.append((holder, name, function))
    author = next((ancestor for ancestor in cls.__mro__ if name in vars(ancestor)), cls) if holder is cls else None
    package = package_of(author) if author else holder.__name__.partition(".")[0]
    if is_foreign(function, package):
        found.patch = found.patch or f"{(author or holder).__name__}.{name}"

    original = inspect.unwrap(function)
    file = sys.modules.get(getattr(original, "__module__", ""))
    if not inspect.isfunction(original) or (holder is not cls and file is not holder):
        return  # a helper from another file
    for used in dict.fromkeys(_names_in(original.__code__)):
        found.names.add(used)
        if inspect.isfunction(inspect.getattr_static(cls, used, None)) and not hasattr(nn.Module, used):
            _follow(found, cls, cls, used)
        elif file is not None and inspect.isroutine(vars(file).get(used)):
            _follow(found, cls, file, used)


def forward_code(cls: type) -> ForwardCode:
    """For a class without oslo's mixins. Asking again costs a few comparisons, unless something has been replaced."""
    if cls not in _read or not _read[cls].is_current():
        found = ForwardCode()
        _follow(found, cls, cls, "forward")
        _read[cls] = found
    return _read[cls]


def class_patch(module: nn.Module) -> str | None:
    """The name of a function that the module's class runs, and that someone has replaced."""
    return forward_code(original_classes(type(module))[0]).patch


def patch_of(module: nn.Module) -> str | None:
    """As `class_patch`, and also a `forward` that was assigned to this one module."""
    if "forward" in vars(module):
        return f"the forward of one {original_classes(type(module))[0].__name__}"
    return class_patch(module)


def author_of(module: nn.Module) -> type:
    """The class whose `forward` the module runs."""
    return _author(original_classes(type(module)))


def _author(classes: tuple[type, ...]) -> type:
    """transformers gives each subclass of a block a `forward`, which only adds checkpointing to the inherited one."""
    owners = (cls for cls in classes if "forward" in vars(cls))
    return next(cls for cls in owners if not wraps_inherited(cls, "forward") or is_foreign(vars(cls)["forward"]))


@torch.compiler.disable
def is_stock(module: nn.Module) -> bool:
    """Whether the module's class runs transformers' code, as transformers wrote it."""
    return package_of(author_of(module)) == "transformers" and class_patch(module) is None
