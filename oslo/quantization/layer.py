"""How modules compute with a weight that is held quantized. Each product widens it again, so it is never kept wide."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from oslo.compat.linear import OwnProduct, Projection, is_stock_linear
from oslo.compat.mixins import add_inner_mixin, add_mixin, original_classes, with_innermost_mixin
from oslo.compat.peft import refuse_stock_target_parameters
from oslo.compat.torch_private import substituted
from oslo.kernels.arguments import autocast_dtype, without_autocast
from oslo.kernels.linear import Products, linear_by, project
from oslo.quantization.formats import INT8, Format, bitsandbytes, quant_state
from oslo.quantization.packing import Quantized, WeightPacking

_MOST_DECODING_ROWS = 32  # up to here, a product that needs no gradient is left to bitsandbytes' fused kernel


class _QuantizedProduct(Quantized, OwnProduct):
    """The base of a linear layer's two mixins."""


class _CallsProduct(_QuantizedProduct):
    """Takes the place of the layer's own `forward`, behind any mixin that the tensor pass has added."""

    def forward(self, x: Tensor) -> Tensor:
        return self.product(x, self.bias)


class _IsOnlyProduct(_CallsProduct, Projection):
    """The same for a layer that has no other mixin, so that a fused branch need not call it."""


class QuantizedLinear(_QuantizedProduct):
    """(..., in_features) -> (..., out_features).

    Attributes:
        product_dtype: `bnb_4bit_compute_dtype`. None is the input's.
    """

    name_prefix = "Quantized"
    product_dtype: torch.dtype | None
    weight_codes: nn.Parameter
    weight_scales: nn.Parameter

    @property
    def packing(self) -> WeightPacking:
        return self.packings["weight"]

    def product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """`x @ weight.T + bias`. As in bitsandbytes, a 4-bit layer's output has its input's dtype."""
        dtype = autocast_dtype(x) or self.product_dtype or x.dtype
        bias = None if bias is None else bias.to(dtype)
        packing, (codes, scales) = self.packing, self.stored("weight")
        with without_autocast(x):
            if isinstance(packing.format, Format) and self._has_decoding_kernel(packing.format, x, bias):
                state = quant_state(self.part("weight", codes, scales, packing.rows), packing.format, dtype)
                y = bitsandbytes().matmul_4bit(x.to(dtype), codes, state, bias=bias)
                y = y.clone()  # it may be a view, to which autograd would not let LoRA add
            else:
                y = linear_by(_WidenedProducts(self), x.to(dtype), (codes, scales), bias)
        return y if self.product_dtype is None else y.to(x.dtype)

    def _has_decoding_kernel(self, format: Format, x: Tensor, bias: Tensor | None) -> bool:
        """Whether the product is of a few rows, needs no gradient, and reads whole 4-bit blocks."""
        needs_gradient = torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad))
        if needs_gradient or x.is_meta or x.shape[:-1].numel() > _MOST_DECODING_ROWS:
            return False
        packing = self.packing
        return format.kind != INT8 and format.run == format.block_size and packing.columns == packing.stored_columns


class _WidenedProducts(Products):
    """Its weights are a layer's codes and scales."""

    def __init__(self, layer: QuantizedLinear) -> None:
        self._layer = layer

    def output(self, x: Tensor, weights: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        return project(x, self._matrix(weights, x.dtype), bias)

    def input_gradient(self, dy: Tensor, weights: Sequence[Tensor]) -> Tensor:
        return project(dy, self._matrix(weights, dy.dtype).t())

    def _matrix(self, weights: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        codes, scales = weights
        return self._layer.matrix("weight", codes, scales, self._layer.packing.rows, dtype)


class QuantizedModule(Quantized):
    """Mixin for a module whose own code multiplies by its weights, as that of a stack of experts does.

    That code runs on widened weights, and once more for the backward pass.
    """

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if getattr(self, "reads_stored_weights", False):
            return super().forward(*args, **kwargs)
        return self.call_widened(super().forward, *args, **kwargs)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        refuse_stock_target_parameters()
        return super().named_parameters(*args, **kwargs)

    def call_widened(self, forward: Callable[..., Tensor], *args: Tensor, **kwargs: Tensor) -> Tensor:
        run = partial(self._with_widened, forward, list(kwargs))
        inputs = (*args, *kwargs.values())
        return checkpoint(run, *inputs, use_reentrant=False) if torch.is_grad_enabled() else run(*inputs)

    def _with_widened(self, forward: Callable[..., Tensor], keywords: list[str], *inputs: Tensor) -> Tensor:
        count = len(inputs) - len(keywords)
        with ExitStack() as stack:
            for name in self.packings:
                stack.enter_context(substituted(self, name, self.widened(name, self.stored(name), inputs[0].dtype)))
            return forward(*inputs[:count], **dict(zip(keywords, inputs[count:], strict=True)))


def quantized_layers(model: nn.Module) -> list[QuantizedLinear]:
    return [module for module in model.modules() if isinstance(module, QuantizedLinear)]


def add_products(module: nn.Module, product_dtype: torch.dtype | None) -> None:
    """Gives its mixins to a module whose weights `pack_weight` has replaced."""
    if isinstance(module, Projection):  # whose `forward` calls `product` already
        add_mixin(module, QuantizedLinear, product_dtype=product_dtype)
    elif original_classes(type(module))[0] in (nn.Linear, Conv1D):
        module.__class__ = with_innermost_mixin(
            _IsOnlyProduct if is_stock_linear(module) else _CallsProduct, type(module)
        )
        add_mixin(module, QuantizedLinear, product_dtype=product_dtype)
    else:
        add_inner_mixin(module, QuantizedModule)
