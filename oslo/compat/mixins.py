"""Gives one module instance new behaviour by moving it to a subclass of its own class.

The instance keeps its parameters, hooks and place in the tree, `isinstance` still holds, and no other instance of
the class is affected. Such a subclass is called mixed here. Its bases are always (mixin, base).
"""

import copyreg
import functools
import inspect
from typing import Any, TypeVar, cast

import torch
from torch import nn

Mixin = TypeVar("Mixin")

_mixed_classes: dict[tuple[type, type], type] = {}  # by (mixin, base)


def add_mixin(module: object, mixin: type[Mixin], **attributes: Any) -> Mixin:
    """Puts `mixin` in front of this one module's class, sets the attributes on it, and returns it."""
    module.__class__ = with_mixin(mixin, module.__class__)
    # Past nn.Module's __setattr__, which would register an attribute that is a module as a child.
    vars(module).update(attributes)
    return cast(Mixin, module)


def add_inner_mixin(module: object, mixin: type[Mixin], **attributes: Any) -> Mixin:
    """As `add_mixin`, but beneath the mixins that the module has already, so that their `super()` leads to it."""
    if not isinstance(module, mixin):
        module.__class__ = with_innermost_mixin(mixin, module.__class__)
    vars(module).update(attributes)
    return cast(Mixin, module)


def with_innermost_mixin(mixin: type, cls: type) -> Any:
    """The class that a module would have if it had been given `mixin` before all its other mixins."""
    if not hasattr(cls, "_is_mixed"):
        return with_mixin(mixin, cls)
    if not _is_mixed_class(cls):  # another library's subclass of a mixed class
        bases = (with_innermost_mixin(mixin, base) if hasattr(base, "_is_mixed") else base for base in cls.__bases__)
        return _rebased(cls, tuple(bases))
    outer, base = cls.__bases__
    return with_mixin(outer, with_innermost_mixin(mixin, base))


def with_mixin(mixin: type, base: type) -> Any:
    """The subclass of `base` that has `mixin` in front, named as `base` is, after any `mixin.name_prefix`."""
    if issubclass(base, mixin):
        return base
    if (mixin, base) not in _mixed_classes:
        _mixed_classes[mixin, base] = _make_mixed_class(mixin, base)
    return _mixed_classes[mixin, base]


def _make_mixed_class(mixin: type[Any], base: type[Any]) -> type:
    namespace: dict[str, object] = {
        "_is_mixed": True,
        "__doc__": base.__doc__,
        # transformers finds a class's source, its recorded outputs and whether it is custom code by its module.
        "__module__": base.__module__,
    }
    mixin_has_forward = getattr(mixin, "forward", nn.Module.forward) is not nn.Module.forward
    if mixin_has_forward:
        # `generate` and `Trainer` read the signature to learn which inputs the model takes.
        @functools.wraps(base.forward)
        def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            return mixin.forward(self, *args, **kwargs)

        namespace["forward"] = forward
    metaclass: Any = type(base)
    if not hasattr(base, "_is_mixed"):  # or it has inherited the metaclass already
        metaclass = _pickling_metaclass(metaclass)
    name = getattr(mixin, "name_prefix", "") + base.__name__
    return metaclass(name, (mixin, base), namespace)


def _is_mixed_class(cls: type) -> bool:
    """Whether `with_mixin` made this very class, and not only one of its ancestors."""
    return "_is_mixed" in vars(cls)


@functools.cache
def _pickling_metaclass(base_metaclass: type) -> type:
    """A metaclass whose mixed classes pickle as the call that made them, since no module holds them by name."""
    metaclass = type("Mixed", (base_metaclass,), {})

    def reduce(cls: type) -> Any:
        if _is_mixed_class(cls):
            return with_mixin, cls.__bases__
        return cls.__qualname__  # an ordinary subclass of one, which pickles by name

    copyreg.pickle(metaclass, reduce)
    return metaclass


def without_mixins(cls: type, kind: type) -> type:
    """The class that a module would have if it had never been given a mixin that is a subclass of `kind`.

    What was put on top of such a mixin stays, whether it is oslo's or, like FSDP's subclass, another library's.
    """
    if not issubclass(cls, kind):
        return cls
    if not _is_mixed_class(cls):
        return _rebased(cls, tuple(without_mixins(base, kind) for base in cls.__bases__))
    mixin, base = cls.__bases__
    base = without_mixins(base, kind)
    return base if issubclass(mixin, kind) else with_mixin(mixin, base)


def _rebased(cls: type, bases: tuple[type, ...]) -> type:
    """A copy of another library's class, on new bases. Raises if the copy would not behave as the class does."""
    namespace = {name: value for name, value in vars(cls).items() if name not in ("__dict__", "__weakref__")}
    methods = {name: value for name, value in namespace.items() if inspect.isfunction(value)}
    # A base's `__init_subclass__` may have wrapped an inherited method, as transformers' blocks do. It will again.
    wrappers = {name for name in methods if wraps_inherited(cls, name)}
    for name in wrappers:
        del namespace[name]

    class_name = cls.__name__
    for old_base, new_base in zip(cls.__bases__, bases, strict=True):
        class_name = class_name.replace(old_base.__name__, new_base.__name__)
    rebuilt = type(class_name, bases, namespace)

    # A bare `super()` is bound to the class that the method was written in.
    calls_super = any("__class__" in method.__code__.co_freevars for method in methods.values())
    lost_a_wrapper = any(name not in vars(rebuilt) for name in wrappers)
    if calls_super or lost_a_wrapper:
        raise ValueError(f"{cls.__name__} extends a class of oslo's, and cannot do without it. Remove it first.")
    return rebuilt


def wraps_inherited(cls: type, name: str) -> bool:
    """Whether the class's own method of that name is a decorator around the one that it would inherit."""
    inherited = next((vars(base)[name] for base in cls.__mro__[1:] if name in vars(base)), None)
    return inherited is not None and inspect.unwrap(vars(cls)[name]) is inspect.unwrap(inherited)


@torch.compiler.assume_constant_result
def original_classes(cls: type) -> tuple[type, ...]:
    """The class's MRO without the mixins and the mixed classes. The first entry is what the module was before oslo."""
    return _original_classes(cls)


@functools.cache
def _original_classes(cls: type) -> tuple[type, ...]:
    added: set[type] = set()
    for ancestor in cls.__mro__:
        if _is_mixed_class(ancestor):
            _, base = ancestor.__bases__
            added |= set(ancestor.__mro__) - set(base.__mro__)
    return tuple(ancestor for ancestor in cls.__mro__ if ancestor not in added)
