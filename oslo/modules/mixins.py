"""Gives one module instance new behaviour by moving it to a subclass of its own class.

The instance keeps its parameters, hooks and place in the tree, `isinstance` still holds, and no other instance of
the class is affected.
"""

import copyreg
import functools
from typing import Any, TypeVar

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


def remove_mixin(module: nn.Module) -> None:
    """Undoes the last `add_mixin`."""
    module.__class__ = type(module).__bases__[1]


def original_classes(cls: type) -> list[type]:
    """The class and its ancestors, without the mixins and the classes made from them."""
    mixed = [ancestor for ancestor in cls.__mro__ if "_is_mixed" in vars(ancestor)]
    added = {part for made in mixed for part in made.__mro__ if part not in made.__bases__[1].__mro__}
    return [ancestor for ancestor in cls.__mro__ if ancestor not in added]
