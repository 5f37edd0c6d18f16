"""The products of a mixture's experts, on rows that permutation.py has sorted by expert.

On a CPU the host knows how many rows each expert has. Elsewhere it must not ask, and PyTorch's grouped product reads
the counts on the device. That neither reads nor writes the spare rows.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oslo.compat.derivatives import first_order_only
from oslo.compat.transformers_private import grouped_product
from oslo.kernels import buffers, native
from oslo.kernels.arguments import apply, autocast_dtype, without_autocast
from oslo.kernels.int8 import Int8Weight, int8_linear
from oslo.kernels.linear import Products, linear_by
from oslo.kernels.matmul import matmul, matvec, uses_kernel
from oslo.kernels.permutation import Routes
from oslo.kernels.postponed import weight_gradients
from oslo.kernels.weight_casts import cast_weight

_MOST_VECTORS = 4  # up to here, streaming a group's weight beats packing it


class WidensWeights(nn.Module):
    """Mixin for a module, such as a stack of experts, that holds some weights in a form of its own, such as 4 bits."""

    def stored(self, name: str) -> tuple[nn.Parameter, ...]:
        """The parameters that stand for a weight. There are none if that is a parameter itself."""
        raise NotImplementedError

    def widened(self, name: str, stored: Sequence[Tensor], dtype: torch.dtype, experts: range | None = None) -> Tensor:
        """The weight, or some of its experts, given the values of those parameters."""
        raise NotImplementedError

    def call_widened(self, forward: Callable[..., Tensor], *args: Tensor, **kwargs: Tensor) -> Tensor:
        """Calls code that reads the weights themselves. They are not kept for the backward pass."""
        raise NotImplementedError

    def weight_names(self) -> set[str]:
        """The names of the parameters that it would have as a plain module."""
        raise NotImplementedError


def has_grouped_kernel(x: Tensor) -> bool:
    """Whether a GPU multiplies all the experts' rows in one kernel. Otherwise PyTorch waits for their counts."""
    is_bf16 = (autocast_dtype(x) or x.dtype) == torch.bfloat16
    return is_bf16 and x.is_cuda and not torch.version.hip and torch.cuda.get_device_capability(x.device)[0] in (9, 10)


def grouped_linear(
    x: Tensor, weight: Tensor, is_transposed: bool, routes: Routes, bias: Tensor | None = None
) -> Tensor:
    """`x @ weight[e].T + bias[e]`, for the rows of each expert e.

    Args:
        x: (rows, in_features).
        weight: (experts, out_features, in_features).
        is_transposed: whether the last two dimensions of `weight` are the other way round.
        routes: the rows' experts.
        bias: (experts, out_features).

    Returns:
        (rows, out_features).
    """
    if isinstance(weight, Int8Weight):
        return int8_linear(x, [weight], bias, routes.ends)
    if dtype := autocast_dtype(x):
        weight = cast_weight(weight, dtype)
    x = x.to(weight.dtype)
    if routes.is_on_host:
        return apply(_GroupedLinear, x, weight, bias, is_transposed, routes.ends.tolist())
    return _with_bias(grouped_product(x, weight if is_transposed else weight.mT, routes.ends), bias, routes)


def _with_bias(y: Tensor, bias: Tensor | None, routes: Routes) -> Tensor:
    """The spare rows' gradient goes to a row that is added to the bias, and dropped."""
    return y if bias is None else y + F.embedding(routes.experts, F.pad(bias.to(y.dtype), (0, 0, 0, 1)))


def widening_grouped_linear(
    x: Tensor, stack: WidensWeights, name: str, is_transposed: bool, routes: Routes, bias: Tensor | None = None
) -> Tensor:
    """`grouped_linear` for a frozen weight of the stack's, which each product widens again."""
    x = x.to(autocast_dtype(x) or x.dtype)
    with without_autocast(x):
        y = linear_by(_WidenedExperts(stack, name, is_transposed, routes), x, stack.stored(name), None)
    return _with_bias(y, bias, routes)


