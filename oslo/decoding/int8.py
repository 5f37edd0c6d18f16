"""8-bit copies of weights, which the native step reads in their place. csrc/cpu/decode/int8.h has the format."""

import weakref
from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from oslo.compat.torch_private import count_of_writes
from oslo.kernels import native


class Int8Copy:
    """Of one parameter: a linear layer's weight, or a stack of experts.

    Attributes:
        matrices: a native `Int8Matrix` for each of `views`, which are (out_features, in_features).
    """

    def __init__(self, parameter: Tensor, views: Sequence[Tensor]) -> None:
        self._parameter = parameter
        self._writes = count_of_writes(parameter)
        make = native.required_library("cpu").Int8Matrix
        self.matrices: list[Any] = [make(view) for view in views]

    def is_current(self) -> bool:
        """Whether the parameter has not been written to. Only for one that still lies where it did.

        A write through `.data` is not counted, so a few values are compared as well.
        """
        return count_of_writes(self._parameter) == self._writes and not self.matrices[0].is_stale()


class Int8Copies:
    """Lets the steps of one model share their copies. A copy lasts for as long as a step uses it."""

    def __init__(self) -> None:
        self._copies: weakref.WeakValueDictionary[Hashable, Int8Copy] = weakref.WeakValueDictionary()

    def __reduce__(self) -> Any:
        return type(self), ()

    def of(self, parameter: Tensor, views: Sequence[Tensor]) -> Int8Copy:
        """The parameter's copy, which is made again if the parameter has changed."""
        place = (parameter.data_ptr(), parameter.dtype, parameter.shape, parameter.stride())
        key = (id(parameter), place, id(native.library("cpu")))
        copy = self._copies.get(key)
        if copy is None or not copy.is_current():
            copy = self._copies[key] = Int8Copy(parameter, views)
        return copy
