"""The fused MLP."""

import re
from functools import partial

from torch import Tensor, nn
from transformers import activations

from oslo.compat.linear import finished, is_plain_linear, matrix
from oslo.compat.mixins import original_classes
from oslo.compat.torch_private import child, is_intercepted
from oslo.families.description import Mlp
from oslo.families.probes import computes
from oslo.fusion.base import side_by_side
from oslo.fusion.residual import FusedBranch, Pending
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


def activation_kind(module: nn.Module) -> Activation | None:
    """A family's own class is known by its values, if it has no settings that could change them."""
    cls = original_classes(type(module))[0]
    is_fixed = vars(module).keys() - {"kind", "handover", "_shards"} <= vars(nn.Module()).keys()
    if cls in ACTIVATIONS or not (is_fixed and re.search("gelu|silu|swish", cls.__name__, re.IGNORECASE)):
        return ACTIVATIONS.get(cls)
    formulas = {kind: partial(bias_activation_reference, bias=None, kind=kind) for kind in Activation}
    return next((kind for kind, formula in formulas.items() if computes(module, formula)), None)


class FusedMlp(FusedBranch):
    parts: Mlp

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor | Pending:
        parts = self.parts
        is_gated = bool(parts.gate) or parts.is_packed
        activation, up, down = child(self, str(parts.activation)), child(self, parts.up), child(self, parts.down)
        kind = ACTIVATIONS.get(type(activation))
        if kind is None or is_intercepted(activation):
            native.warn_of_fallback(f"{type(activation).__name__} is hooked, or has no fused kernel")
            return super().forward(*args, **kwargs)

        (x,) = (*args, *kwargs.values())  # families name it differently
        if not is_gated and is_plain_linear(up):
            inner, bias = linear(x, [matrix(up)]), up.bias  # the kernel sums the bias's gradient as it goes
        else:
            inner, bias = side_by_side([child(self, parts.gate), up] if parts.gate else [up], x), None
        if not is_plain_linear(down):
            return self.end(down(bias_activation(inner, bias, kind, is_gated)), None, parts.dropout)
        product = bias_activation(inner, bias, kind, is_gated, matrix(down))
        return self.end(finished(down, product), down.bias, parts.dropout)
