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
    """The base of every mixin that `unfuse` removes."""

    name_prefix = "Fused"


def argument_names(module: nn.Module) -> tuple[str, ...]:
    """The names of the arguments that the module's own `forward` takes by position, without `self`."""
    _, *parameters = inspect.signature(type(module).forward).parameters.values()
    return tuple(parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD)


def concatenated_outputs(layers: Sequence[Any], x: Tensor) -> Tensor:
    """`cat([layer(x) for layer in layers], -1)`, written straight into one output unless a layer is wrapped or hooked.

    x: (..., hidden_size) -> (..., the sum of the layers' out_features).
    """
    if not all(map(is_plain_linear, layers)):
        return layers[0](x) if len(layers) == 1 else torch.cat([layer(x) for layer in layers], dim=-1)
    weights = [matrix(layer) for layer in layers]
    biases = [layer.bias for layer in layers]
    if len(layers) == 1 or all(bias is None for bias in biases):
        return linear(x, weights, biases[0])
    biases_or_zeros = [
        weight.new_zeros(len(weight)) if bias is None else bias for weight, bias in zip(weights, biases, strict=True)
    ]
    return linear(x, weights, torch.cat(biases_or_zeros))


def dropout_rate(dropout: nn.Module) -> float | None:
    """The probability with which a dropout module would drop now, or None if the module has to be called."""
    if type(dropout) is not nn.Dropout or is_intercepted(dropout):
        return None
    return float(dropout.p) if dropout.training else 0.0
