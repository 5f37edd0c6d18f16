"""The one autograd function of linear layers, and the fused layers' products.

Layers that share an input write into one output: queries, keys and values, or gate and up. Their weights are never
concatenated, which would copy them in every pass. Their gradients come from one product.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from oslo import call_context
from oslo.compat.derivatives import first_order_only
from oslo.kernels import buffers
from oslo.kernels.arguments import apply, autocast_dtype, checked
from oslo.kernels.int8 import Int8Weight, int8_linear, is_int8_matrix
from oslo.kernels.matmul import matmul, matvec
from oslo.kernels.postponed import Defer, overlap_with_all_reduce, weight_gradients
from oslo.kernels.weight_casts import cast_weight

_MOST_DECODING_ROWS = 512


class Products:
    """The three products of a linear layer, for one way of storing and multiplying weights. None records a gradient."""

    def output(self, x: Tensor, weights: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        """`x @ weight.T + bias`: (..., in_features) -> (..., out_features)."""
        raise NotImplementedError

    def input_gradient(self, dy: Tensor, weights: Sequence[Tensor]) -> Tensor:
        """`dy @ weight`: (..., out_features) -> (..., in_features)."""
        raise NotImplementedError

    def weight_gradients(self, dy: Tensor, x: Tensor, weights: Sequence[Tensor]) -> Sequence[Tensor]:
        """`dy.T @ x`, laid out as `weights` are. Weights that cannot be trained do without."""
        raise NotImplementedError


def linear_by(
    products: Products, x: Tensor, weights: Sequence[Tensor], bias: Tensor | None, defer: Defer | None = None
) -> Tensor:
    """`products.output`, with gradients. It keeps `x` only for a weight that is trained.

    Args:
        weights: whatever tensors `products` reads.
        defer: what `overlap_with_all_reduce` returned for `x` and the weights.
    """
    return apply(_Linear, x, bias, products, defer, *weights)


def linear(x: Tensor, weights: Sequence[Tensor], bias: Tensor | None = None) -> Tensor:
    """`x @ cat(weights).T + bias`.

    Args:
        x: (..., in_features).
        weights: each (its out_features, in_features).
        bias: (out_features), where that is the sum over the weights.

    Returns:
        (..., out_features).
    """
    if isinstance(weights[0], Int8Weight) and all(map(is_int8_matrix, weights)):
        return int8_linear(x, cast(Sequence[Int8Weight], weights), bias)
    dtype = autocast_dtype(x)
    if dtype is None and not torch.is_grad_enabled():
        y = matvec(x, weights, bias)
        if y is not None:
            return y

    if bias is not None:
        bias = checked("bias", bias, (sum(weight.shape[0] for weight in weights),))
    if any(type(weight) not in (Tensor, torch.nn.Parameter) for weight in weights):
        return linear_reference(x, weights, bias)  # a quantized or distributed weight has a product of its own
    defer = overlap_with_all_reduce(x, weights)
    if dtype is not None:
        if _is_decoding(x) and weights[0].dtype != dtype and call_context.current.weight_casts is None:
            return linear_reference(x, weights, bias)  # autocast keeps its casts of the weights from token to token
        x = x.to(dtype)
        weights = [cast_weight(weight, dtype) for weight in weights]
    return linear_by(_FUSED_PRODUCTS, x, weights, bias, defer)


def _is_decoding(x: Tensor) -> bool:
    """Any other pass rounds as training does, so that a reference model agrees with its policy."""
    if torch.is_grad_enabled() or x.shape[:-1].numel() >= _MOST_DECODING_ROWS:
        return False
    has_one_token_a_row = x.ndim > 2 and x.shape[-2] == 1
    context = call_context.current
    return has_one_token_a_row or context.is_in_generate or context.generating_model is not None


def linear_reference(x: Tensor, weights: Sequence[Tensor], bias: Tensor | None = None) -> Tensor:
    """`linear` in PyTorch's operations."""
    if len(weights) == 1:
        return F.linear(x, weights[0], bias)
    y = torch.cat([F.linear(x, weight) for weight in weights], dim=-1)
    return y if bias is None else y + bias.to(y.dtype)


def project(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias` in a pooled buffer, with no gradient: (..., in_features) -> (..., out_features)."""
    return matmul(x, weight, buffers.empty(x, (*x.shape[:-1], weight.shape[0])), bias)


def weight_gradient(dy: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """`dy.T @ x`, the gradient of the weight in `y = x @ weight.T`.

    dy: (..., out_features); x: (..., in_features) -> (out_features, in_features), stored in the order of `weight`, so
    that autograd need not copy it.
    """
    rows = x.shape[:-1].numel()
    dy_t = dy.reshape(rows, dy.shape[-1]).t()
    x_t = x.reshape(rows, x.shape[-1]).t()
    is_row_major = weight.stride(1) == 1
    return project(dy_t, x_t) if is_row_major else project(x_t, dy_t).t()


class _FusedProducts(Products):
    """In pooled buffers, for any number of weights that are each (its out_features, in_features)."""

    def output(self, x: Tensor, weights: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        if len(weights) == 1:
            return project(x, weights[0], bias)

        sizes = [weight.shape[0] for weight in weights]
        biases = [None] * len(weights) if bias is None else bias.split_with_sizes(sizes)
        if torch.compiler.is_compiling():  # a graph cannot write into a part of a tensor
            return torch.cat([project(x, *layer) for layer in zip(weights, biases, strict=True)], dim=-1)

        # A product for each weight, into its columns of the result.
        y = buffers.empty(x, (*x.shape[:-1], sum(sizes)))
        for weight, columns, own_bias in zip(weights, y.split_with_sizes(sizes, -1), biases, strict=True):
            matmul(x, weight, columns, own_bias)
        return y

    def input_gradient(self, dy: Tensor, weights: Sequence[Tensor]) -> Tensor:
        sizes = [len(weight) for weight in weights]
        first, *others = dy.reshape(-1, sum(sizes)).split_with_sizes(sizes, -1)
        dx = buffers.empty(dy, (*dy.shape[:-1], weights[0].shape[1]))
        matmul(first, weights[0].t(), dx)
        for columns, weight in zip(others, weights[1:], strict=True):
            matmul(columns, weight.t(), dx, adds=True)
        return dx

    def weight_gradients(self, dy: Tensor, x: Tensor, weights: Sequence[Tensor]) -> Sequence[Tensor]:
        dweight = weight_gradient(dy, x, weights[0])
        return [dweight] if len(weights) == 1 else dweight.split([len(weight) for weight in weights])


_FUSED_PRODUCTS = _FusedProducts()


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor | None, products: Products, defer: Defer | None, *weights: Tensor
    ) -> Tensor:
        is_trained = any(ctx.needs_input_grad[4:])
        ctx.save_for_backward(x if is_trained else None, *weights)
        ctx.products = products
        ctx.defer = defer
        return products.output(x, weights, bias)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        products: Products = ctx.products
        needs_dx, needs_dbias = ctx.needs_input_grad[:2]
        dy = dy.contiguous()
        dx = products.input_gradient(dy, weights) if needs_dx else None
        dbias = dy.sum_to_size(dy.shape[-1]) if needs_dbias else None
        dweights: Sequence[Tensor | None] = [None] * len(weights)
        if x is not None:
            dweights = weight_gradients(weights, lambda: products.weight_gradients(dy, x, weights), ctx.defer)
        return dx, dbias, None, None, *dweights
