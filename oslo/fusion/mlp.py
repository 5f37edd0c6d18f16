"""The fused MLP, and the recognition of its activation."""

import re
from functools import partial

import torch
from torch import Tensor, nn
from transformers import activations

from oslo.compat.linear import finished, is_plain_linear, matrix, started
from oslo.compat.mixins import original_classes
from oslo.compat.torch_private import child, is_intercepted
from oslo.families.assumptions import TORCH_NAMES
from oslo.families.formula import MlpFormula, value_of
from oslo.families.probes import computes
from oslo.fusion.base import FusedBranch, dropout_rate
from oslo.fusion.layers import FusedActivation
from oslo.fusion.projections import concatenated_outputs, last_projection
from oslo.fusion.residual import BranchOutput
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
    activations.ReLUSquaredActivation: Activation.RELU_SQUARED,
}
_OSLO_ATTRIBUTES = {"kind", "assumptions", "_shards"}  # what oslo's passes leave on an activation module


def activation_kind(module: nn.Module) -> Activation | None:
    """The kernel's activation that the module computes, if any.

    A class that is not in `ACTIVATIONS` is run on some numbers, unless it has settings that could change its values.
    """
    cls = original_classes(type(module))[0]
    if cls is nn.GELU:
        return Activation.GELU_TANH if module.approximate == "tanh" else Activation.GELU
    settings = vars(module).keys() - TORCH_NAMES - _OSLO_ATTRIBUTES
    if cls in ACTIVATIONS:  # some keep their function as an attribute
        return ACTIVATIONS[cls] if not settings or _computes(module, ACTIVATIONS[cls]) else None
    if settings or not re.search("gelu|silu|swish", cls.__name__, re.IGNORECASE):
        return None
    return next((kind for kind in Activation if _computes(module, kind)), None)


def _computes(module: nn.Module, kind: Activation) -> bool:
    return computes(module, partial(bias_activation_reference, bias=None, kind=kind))


class FusedMlp(FusedBranch):
    """Mixin that replaces the whole `forward` of a module which was seen to compute `formula`."""

    formula: MlpFormula  # its paths start at this module

    def forward(self, *args: Tensor, for_block: bool = False, **kwargs: Tensor) -> Tensor | BranchOutput:
        """(..., hidden_size) -> (..., hidden_size). With `for_block`, a fused block alone sees the result."""
        if obstacle := self.obstacle({}):
            native.warn_of_fallback(f"an MLP {obstacle}")
            return super().forward(*args, **kwargs)
        (x,) = (*args, *kwargs.values())  # families name it differently
        output = run_mlp(self, self.formula, x)
        return output if for_block else output.compute()


def run_mlp(module: nn.Module, formula: MlpFormula, x: Tensor, factor: Tensor | None = None) -> BranchOutput:
    """The formula, whose paths start at `module`, on x: (..., hidden_size). `factor` is for one that takes it."""
    columns = [child(module, path) for path in formula.columns]
    activation = formula.activation
    kind = kernel_for(child(module, activation)) if isinstance(activation, str) else activation
    if factor is not None:  # which then stands where a gated MLP has its second half
        intermediate = concatenated_outputs(columns, x)
        intermediate = torch.cat([intermediate, factor.to(intermediate.dtype).expand_as(intermediate)], dim=-1)
        bias = None
    elif kind is not None and not formula.is_gated and is_plain_linear(columns[0]):
        intermediate = linear(started(columns[0], x), [matrix(columns[0])])
        bias = columns[0].bias  # left to the activation's kernel, which sums its gradient as it goes
    else:
        intermediate = concatenated_outputs(columns, x)
        bias = None
    if formula.limit is not None:
        intermediate = _within(value_of(module, formula.limit), intermediate)

    is_gated = formula.is_gated or factor is not None
    down = None if formula.out is None else child(module, formula.out)
    inner_p = dropout_rate(module, formula.dropout)
    output_p = dropout_rate(module, formula.output_dropout)
    goes_straight_down = down is not None and not inner_p and formula.inner_norm is None and is_plain_linear(down)
    if kind is not None and down is not None and goes_straight_down:
        product = bias_activation(intermediate, bias, kind, is_gated, matrix(down))
        return BranchOutput(finished(down, product), down.bias, output_p)  # a row-parallel layer all-reduces here

    if kind is not None:
        hidden = bias_activation(intermediate, bias, kind, is_gated)
    else:
        hidden = call_activation(child(module, str(activation)), intermediate, is_gated)
    hidden = BranchOutput(hidden, None, inner_p).compute()
    if formula.inner_norm is not None:
        hidden = child(module, formula.inner_norm)(hidden)
    if down is None:
        return BranchOutput(hidden, None, output_p)
    return BranchOutput(*last_projection(down, hidden), output_p)


def _within(limit: float, gate_and_up: Tensor) -> Tensor:
    """Clamps both halves in one pass. The gate has no lower bound."""
    lowest = gate_and_up.new_full((2, gate_and_up.shape[-1] // 2), -limit)
    lowest[0] = -torch.inf
    return gate_and_up.clamp(lowest.flatten(), lowest.new_full((), limit))


def kernel_for(activation: nn.Module) -> Activation | None:
    """The kernel that may compute this module now. If there is none, the user is told."""
    if not isinstance(activation, FusedActivation) or is_intercepted(activation):
        native.warn_of_fallback(f"{original_classes(type(activation))[0].__name__} is hooked, or has no fused kernel")
        return None
    return activation.kind if activation.follows_formula() else None


def call_activation(activation: nn.Module, x: Tensor, is_gated: bool) -> Tensor:
    """`bias_activation` with no bias, by the module itself."""
    if not is_gated:
        return activation(x)
    gate, up = x.chunk(2, dim=-1)
    return activation(gate) * up
