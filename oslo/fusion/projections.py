"""Reads the linear layer at a formula's path as tensors, for a kernel that computes it without calling it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from oslo.compat.linear import finished, is_plain_linear, matrix, started
from oslo.compat.peft import active_lora
from oslo.compat.torch_private import is_intercepted
from oslo.kernels.linear import linear


class LowRank(NamedTuple):
    """One unmerged LoRA adapter of a layer: `scale * dropout(x, p) @ a.T @ b.T`."""

    a: Tensor  # (rank, in_features)
    b: Tensor  # (out_features, rank)
    scale: float
    p: float  # 0 outside training


class LinearParts(NamedTuple):
    """A layer that computes `finished(layer, x @ weight.T + its updates) + layer.bias`.

    On a tensor rank these are its slices, and `compat.linear.finished` is a row-parallel layer's all-reduce.
    """

    layer: Any  # the `nn.Linear` or `Conv1D`, without peft's wrapper
    weight: Tensor  # (out_features, in_features); a transposed view for a `Conv1D`
    updates: tuple[LowRank, ...] = ()


def linear_parts(module: nn.Module) -> LinearParts | None:
    """The layer as it is now, or None if it has to be called: it is quantized, hooked, or more than plain LoRA."""
    if is_plain_linear(module):
        return LinearParts(module, matrix(module))
    adapters = active_lora(module)
    if adapters is None or is_intercepted(module) or not is_plain_linear(base := module.get_submodule("base_layer")):
        return None

    updates = []
    for a, b, dropout, scale in adapters:
        if not (is_plain_linear(a) and is_plain_linear(b)) or b.bias is not None or is_intercepted(dropout):
            return None
        p = dropout.p if isinstance(dropout, nn.Dropout) and dropout.training else 0.0
        updates.append(LowRank(a.weight, b.weight, scale, p))
    return LinearParts(base, matrix(base), tuple(updates))


def concatenated_outputs(layers: Sequence[Any], x: Tensor) -> Tensor:
    """`cat([layer(x) for layer in layers], -1)`, written straight into one output unless a layer is wrapped or hooked.

    x: (..., hidden_size) -> (..., the sum of the layers' out_features).
    """
    if not all(map(is_plain_linear, layers)):
        return layers[0](x) if len(layers) == 1 else torch.cat([layer(x) for layer in layers], dim=-1)
    x = started(layers[0], x)
    weights = [matrix(layer) for layer in layers]
    biases = [layer.bias for layer in layers]
    if len(layers) == 1 or all(bias is None for bias in biases):
        return linear(x, weights, biases[0])
    biases_or_zeros = [
        weight.new_zeros(len(weight)) if bias is None else bias for weight, bias in zip(weights, biases, strict=True)
    ]
    return linear(x, weights, torch.cat(biases_or_zeros))


def last_projection(layer: Any, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """A branch's last layer: its output, (..., hidden_size), and the bias that is still to be added to that."""
    if not is_plain_linear(layer):
        return layer(x), None
    return finished(layer, linear(x, [matrix(layer)])), layer.bias  # a row-parallel layer all-reduces here
