"""Linear layers that share an input, as one product: queries, keys and values, or gate and up."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from oslo.compat.derivatives import first_order_only
from oslo.kernels import buffers
from oslo.kernels.arguments import apply, autocast_dtype, checked
from oslo.kernels.matmul import matmul, matvec
from oslo.kernels.postponed import HandOver, Offer, weight_gradients

# With fewer rows than this, copying the weights side by side costs more than one product saves.
_ROWS_TO_MERGE = 512


def linear_reference(x: Tensor, weights: Sequence[Tensor], bias: Tensor | None = None) -> Tensor:
    if len(weights) == 1:
        return F.linear(x, weights[0], bias)
    y = torch.cat([F.linear(x, weight) for weight in weights], dim=-1)
    return y if bias is None else y + bias.to(y.dtype)


def _merged(weights: Sequence[Tensor]) -> Tensor:
    if len(weights) == 1:
        return weights[0]
    return torch.cat(list(weights), out=buffers.empty(weights[0], (sum(map(len, weights)), weights[0].shape[1])))


def project(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return matmul(x, weight, buffers.empty(x, (*x.shape[:-1], weight.shape[0])), bias)


def weight_gradient(dy: Tensor, x: Tensor, like: Tensor) -> Tensor:
    """Of `y = x @ weight.T`, stored in the order of `like`, so that autograd need not copy it."""
    dy, x = (tensor.reshape(tensor.shape[:-1].numel(), tensor.shape[-1]).t() for tensor in (dy, x))
    return project(dy, x) if like.stride(1) == 1 else project(x, dy).t()


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, hand_over: HandOver | None, *weights: Tensor) -> Tensor:
        ctx.save_for_backward(x, *weights)
        ctx.hand_over = hand_over
        if len(weights) == 1 or torch.compiler.is_compiling() or x.shape[:-1].numel() >= _ROWS_TO_MERGE:
            return project(x, _merged(weights), bias)
        widths = [weight.shape[0] for weight in weights]
        y = buffers.empty(x, (*x.shape[:-1], sum(widths)))
        biases = [None] * len(weights) if bias is None else bias.split_with_sizes(widths)
        for weight, part, shift in zip(weights, y.split_with_sizes(widths, -1), biases, strict=True):
            matmul(x, weight, part, shift)
        return y

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        dy = dy.contiguous()
        dx = project(dy, _merged(weights).t()) if ctx.needs_input_grad[0] else None
        dbias = dy.sum_to_size(dy.shape[-1]) if ctx.needs_input_grad[1] else None
        if not any(ctx.needs_input_grad[3:]):
            return dx, dbias, None, *[None] * len(weights)

        def compute() -> Sequence[Tensor]:
            dweight = weight_gradient(dy, x, weights[0])
            return [dweight] if len(weights) == 1 else dweight.split([len(weight) for weight in weights])

        return dx, dbias, None, *weight_gradients(weights, compute, ctx.hand_over)


def linear(x: Tensor, weights: Sequence[Tensor], bias: Tensor | None = None) -> Tensor:
    """`x @ cat(weights).T + bias`. x: (..., depth); each weight: (its width, depth); bias: (the widths' sum)."""
    dtype = autocast_dtype(x)
    if not (dtype or torch.is_grad_enabled()) and (y := matvec(x, weights, bias)) is not None:
        return y
    if bias is not None:
        bias = checked("bias", bias, (sum(weight.shape[0] for weight in weights),))
    if any(type(weight) not in (Tensor, torch.nn.Parameter) for weight in weights):
        return linear_reference(x, weights, bias)  # a quantized or distributed weight has a product of its own
    hand_over = Offer.for_layers(x, weights)
    if dtype:
        if not torch.is_grad_enabled() and x.shape[:-1].numel() < _ROWS_TO_MERGE:
            return linear_reference(x, weights, bias)  # autocast keeps its casts of the weights from token to token
        x, weights = x.to(dtype), [weight.to(dtype) for weight in weights]
    return apply(_Linear, x, bias, hand_over, *weights)
