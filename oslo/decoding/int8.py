"""8-bit copies of weights, which the native step reads in their place. csrc/cpu/decode/int8.h has the format.

torch does not count every write to a tensor, so a copy is judged by the weight's values, of which it has a hash for
each row. All rows are compared for each answer, and after a prompt, a training pass or an optimizer's step. Between two
tokens of one answer that would cost more than the copies save. There torch's count is compared, and another share of
each weight's rows for each token.
"""

import functools
import weakref
from collections.abc import Hashable, Sequence

from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from oslo.compat.torch_private import count_of_writes
from oslo.kernels import native

_BYTES_PER_TOKEN = 1 << 19  # of the weights that are compared between two tokens
_doubts = 0  # how often all rows have been due. Any optimizer may hold any model's weights, so models share the count


def doubt_copies(*_: object) -> None:
    """Makes each copy compare all its rows before it is next read."""
    global _doubts
    _doubts += 1


@functools.cache
def _doubt_after_optimizers() -> None:
    register_optimizer_step_post_hook(doubt_copies)


class Int8Copy:
    """Of one parameter: a linear layer's weight, or a stack of experts.

    Attributes:
        bytes: of the parameter.
        matrices: a native `Int8Matrix` for each of `views`, which are (out_features, in_features).
    """

    def __init__(self, parameter: Tensor, views: Sequence[Tensor]) -> None:
        library = native.required_library("cpu")
        self.bytes = parameter.nbytes
        self._parameter = parameter
        self._writes = count_of_writes(parameter)
        self._doubts = _doubts
        self._turn = 0
        self._is_current = True
        self._digests = library.RowDigests(parameter if parameter.stride(-1) == 1 else parameter.mT)
        self.matrices: list[object] = [library.Int8Matrix(view) for view in views]

    def is_current(self, shares: int = 1) -> bool:
        """Whether the parameter, which must still lie where it did, has the values that were copied.

        Unless there is a doubt, this call compares only the next of so many shares of its rows.
        """
        doubts = _doubts
        if self._doubts != doubts:
            shares = 1
        self._turn += 1
        if count_of_writes(self._parameter) != self._writes or self._digests.have_changed(self._turn, shares):
            self._is_current = False
        self._doubts = doubts  # only now, or another thread would trust the copy meanwhile
        return self._is_current


class Int8Copies:
    """Lets the steps of one model share their copies. A copy lasts for as long as a step uses it."""

    def __init__(self) -> None:
        self._copies: weakref.WeakValueDictionary[Hashable, Int8Copy] = weakref.WeakValueDictionary()
        self._caches: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()  # by id
        _doubt_after_optimizers()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    def note_token(self, cache: object) -> None:
        """Comes before each call that adds one token to a cache. A cache that is new here begins another answer."""
        if id(cache) not in self._caches:
            self._caches[id(cache)] = cache
            doubt_copies()

    def shares(self) -> int:
        """In how many tokens all the weights' rows are compared."""
        return 1 + sum(copy.bytes for copy in self._copies.values()) // _BYTES_PER_TOKEN

    def of(self, parameter: Tensor, views: Sequence[Tensor]) -> Int8Copy:
        """The parameter's copy, which is made again if the parameter has changed."""
        place = (parameter.data_ptr(), parameter.dtype, parameter.shape, parameter.stride())
        key = (id(parameter), place, id(native.library("cpu")))
        copy = self._copies.get(key)
        if copy is None or not copy.is_current():
            copy = self._copies[key] = Int8Copy(parameter, views)
        return copy