class _WidenedExperts(Products):
    """The host widens one expert at a time, and none that has no rows. A device widens them all."""

    def __init__(self, stack: WidensWeights, name: str, is_transposed: bool, routes: Routes) -> None:
        self._stack = stack
        self._name = name
        self._is_transposed = is_transposed
        self._routes = routes

    def output(self, x: Tensor, weights: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        return self._product(x, weights, self._is_transposed)

    def input_gradient(self, dy: Tensor, weights: Sequence[Tensor]) -> Tensor:
        return self._product(dy, weights, not self._is_transposed)

    def _product(self, x: Tensor, stored: Sequence[Tensor], is_transposed: bool) -> Tensor:
        routes = self._routes
        if not routes.is_on_host:
            return grouped_linear(x, self._stack.widened(self._name, stored, x.dtype), is_transposed, routes)
        shape = getattr(self._stack, self._name).shape
        y = buffers.empty(x, (len(x), shape[2 if is_transposed else 1]))
        for expert, rows in enumerate(_rows_by_group(routes.ends.tolist())):
            if rows.start < rows.stop:
                (matrix,) = self._stack.widened(self._name, stored, x.dtype, range(expert, expert + 1))
                matmul(x[rows], matrix.t() if is_transposed else matrix, y[rows])
        return y


class _GroupedLinear(torch.autograd.Function):
    """Takes the weight as it is stored, since a saved view would keep alive what ZeRO 3 frees."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, is_transposed: bool, ends: list[int]
    ) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.is_transposed = is_transposed
        ctx.ends = ends
        return _grouped_matmul(x, weight.mT if is_transposed else weight, bias, ends)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_dx, needs_dweight, needs_dbias = ctx.needs_input_grad[:3]
        is_transposed, ends = ctx.is_transposed, ctx.ends
        dy = dy.contiguous()
        dx = _grouped_matmul(dy, weight if is_transposed else weight.mT, None, ends) if needs_dx else None
        dbias = torch.stack([dy[rows].sum(0) for rows in _rows_by_group(ends)]) if needs_dbias else None

        def compute_dweight() -> list[Tensor]:
            left, right = (x, dy) if is_transposed else (dy, x)
            return [_grouped_outer(left, right, ends)]

        (dweight,) = weight_gradients([weight], compute_dweight) if needs_dweight else [None]
        return dx, dweight, dbias, None, None


def _rows_by_group(ends: Sequence[int]) -> list[slice]:
    """Group g has the rows before `ends[g]` that no earlier group has. It may have none."""
    return [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]


def _grouped_matmul(x: Tensor, matrices: Tensor, biases: Tensor | None, ends: Sequence[int]) -> Tensor:
    """`y[rows of g] = x[rows of g] @ matrices[g].T + biases[g]`, with no gradient.

    Args:
        x: (rows, in_features).
        matrices: (groups, out_features, in_features).
        biases: (groups, out_features).
        ends: where each group's rows end.

    Returns:
        (rows, out_features).
    """
    y = buffers.empty(x, (len(x), matrices.shape[1]))
    is_dense = matrices.is_contiguous() or matrices.mT.is_contiguous()
    fits = x.dtype == matrices.dtype and x.shape[1] == matrices.shape[2] and len(ends) == len(matrices)
    if is_dense and fits and x.numel() and y.numel() and uses_kernel(x, matrices, biases):
        biases = None if biases is None else biases.float().contiguous()
        native.launch("grouped_matmul", (x.contiguous(), matrices, biases, torch.tensor(ends, device="cpu")), (y,))
        return y

    for group, rows in enumerate(_rows_by_group(ends)):
        if rows.start == rows.stop:
            continue
        bias = None if biases is None else biases[group]
        few_rows = matvec(x[rows], [matrices[group]], bias) if rows.stop - rows.start <= _MOST_VECTORS else None
        if few_rows is None:
            matmul(x[rows], matrices[group], y[rows], bias)
        else:
            y[rows] = few_rows
    return y


def _grouped_outer(a: Tensor, b: Tensor, ends: Sequence[int]) -> Tensor:
    """`a[rows of g].T @ b[rows of g]` for each group. a: (rows, m); b: (rows, n) -> (groups, m, n)."""
    products = buffers.empty(a, (len(ends), a.shape[1], b.shape[1]))
    if a.dtype == b.dtype and a.numel() and b.numel() and uses_kernel(a, b):
        native.launch("grouped_outer", (a.contiguous(), b.contiguous(), torch.tensor(ends, device="cpu")), (products,))
        return products

    for product, rows in zip(products, _rows_by_group(ends), strict=True):
        if rows.start == rows.stop:
            product.zero_()
        else:
            matmul(a[rows].t(), b[rows].t(), product)
    return products
