"""Lets a linear layer that is not fused postpone its weight gradient, as the fused ones can."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oslo.compat.derivatives import first_order_only
from oslo.compat.linear import Projection, is_stock_linear, matrix, output_dim
from oslo.compat.mixins import add_mixin
from oslo.kernels.arguments import autocast_dtype
from oslo.kernels.matmul import matmul_reference
from oslo.kernels.postponed import HandOver, Offer, weight_gradients


class _PlainLinear(torch.autograd.Function):
    """Takes the weight as it is stored, since a saved view would keep alive what ZeRO 3 frees."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, is_transposed: bool, hand_over: HandOver | None
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.is_transposed, ctx.hand_over = is_transposed, hand_over
        weight = weight.t() if is_transposed else weight
        return matmul_reference(x, weight, x.new_empty(*x.shape[:-1], len(weight)), bias)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), is_transposed = ctx.saved_tensors, ctx.is_transposed
        dx = dy @ (weight.t() if is_transposed else weight) if ctx.needs_input_grad[0] else None
        dbias = dy.sum_to_size(dy.shape[-1]) if ctx.needs_input_grad[2] else None
        x, dy = x.reshape(-1, x.shape[-1]), dy.reshape(-1, dy.shape[-1])
        (dweight,) = weight_gradients([weight], lambda: [x.t() @ dy if is_transposed else dy.t() @ x], ctx.hand_over)
        return dx, dweight, dbias, None, None


class PostponingLinear(Projection):
    """Mixin for a linear layer that is not fused: PyTorch's own products, with a backward pass in two halves."""

    name_prefix = ""

    def product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        weight: Tensor = self.weight
        is_trained = torch.is_grad_enabled() and weight.requires_grad
        if not is_trained or type(weight) is not nn.Parameter or torch.compiler.is_compiling():
            return F.linear(x, matrix(self), bias)
        hand_over = Offer.for_layers(x, [weight])
        if dtype := autocast_dtype(x):
            x, weight = x.to(dtype), weight.to(dtype)
        return _PlainLinear.apply(x, weight, bias, bool(output_dim(self)), hand_over)

    def forward(self, x: Tensor) -> Tensor:
        return self.product(x, self.bias)


def postpone_weight_gradients(blocks: nn.Module) -> None:
    for layer in filter(is_stock_linear, blocks.modules()):
        add_mixin(layer, PostponingLinear)
