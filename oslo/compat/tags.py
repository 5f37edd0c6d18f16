"""Attaches a tag to one tensor, which then sees each torch function that the tensor is given to.

As a mixin does to a module, it moves the instance to a subclass of its own class. So the tensor keeps its identity,
its memory and its place in autograd, and may be a parameter or a DTensor. A tag is never pickled.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _foreach_utils

from oslo.nested import tensors_in

_TAG = "_oslo_tag"  # the tensor's attribute
DTENSOR_METHODS = ("to_local", "full_tensor", "redistribute")  # which a tag sees as if they were torch functions
TaggedFunction = Callable[..., Any]

# In its body, tagged tensors compute as plain ones.
ignoring_tags = torch._C.DisableTorchFunctionSubclass


class Tag:
    def run(self, tensor: Tensor, function: TaggedFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Takes the place of a call whose first tagged argument is `tensor`. Tags are ignored while it runs."""
        return function(*args, **kwargs)

    def before_pickling(self) -> None:
        """May raise."""


class _Tagged:
    __slots__ = ()

    @classmethod
    def __torch_function__(cls, function: TaggedFunction, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with ignoring_tags():
            tensor = next((given for given in tensors_in((args, kwargs)) if isinstance(given, _Tagged)), None)
            if tensor is None:
                return function(*args, **kwargs)
            return vars(tensor)[_TAG].run(tensor, function, args, kwargs)

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        vars(self)[_TAG].before_pickling()
        return _twin(self).__reduce_ex__(protocol)

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Tensor:
        copied = copy.deepcopy(_twin(self), memo)
        # Parameters are copied with their model, whose own code must find them plain.
        return copied if isinstance(self, nn.Parameter) else add_tag(copied, vars(self)[_TAG])

    def __repr__(self: Any) -> str:
        return repr(_twin(self))


def _twin(tensor: Tensor) -> Tensor:
    """The tensor as it would be without its tag, in the same memory."""
    with ignoring_tags():
        if isinstance(tensor, nn.Parameter):
            return nn.Parameter(tensor.detach(), tensor.requires_grad)
        return tensor.detach().requires_grad_(tensor.requires_grad)


def _through_tag(method: TaggedFunction) -> TaggedFunction:
    @functools.wraps(method)
    def with_alias(*args: Any, **kwargs: Any) -> Tensor:
        result = method(*args, **kwargs)
        return result.view_as(result)  # it may be the DTensor's own local tensor, which must get no tag

    return lambda *args, **kwargs: _Tagged.__torch_function__(with_alias, (), args, kwargs)


@functools.cache
def _tagged_class(base: type) -> type:
    methods = {name: _through_tag(getattr(base, name)) for name in DTENSOR_METHODS if hasattr(base, name)}
    cls: Any = type(base)(base.__name__, (_Tagged, base), methods)
    # As DTensor does. Otherwise torch's clipping would launch a kernel for each tensor, in place of one for all.
    if base in _foreach_utils._foreach_supported_types:
        _foreach_utils._foreach_supported_types.append(cls)
    return cls


def add_tag(tensor: Tensor, tag: Tag) -> Tensor:
    """Replaces any tag that the tensor has, and returns the tensor."""
    vars(tensor)[_TAG] = tag
    if not isinstance(tensor, _Tagged):
        tensor.__class__ = _tagged_class(type(tensor))
    return tensor


def tag_of(tensor: object) -> Tag | None:
    return vars(tensor)[_TAG] if isinstance(tensor, _Tagged) else None


def remove_tag(tensor: Tensor) -> None:
    if isinstance(tensor, _Tagged):
        tensor.__class__ = type(tensor).__bases__[1]
        del vars(tensor)[_TAG]


def untagged(tensor: Tensor) -> Tensor:
    """`tensor.detach()`, with no tag."""
    with ignoring_tags():
        return tensor.detach()


def name_of(function: TaggedFunction) -> str:
    """Such as "matmul" for torch's function and for the method, or "T" for reading that attribute."""
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", name) if name == "__get__" else name  # type: ignore[attr-defined]


def new_tensors(result: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that a call has returned, but for those that it was given, as by an operation in place."""
    returned = list(tensors_in(result))
    if not returned:
        return []
    given = set(map(id, tensors_in((args, kwargs))))
    return [tensor for tensor in returned if id(tensor) not in given]
