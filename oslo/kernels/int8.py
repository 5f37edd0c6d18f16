"""A weight that is held in eight bits, and its products on a CPU. csrc/cpu/decode/int8.h has the format."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from oslo.compat.torch_private import LazyTensor
from oslo.kernels import buffers, native

aten = torch.ops.aten


class Int8Weight(LazyTensor):
    """Stands for a matrix or a stack of them, with its shape and dtype. It is read-only, and takes no gradient.

    Linear layers and embeddings read the eight bits. Any other operator gets the values widened, with a warning.

    Attributes:
        matrices: a native `Int8Matrix`, (out_features, in_features), for the matrix or for each of the stack.
        is_transposed: whether the tensor's last two dimensions are the other way round.
    """

    refusal_of_writes = "This weight is held in int8, so it cannot be changed."
    matrices: list[object]
    is_transposed: bool

    @classmethod
    def of(cls, weight: Tensor, is_transposed: bool) -> Self:
        library = native.required_library("cpu")
        matrices = [library.Int8Matrix(matrix) for matrix in matrices_in(weight, is_transposed)]
        return cls._holding(matrices, tuple(weight.shape), weight.dtype, is_transposed)

    @classmethod
    def _holding(cls, matrices: list[object], shape: tuple[int, ...], dtype: torch.dtype, is_transposed: bool) -> Self:
        with torch.inference_mode():  # so that autograd does not follow its views, in any mode
            made = cls.with_shape(shape, dtype, torch.device("cpu"))
        made.matrices = matrices
        made.is_transposed = is_transposed
        return made

    @property
    def matrix_shape(self) -> tuple[int, int]:
        """(out_features, in_features)."""
        *_, rows, columns = self.shape
        return (columns, rows) if self.is_transposed else (rows, columns)

    def t(self) -> Self:
        return self._holding(self.matrices, tuple(self.shape)[::-1], self.dtype, not self.is_transposed)

    def build(self) -> Tensor:
        native.warn_of_fallback("an operation has no kernel for int8 weights, which are widened for it")
        every_row = torch.arange(self.matrix_shape[0], device="cpu")
        values = torch.stack([self._rows(matrix, every_row) for matrix in self.matrices])
        return (values.mT if self.is_transposed else values).reshape(self.shape)

    def _rows(self, matrix: object, ids: Tensor) -> Tensor:
        rows = torch.empty(*ids.shape, self.matrix_shape[1], dtype=self.dtype, device="cpu")
        if ids.numel():
            native.required_library("cpu").int8_rows(ids.long().contiguous().view(-1), matrix, rows)
        return rows

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        operator = func.overloadpacket
        if operator is aten.detach:
            return cls._holding(args[0].matrices, tuple(args[0].shape), args[0].dtype, args[0].is_transposed)
        if operator in (aten.new_zeros, aten.new_empty):  # which read no values
            return func(torch.empty(0, dtype=args[0].dtype, device="cpu"), *args[1:], **(kwargs or {}))
        if operator is aten.t:
            return args[0].t()
        if operator is aten.embedding and is_int8_matrix(args[0]):
            return args[0]._rows(args[0].matrices[0], args[1])
        if operator is aten.linear and is_int8_matrix(args[1]):
            return int8_linear(args[0], [args[1]], *args[2:])
        if func is aten.mm.default and is_int8_matrix(args[1], is_transposed=True):
            return int8_linear(args[0], [args[1].t()])
        is_plain_addmm = func is aten.addmm.default and not kwargs and args[0].ndim == 1
        if is_plain_addmm and is_int8_matrix(args[2], is_transposed=True):
            return int8_linear(args[1], [args[2].t()], args[0])
        return super().__torch_dispatch__(func, types, args, kwargs)


def matrices_in(weight: Tensor, is_transposed: bool) -> Sequence[Tensor]:
    """Views of a matrix, or of each in a stack, as (out_features, in_features)."""
    oriented = weight.mT if is_transposed else weight
    return oriented.unbind() if weight.ndim == 3 else [oriented]


def is_int8_matrix(weight: Tensor, is_transposed: bool = False) -> bool:
    return isinstance(weight, Int8Weight) and weight.ndim == 2 and weight.is_transposed == is_transposed


def int8_linear(
    x: Tensor, weights: Sequence[Int8Weight], bias: Tensor | None = None, ends: Tensor | None = None
) -> Tensor:
    """`x @ cat(weights).T + bias`: (..., in_features) -> (..., out_features). Records no gradient.

    Args:
        ends: for one weight that is a stack, (experts): where each expert's rows of `x` end. `bias` is then
            (experts, out_features).
    """
    if torch.is_grad_enabled() and x.requires_grad:
        raise RuntimeError("No gradient goes through weights that are held in int8. Call them under torch.no_grad().")
    y = buffers.empty(x, (*x.shape[:-1], sum(weight.matrix_shape[0] for weight in weights)))
    if y.numel():
        matrices = [matrix for weight in weights for matrix in weight.matrices]
        ends = None if ends is None else ends.long()
        native.required_library("cpu").int8_matmul(x.contiguous(), matrices, bias, ends, y)
        native.launched.add("int8_matmul")
    return y
