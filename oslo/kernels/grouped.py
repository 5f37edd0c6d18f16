"""Matrix products for consecutive groups of rows, where the host knows the groups: a mixture's experts on a CPU.

Group g has the rows before `ends[g]` that no earlier group has. It may have none. Nothing here records a gradient.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from oslo.kernels import buffers, native
from oslo.kernels.matmul import matmul, matvec, uses_kernel

_MOST_VECTORS = 4  # up to here, streaming a group's weight beats packing it


def rows_by_group(ends: Sequence[int]) -> list[slice]:
    return [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]


def grouped_matmul(x: Tensor, matrices: Tensor, biases: Tensor | None, ends: Sequence[int]) -> Tensor:
    """`y[rows of g] = x[rows of g] @ matrices[g].T + biases[g]`.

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

    for group, rows in enumerate(rows_by_group(ends)):
        if rows.start == rows.stop:
            continue
        bias = None if biases is None else biases[group]
        few_rows = matvec(x[rows], [matrices[group]], bias) if rows.stop - rows.start <= _MOST_VECTORS else None
        if few_rows is None:
            matmul(x[rows], matrices[group], y[rows], bias)
        else:
            y[rows] = few_rows
    return y


def grouped_outer(a: Tensor, b: Tensor, ends: Sequence[int]) -> Tensor:
    """`a[rows of g].T @ b[rows of g]` for each group. a: (rows, m); b: (rows, n) -> (groups, m, n)."""
    products = buffers.empty(a, (len(ends), a.shape[1], b.shape[1]))
    if a.dtype == b.dtype and a.numel() and b.numel() and uses_kernel(a, b):
        native.launch("grouped_outer", (a.contiguous(), b.contiguous(), torch.tensor(ends, device="cpu")), (products,))
        return products

    for product, rows in zip(products, rows_by_group(ends), strict=True):
        if rows.start == rows.stop:
            product.zero_()
        else:
            matmul(a[rows].t(), b[rows].t(), product)
    return products
