"""An embedding whose gradient, a tensor as large as the whole table, reuses memory on the CPU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oslo.compat.derivatives import first_order_only
from oslo.kernels import buffers


def embedding(ids: Tensor, table: Tensor, padding_idx: int | None) -> Tensor:
    """`table[ids]`, as `F.embedding` gives it.

    Args:
        ids: (...).
        table: (vocab_size, hidden_size).
        padding_idx: the row that gets no gradient.

    Returns:
        (..., hidden_size).
    """
    if table.is_cpu and type(table) in (Tensor, nn.Parameter) and table.requires_grad and torch.is_grad_enabled():
        return _Embedding.apply(ids, table, padding_idx)
    return F.embedding(ids, table, padding_idx)


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, table: Tensor, padding_idx: int | None) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.table_shape = table.shape
        ctx.padding_idx = padding_idx
        return F.embedding(ids, table)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (ids,) = ctx.saved_tensors
        dtable = buffers.empty(dy, ctx.table_shape).zero_()
        dtable.index_add_(0, ids.flatten(), dy.reshape(-1, ctx.table_shape[1]))
        if ctx.padding_idx is not None:
            dtable[ctx.padding_idx] = 0
        return None, dtable, None
