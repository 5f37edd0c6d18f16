"""Tells whether a module still runs the code that its class was written with, or someone has monkey-patched it.

A patch made with `functools.wraps` has the name, the module and the source of the original. What it cannot copy is its
globals, which name the module that really defined it.
"""

import functools
import inspect
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

from oslo.compat.mixins import original_classes, wraps_inherited

# The packages that transformers' own classes are written with. Their functions and decorators are no patch.
_LIBRARIES = {"torch", "transformers", "huggingface_hub", "kernels", "typing_extensions", *sys.stdlib_module_names}


class Binding(NamedTuple):
    """The function that `holder.<name>` was when it was read."""

    holder: type | ModuleType
    name: str
    function: object


@dataclass
class ForwardCode:
    """A class's `forward`, with the methods and the functions of its file that it calls, as they were when read."""

    names: set[str] = field(default_factory=set)  # every attribute, global and variable that the code mentions
    bindings: list[Binding] = field(default_factory=list)
    patch: str | None = None  # the name of the first function that someone else has replaced

    def is_current(self) -> bool:
        """Whether none of the functions has been replaced since."""
        return all(getattr(holder, name, None) is function for holder, name, function in self.bindings)


_code_by_class: dict[type, ForwardCode] = {}


def package_of(cls: type) -> str:
    """The top-level package that defines the class, such as "transformers"."""
    return cls.__module__.partition(".")[0]


def is_foreign(function: object, package: str = "transformers") -> bool:
    """Whether the function, or a decorator around it, is from outside `package` and the libraries under it."""
    for layer in _wrappers_and_original(function):
        defined_in = layer.__globals__.get("__name__", "") if inspect.isfunction(layer) else type(layer).__module__
        # A partial and a mock are the standard library's, but run anyone's code.
        if isinstance(layer, functools.partial) or defined_in.startswith("unittest."):
            return True
        defining_package = defined_in.partition(".")[0]
        if defining_package != package and defining_package not in _LIBRARIES:
            return True
    return False


def _wrappers_and_original(function: object) -> Iterator[object]:
    while function is not None:
        yield function
        function = getattr(function, "__wrapped__", None)


def forward_code(cls: type) -> ForwardCode:
    """What the `forward` of a class without oslo's mixins runs. It is read again only if a function was replaced."""
    if cls not in _code_by_class or not _code_by_class[cls].is_current():
        code = ForwardCode()
        _follow(code, cls, cls, "forward")
        _code_by_class[cls] = code
    return _code_by_class[cls]


def _follow(code: ForwardCode, cls: type, holder: Any, name: str) -> None:
    """Adds the function `holder.<name>` to `code`, and then each function that it mentions.

    `holder` is `cls` for a method, and a Python module for a function at the top level of a file.
    """
    if any(binding.holder is holder and binding.name == name for binding in code.bindings):
        return
    function = getattr(holder, name)
    code.bindings.append(Binding(holder, name, function))

    is_method = holder is cls
    if is_method:
        owner = next((ancestor for ancestor in cls.__mro__ if name in vars(ancestor)), cls)
        package = package_of(owner)
    else:
        owner = holder
        package = holder.__name__.partition(".")[0]
    if code.patch is None and is_foreign(function, package):
        code.patch = f"{owner.__name__}.{name}"

    original = inspect.unwrap(function)
    file = sys.modules.get(getattr(original, "__module__", ""))
    is_imported_helper = not is_method and file is not holder
    if not inspect.isfunction(original) or is_imported_helper:
        return
    for mentioned in dict.fromkeys(names_in(original.__code__)):
        code.names.add(mentioned)
        if inspect.isfunction(inspect.getattr_static(cls, mentioned, None)) and not hasattr(nn.Module, mentioned):
            _follow(code, cls, cls, mentioned)
        elif file is not None and inspect.isroutine(vars(file).get(mentioned)):
            _follow(code, cls, file, mentioned)


def names_in(bytecode: CodeType) -> Iterator[str]:
    """Every name that a function mentions, in its nested functions and comprehensions too."""
    yield from (*bytecode.co_names, *bytecode.co_varnames, *bytecode.co_cellvars)
    for constant in bytecode.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)


def class_patch(module: nn.Module) -> str | None:
    """The name of a function that the module's class runs and that someone has replaced, or None if there is none."""
    return forward_code(original_classes(type(module))[0]).patch


def patch_of(module: nn.Module) -> str | None:
    """Names what is patched in the module's class, or a `forward` assigned to this one instance. None if nothing is."""
    if "forward" in vars(module):
        return f"the forward of one {original_classes(type(module))[0].__name__}"
    return class_patch(module)


def author_of(module: nn.Module) -> type:
    """The class that defines the `forward` which the module runs, leaving oslo's mixins aside."""
    return next(cls for cls in original_classes(type(module)) if _defines_forward(cls))


def _defines_forward(cls: type) -> bool:
    """Whether the class has a `forward` of its own.

    transformers gives one to each subclass of a block, but that only adds checkpointing to the inherited one.
    """
    if "forward" not in vars(cls):
        return False
    return not wraps_inherited(cls, "forward") or is_foreign(vars(cls)["forward"])


@torch.compiler.disable
def is_stock(module: nn.Module) -> bool:
    """Whether the module's class runs transformers' code, as transformers wrote it."""
    return package_of(author_of(module)) == "transformers" and class_patch(module) is None
