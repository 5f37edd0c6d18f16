"""Gives one module instance new behaviour by moving it to a subclass of its own class.

The instance keeps its parameters, hooks and place in the tree, `isinstance` still holds, and no other instance of
the class is affected.
"""

import copyreg
import functools
import inspect
from typing import Any, TypeVar

import torch
from torch import nn

M = TypeVar("M")

_made: dict[tuple[type, type], type] = {}


@functools.cache
def _metaclass(base: Any) -> type:
    """A metaclass whose classes pickle as the call that made them, since no module holds them by name."""
    metaclass = type("Mixed", (base,), {})

    def reduce(cls: Any) -> Any:
        return (with_mixin, cls.__bases__) if "_is_mixed" in vars(cls) else cls.__qualname__

    copyreg.pickle(metaclass, reduce)
    return metaclass


def with_mixin(mixin: type, base: type) -> Any:
    """The subclass of `base` that has `mixin` in front, named `mixin.name_prefix` + the name of `base`."""
    if issubclass(base, mixin):
        return base
    if (mixin, base) not in _made:
        _made[mixin, base] = _make(mixin, base)
    return _made[mixin, base]


def _make(mixin: Any, base: Any) -> type:
    namespace = {
        "_is_mixed": True,
        "__doc__": base.__doc__,
        # transformers finds a class's source, its recorded outputs and whether it is custom code by its module.
        "__module__": base.__module__,
    }
    if getattr(mixin, "forward", nn.Module.forward) is not nn.Module.forward:
        # `generate` and `Trainer` read the signature to learn which inputs the model takes.
        @functools.wraps(base.forward)
        def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            return mixin.forward(self, *args, **kwargs)

        namespace["forward"] = forward
    metaclass: Any = type(base)
    if not hasattr(base, "_is_mixed"):
        metaclass = _metaclass(metaclass)
    return metaclass(getattr(mixin, "name_prefix", "") + base.__name__, (mixin, base), namespace)


def add_mixin(module: Any, mixin: type[M], **attributes: Any) -> M:
    module.__class__ = with_mixin(mixin, module.__class__)
    # Past nn.Module's __setattr__, which would register an attribute that is a module as a child.
    vars(module).update(attributes)
    return module


def without_mixins(cls: type, kind: type) -> type:
    """The class that a module would have if it had never been given a mixin of that kind.

    What was put on top of such a mixin stays, whether it is oslo's or, like FSDP's subclass, another library's.
    """
    if not issubclass(cls, kind):
        return cls
    if "_is_mixed" in vars(cls):
        mixin, base = cls.__bases__
        base = without_mixins(base, kind)
        return base if issubclass(mixin, kind) else with_mixin(mixin, base)

    namespace = {name: value for name, value in vars(cls).items() if name not in ("__dict__", "__weakref__")}
    methods = {name: value for name, value in namespace.items() if inspect.isfunction(value)}
    # A base's `__init_subclass__` may have wrapped an inherited method, as transformers' blocks do. It will again.
    rewrapped = {name for name in methods if wraps_inherited(cls, name)}
    class_name = cls.__name__
    bases = tuple(without_mixins(base, kind) for base in cls.__bases__)
    for old, new in zip(cls.__bases__, bases, strict=True):
        class_name = class_name.replace(old.__name__, new.__name__)
    rebuilt = type(class_name, bases, {name: value for name, value in namespace.items() if name not in rewrapped})

    calls_super = any("__class__" in method.__code__.co_freevars for method in methods.values())
    if calls_super or not rewrapped <= vars(rebuilt).keys():
        raise ValueError(f"{cls.__name__} extends a class of oslo's, and cannot do without it. Remove it first.")
    return rebuilt


def wraps_inherited(cls: type, name: str) -> bool:
    """Whether the class's own method of that name is a decorator around the one that it would inherit."""
    inherited = next((vars(base)[name] for base in cls.__mro__[1:] if name in vars(base)), None)
    return inherited is not None and inspect.unwrap(vars(cls)[name]) is inspect.unwrap(inherited)


@functools.cache
def _original_classes(cls: type) -> tuple[type, ...]:
    mixed = [ancestor for ancestor in cls.__mro__ if "_is_mixed" in vars(ancestor)]
    added = {part for made in mixed for part in made.__mro__ if part not in made.__bases__[1].__mro__}
    return tuple(ancestor for ancestor in cls.__mro__ if ancestor not in added)


@torch.compiler.assume_constant_result
def original_classes(cls: type) -> tuple[type, ...]:
    """The class and its ancestors, without the mixins and the classes made from them."""
    return _original_classes(cls)
