"""An embedding whose gradient, a tensor as large as the whole table, reuses memory on the CPU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oslo.compat.derivatives import first_order_only
from oslo.kernels import buffers


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, table: Tensor, padding: int | None) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.shape, ctx.padding = table.shape, padding
        return F.embedding(ids, table)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (ids,) = ctx.saved_tensors
        dtable = buffers.empty(dy, ctx.shape).zero_().index_add_(0, ids.flatten(), dy.reshape(-1, ctx.shape[1]))
        if ctx.padding is not None:
            dtable[ctx.padding] = 0
        return None, dtable, None


def embedding(ids: Tensor, table: Tensor, padding: int | None) -> Tensor:
    """`F.embedding`. ids: (...); table: (vocabulary, width)."""
    if table.is_cpu and type(table) in (Tensor, nn.Parameter) and table.requires_grad and torch.is_grad_enabled():
        return _Embedding.apply(ids, table, padding)
    return F.embedding(ids, table, padding)
