"""Copies of weights that the native step reads in their place: in int8 on request, and in bf16 under autocast.

torch does not count every write to a tensor, so a copy is judged by the weight's values, of which it has a hash for
each row. All rows are compared for each answer, and after a prompt, a training pass or an optimizer's step. Between two
tokens of one answer that would cost more than the copies save. There torch's count is compared, and another share of
each weight's rows for each token.
"""

import functools
import weakref
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from oslo.compat.torch_private import count_of_writes
from oslo.kernels import buffers, native
from oslo.kernels.int8 import Int8Weight, matrices_in

_BYTES_PER_TOKEN = 1 << 19  # of the weights that are compared between two tokens
_doubts = 0  # how often all rows have been due. Any optimizer may hold any model's weights, so models share the count


def doubt_copies(*_: object) -> None:
    """Makes each copy compare all its rows before it is next read."""
    global _doubts
    _doubts += 1


@functools.cache
def _doubt_after_optimizers() -> None:
    register_optimizer_step_post_hook(doubt_copies)


class StepMatrix(NamedTuple):
    """One layer's or expert's weight, as `layout.NativeLinear` takes it."""

    weight: Tensor  # (out_features, in_features). Beside `int8`, only its shape and dtype count
    int8: object = None


def _int8_matrices(weight: Int8Weight) -> list[StepMatrix]:
    rows, columns = weight.matrix_shape
    stand_in = torch.empty(columns, dtype=weight.dtype, device="cpu").expand(rows, columns)
    return [StepMatrix(stand_in, matrix) for matrix in weight.matrices]


class WeightCopy:
    """Of one parameter: a linear layer's weight, or a stack of experts.

    Attributes:
        matrices: the layer's, or each expert's.
    """

    matrices: list[StepMatrix]

    def __init__(self, parameter: Tensor, is_transposed: bool) -> None:
        self.parameter = parameter
        self._is_transposed = is_transposed
        self._turn = 0
        self._note_values()

    @staticmethod
    def suits(parameter: Tensor) -> bool:
        return True

    def _note_values(self) -> None:
        parameter = self.parameter
        doubts = _doubts
        self._writes = count_of_writes(parameter)
        library = native.required_library("cpu")
        self._digests = library.RowDigests(parameter if parameter.stride(-1) == 1 else parameter.mT)
        self._doubts = doubts
        self._is_current = True

    def is_current(self, shares: int = 1) -> bool:
        """Whether the copy has the values of the parameter, which must still lie where it did.

        Unless there is a doubt, this call compares only the next of so many shares of its rows.
        """
        doubts = _doubts
        if self._doubts != doubts:
            shares = 1
        self._turn += 1
        if count_of_writes(self.parameter) != self._writes or self._digests.have_changed(self._turn, shares):
            self._is_current = False
        self._doubts = doubts  # only now, or another thread would trust the copy meanwhile
        return self._is_current


class Int8Copy(WeightCopy):
    def __init__(self, parameter: Tensor, is_transposed: bool) -> None:
        super().__init__(parameter, is_transposed)
        self.values = Int8Weight.of(parameter, is_transposed)
        self.matrices = _int8_matrices(self.values)


class BFloat16Copy(WeightCopy):
    """It lies in the kernels' pool, so a training pass reuses its memory once it is freed."""

    def __init__(self, parameter: Tensor, is_transposed: bool) -> None:
        super().__init__(parameter, is_transposed)
        self._values = buffers.empty(self._source(), dtype=torch.bfloat16)
        self._fill()
        self.matrices = list(map(StepMatrix, matrices_in(self._values, is_transposed=False)))

    @staticmethod
    def suits(parameter: Tensor) -> bool:
        return parameter.dtype == torch.float32

    def is_current(self, shares: int = 1) -> bool:
        """A stale copy is written again where it lies, so the steps that read it last through an optimizer's step."""
        if not super().is_current(shares):
            self._fill()
            self._note_values()
        return True

    def _source(self) -> Tensor:
        return self.parameter.detach().mT if self._is_transposed else self.parameter.detach()

    @torch.inference_mode()  # in which the copy may have been made
    def _fill(self) -> None:
        self._values.copy_(self._source())


class WeightCopies:
    """Lets the steps of one model share their copies of one kind. A copy lasts for as long as a step uses it."""

    def __init__(self, kind: type[WeightCopy]) -> None:
        self._kind = kind
        self._copies: weakref.WeakValueDictionary[Hashable, WeightCopy] = weakref.WeakValueDictionary()
        self._caches: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()  # by id

    def __reduce__(self) -> tuple[type, tuple[type]]:
        return type(self), (self._kind,)

    def in_use(self) -> list[WeightCopy]:
        return list(self._copies.values())

    def note_token(self, cache: object) -> None:
        """Comes before each call that adds one token to a cache. A cache that is new here begins another answer."""
        if id(cache) not in self._caches:
            self._caches[id(cache)] = cache
            doubt_copies()

    def shares(self) -> int:
        """In how many tokens all the weights' rows are compared."""
        return 1 + sum(copy.parameter.nbytes for copy in self._copies.values()) // _BYTES_PER_TOKEN

    def of(self, parameter: Tensor, is_transposed: bool) -> WeightCopy | None:
        """The parameter's copy, which is made again if the parameter has changed. None if it needs none."""
        if not self._kind.suits(parameter):
            return None
        _doubt_after_optimizers()
        place = (parameter.data_ptr(), parameter.dtype, parameter.shape, parameter.stride())
        key = (id(parameter), place, is_transposed, id(native.library("cpu")))
        copy = self._copies.get(key)
        if copy is None or not copy.is_current():
            copy = self._copies[key] = self._kind(parameter, is_transposed)
        return copy


class StepWeights:
    """What one step reads for the weights of its layers. It keeps that alive.

    Attributes:
        copies: where its copies come from. None if it reads the parameters themselves.
    """

    def __init__(self, copies: WeightCopies | None) -> None:
        self.copies = copies
        self._used: list[WeightCopy] = []
        self._held_in_int8: list[Int8Weight] = []

    def matrices(self, parameter: Tensor, is_transposed: bool) -> list[StepMatrix]:
        """The layer's weight, or each expert's if the parameter is a stack.

        Raises:
            TypeError, ValueError: if no copy can be made of this dtype, or with these strides.
        """
        if isinstance(parameter, Int8Weight):
            self._held_in_int8.append(parameter)
            return _int8_matrices(parameter)
        copy = None if self.copies is None else self.copies.of(parameter, is_transposed)
        if copy is None:
            return list(map(StepMatrix, matrices_in(parameter, is_transposed)))
        self._used.append(copy)
        return copy.matrices

    def are_current(self) -> bool:
        """Whether the copies are of the weights' present values."""
        return all(copy.is_current(self._shares) for copy in self._used)

    @functools.cached_property
    def _shares(self) -> int:
        return 1 if self.copies is None else self.copies.shares()
