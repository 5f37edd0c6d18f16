"""Lets a linear layer that is not fused postpone its weight gradient, as the fused ones can (see postponed.py)."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oslo.compat.linear import Projection, is_stock_linear, matrix, output_dim
from oslo.compat.mixins import add_mixin
from oslo.kernels.arguments import autocast_dtype
from oslo.kernels.linear import Products, linear_by
from oslo.kernels.matmul import matmul_reference
from oslo.kernels.postponed import overlap_with_all_reduce
from oslo.kernels.weight_casts import cast_weight


class PostponingLinear(Projection):
    """Mixin for a linear layer that is not fused: PyTorch's own products, with a backward pass in two halves."""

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
        return linear_by(_TorchProducts(is_transposed=output_dim(self) == 1), x, [weight], bias, defer)

    def forward(self, x: Tensor) -> Tensor:
        return self.product(x, self.bias)


def postpone_weight_gradients(blocks: nn.Module) -> None:
    """Makes each stock linear layer in the blocks a `PostponingLinear`."""
    for layer in filter(is_stock_linear, blocks.modules()):
        add_mixin(layer, PostponingLinear)


@dataclass(frozen=True)
class _TorchProducts(Products):
    """Takes the one weight as it is stored, since a saved view would keep alive what ZeRO 3 frees."""

    is_transposed: bool  # GPT-2's Conv1D stores (in_features, out_features)

    def output(self, x: Tensor, weights: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        weight = weights[0].t() if self.is_transposed else weights[0]
        return matmul_reference(x, weight, x.new_empty(*x.shape[:-1], len(weight)), bias)

    def input_gradient(self, dy: Tensor, weights: Sequence[Tensor]) -> Tensor:
        return dy @ (weights[0].t() if self.is_transposed else weights[0])

    def weight_gradients(self, dy: Tensor, x: Tensor, weights: Sequence[Tensor]) -> Sequence[Tensor]:
        x, dy = x.reshape(-1, x.shape[-1]), dy.reshape(-1, dy.shape[-1])
        return [x.t() @ dy if self.is_transposed else dy.t() @ x]
