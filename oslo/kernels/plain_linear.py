"""Lets a linear layer that is not fused postpone its weight gradient, as the fused ones can (see postponed.py)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oslo.compat.derivatives import first_order_only
from oslo.compat.linear import Projection, is_stock_linear, matrix, output_dim
from oslo.compat.mixins import add_mixin
from oslo.kernels.arguments import autocast_dtype
from oslo.kernels.matmul import matmul_reference
from oslo.kernels.postponed import Defer, overlap_with_all_reduce, weight_gradients
from oslo.kernels.weight_casts import cast_weight


class PostponingLinear(Projection):
    """Mixin for a linear layer that is not fused: PyTorch's own products, with a backward pass in two halves."""

    name_prefix = ""  # the module keeps the name of its class

    def product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """`x @ weight.T + bias`: (..., in_features) -> (..., out_features). `FusedLinear` overrides it."""
        weight: Tensor = self.weight
        is_trained = torch.is_grad_enabled() and weight.requires_grad
        if not is_trained or type(weight) is not nn.Parameter or torch.compiler.is_compiling():
            return F.linear(x, matrix(self), bias)
        defer = overlap_with_all_reduce(x, [weight])
        if dtype := autocast_dtype(x):
            x = x.to(dtype)
            weight = cast_weight(weight, dtype)
        is_transposed = output_dim(self) == 1  # GPT-2's Conv1D stores (in_features, out_features)
        return _PlainLinear.apply(x, weight, bias, is_transposed, defer)

    def forward(self, x: Tensor) -> Tensor:
        return self.product(x, self.bias)


def postpone_weight_gradients(blocks: nn.Module) -> None:
    """Makes each stock linear layer in the blocks a `PostponingLinear`."""
    for layer in filter(is_stock_linear, blocks.modules()):
        add_mixin(layer, PostponingLinear)


class _PlainLinear(torch.autograd.Function):
    """Takes the weight as it is stored, since a saved view would keep alive what ZeRO 3 frees."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, is_transposed: bool, defer: Defer | None
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.is_transposed = is_transposed
        ctx.defer = defer
        if is_transposed:
            weight = weight.t()
        return matmul_reference(x, weight, x.new_empty(*x.shape[:-1], len(weight)), bias)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_dx, _, needs_dbias = ctx.needs_input_grad[:3]
        is_transposed = ctx.is_transposed
        dx = dy @ (weight.t() if is_transposed else weight) if needs_dx else None
        dbias = dy.sum_to_size(dy.shape[-1]) if needs_dbias else None

        x_2d = x.reshape(-1, x.shape[-1])
        dy_2d = dy.reshape(-1, dy.shape[-1])

        def compute_dweight() -> list[Tensor]:
            return [x_2d.t() @ dy_2d if is_transposed else dy_2d.t() @ x_2d]

        (dweight,) = weight_gradients([weight], compute_dweight, ctx.defer)
        return dx, dweight, dbias, None, None
