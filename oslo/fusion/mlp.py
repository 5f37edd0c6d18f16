"""The fused MLP."""

from torch import Tensor, nn
from transformers import activations

from oslo.families.description import Mlp
from oslo.fusion.base import side_by_side
from oslo.fusion.residual import FusedBranch, Pending
from oslo.kernels import native
from oslo.kernels.activation import Activation, bias_activation
from oslo.kernels.linear import linear
from oslo.modules.linear import finished, is_plain_linear, matrix
from oslo.modules.torch_private import child, is_intercepted

ACTIVATIONS: dict[type, Activation] = {
    activations.GELUActivation: Activation.GELU,
    activations.GELUTanh: Activation.GELU_TANH,
    activations.NewGELUActivation: Activation.GELU_TANH,
    activations.FastGELUActivation: Activation.GELU_TANH,
    activations.SiLUActivation: Activation.SILU,
    nn.SiLU: Activation.SILU,
    nn.ReLU: Activation.RELU,
}


class FusedMlp(FusedBranch):
    parts: Mlp

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor | Pending:
        parts = self.parts
        activation, up, down = child(self, parts.activation), child(self, parts.up), child(self, parts.down)
        kind = ACTIVATIONS.get(type(activation))
        if kind is None or is_intercepted(activation):
            native.warn_of_fallback(f"{type(activation).__name__} is hooked, or has no fused kernel")
            return super().forward(*args, **kwargs)

        (x,) = (*args, *kwargs.values())  # families name it differently
        if not parts.gate and is_plain_linear(up):
            inner, bias = linear(x, [matrix(up)]), up.bias  # the kernel sums the bias's gradient as it goes
        else:
            inner, bias = side_by_side([child(self, parts.gate), up] if parts.gate else [up], x), None
        if not is_plain_linear(down):
            return self.end(down(bias_activation(inner, bias, kind, bool(parts.gate))), None, parts.dropout)
        product = bias_activation(inner, bias, kind, bool(parts.gate), matrix(down))
        return self.end(finished(down, product), down.bias, parts.dropout)
