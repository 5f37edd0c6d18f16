"""The fused MLP, and the recognition of its activation."""

import re
from functools import partial

from torch import Tensor, nn
from transformers import activations

from oslo.compat.linear import finished, is_plain_linear, matrix
from oslo.compat.mixins import original_classes
from oslo.compat.torch_private import child, is_intercepted
from oslo.families.description import Mlp
from oslo.families.probes import computes
from oslo.fusion.base import concatenated_outputs
from oslo.fusion.residual import DeferredOutput, FusedBranch
from oslo.kernels import native
from oslo.kernels.activation import Activation, bias_activation, bias_activation_reference
from oslo.kernels.linear import linear

ACTIVATIONS: dict[type, Activation] = {
    activations.GELUActivation: Activation.GELU,
    activations.GELUTanh: Activation.GELU_TANH,
    activations.NewGELUActivation: Activation.GELU_TANH,
    activations.FastGELUActivation: Activation.GELU_TANH,
    activations.SiLUActivation: Activation.SILU,
    nn.SiLU: Activation.SILU,
    nn.ReLU: Activation.RELU,
}
_OSLO_ATTRIBUTES = {"kind", "_shards"}  # what oslo's passes leave on an activation module


def activation_kind(module: nn.Module) -> Activation | None:
    """The kernel's activation that the module computes, if any.

    A class that is not in `ACTIVATIONS` is run on some numbers, unless it has settings that could change its values.
    """
    cls = original_classes(type(module))[0]
    if cls in ACTIVATIONS:
        return ACTIVATIONS[cls]
    settings = vars(module).keys() - vars(nn.Module()).keys() - _OSLO_ATTRIBUTES
    if settings or not re.search("gelu|silu|swish", cls.__name__, re.IGNORECASE):
        return None
    for kind in Activation:
        if computes(module, partial(bias_activation_reference, bias=None, kind=kind)):
            return kind
    return None


class FusedMlp(FusedBranch):
    """Mixin for `dropout(down(activation(up(x))))`, or the same with `activation(gate(x)) * up(x)` inside."""

    parts: Mlp

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor | DeferredOutput:
        """(..., hidden_size) -> (..., hidden_size)."""
        parts = self.parts
        activation = child(self, str(parts.activation))
        kind = ACTIVATIONS.get(type(activation))
        if kind is None or is_intercepted(activation):
            native.warn_of_fallback(f"{type(activation).__name__} is hooked, or has no fused kernel")
            return super().forward(*args, **kwargs)

        (x,) = (*args, *kwargs.values())  # families name it differently
        up = child(self, parts.up)
        is_gated = bool(parts.gate) or parts.is_packed
        if not is_gated and is_plain_linear(up):
            intermediate = linear(x, [matrix(up)])
            bias = up.bias  # left to the activation's kernel, which sums its gradient as it goes
        else:
            intermediate = concatenated_outputs([child(self, parts.gate), up] if parts.gate else [up], x)
            bias = None

        down = child(self, parts.down)
        if not is_plain_linear(down):
            return self.output(down(bias_activation(intermediate, bias, kind, is_gated)), None, parts.dropout)
        product = bias_activation(intermediate, bias, kind, is_gated, matrix(down))
        return self.output(finished(down, product), down.bias, parts.dropout)  # a row-parallel layer all-reduces here
