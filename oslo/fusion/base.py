"""What the fused modules share. Each is a mixin for the module that the model already has, whose parameters it uses.

A child that someone has wrapped or hooked is called as usual, and the kernels take over after it.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from oslo.compat.linear import is_plain_linear, matrix
from oslo.compat.torch_private import is_intercepted
from oslo.kernels.linear import linear


class Fused(nn.Module):
    name_prefix = "Fused"


def argument_names(module: nn.Module) -> tuple[str, ...]:
    """Of those that the module's own `forward` takes by position."""
    _, *parameters = inspect.signature(type(module).forward).parameters.values()
    return tuple(parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD)


def side_by_side(layers: Sequence[Any], x: Tensor) -> Tensor:
    """The outputs of a branch's first layers, joined along the last dimension."""
    if not all(map(is_plain_linear, layers)):
        return layers[0](x) if len(layers) == 1 else torch.cat([layer(x) for layer in layers], dim=-1)
    weights, biases = [matrix(layer) for layer in layers], [layer.bias for layer in layers]
    if len(layers) == 1 or all(bias is None for bias in biases):
        return linear(x, weights, biases[0])
    filled = [
        weight.new_zeros(len(weight)) if bias is None else bias for weight, bias in zip(weights, biases, strict=True)
    ]
    return linear(x, weights, torch.cat(filled))


def dropout_rate(dropout: Any) -> float | None:
    """What a dropout module would drop now, or None if it has to be called."""
    if type(dropout) is not nn.Dropout or is_intercepted(dropout):
        return None
    return float(dropout.p) if dropout.training else 0.0
