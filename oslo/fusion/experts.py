"""The fused stack of experts: one permutation, grouped products with the activation between them, one weighted sum."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oslo import call_context
from oslo.compat.torch_private import child
from oslo.compat.transformers_private import apply_own_gate, experts_implementation
from oslo.families.formula import ExpertsFormula
from oslo.fusion.base import ByFormula
from oslo.fusion.mlp import call_activation, kernel_for
from oslo.fusion.stacked_lora import updates_of, with_whole_updates
from oslo.kernels import native
from oslo.kernels.activation import bias_activation
from oslo.kernels.experts import WidensWeights, grouped_linear, has_grouped_kernel, widening_grouped_linear
from oslo.kernels.int8 import Int8Weight
from oslo.kernels.permutation import Routes, combine, dispatch, route

_REPLACED_IMPLEMENTATIONS = ("auto", "eager", "grouped_mm", "batched_mm")
_READ_BY_KERNELS = (Tensor, nn.Parameter, Int8Weight)
_RANK_UNIT = 8  # PyTorch's grouped product takes only rows that are multiples of 16 bytes


class FusedExperts(ByFormula):
    """Mixin for transformers' stack of experts. It computes those whose weights it has, however many they are."""

    formula: ExpertsFormula
    reads_stored_weights = True  # a quantized stack then leaves the widening to it

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        """x: (tokens, hidden_size); expert_ids and routing_weights: (tokens, top_k) -> (tokens, hidden_size)."""
        x, expert_ids, routing_weights = (*args, *kwargs.values())  # families name them differently
        if not self._takes(x):
            if isinstance(self, WidensWeights):
                return self.call_widened(self._unfused, *args, **kwargs)
            return self._unfused(*args, **kwargs)
        known = call_context.current.sorted_rows
        if known is not None and known[0] is x:  # an expert rank has sorted them, and weights the results itself
            return self._of_sorted_rows(x, known[1]).to(x.dtype)
        routes = route(expert_ids, len(getattr(self, self.formula.up)))
        return combine(self._of_sorted_rows(dispatch(x, routes), routes), routing_weights, routes).to(x.dtype)

    def _of_sorted_rows(self, x: Tensor, routes: Routes) -> Tensor:
        """(rows, hidden_size) -> the same shape, each row from its expert."""
        formula = self.formula
        intermediate = self._project(x, formula.up, formula.up_bias, routes)
        return self._project(self._activate(intermediate, routes), formula.down, formula.down_bias, routes)

    def _unfused(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        with with_whole_updates(self):
            return super().forward(*args, **kwargs)

    def _is_quantized(self, name: str) -> bool:
        return isinstance(self, WidensWeights) and bool(self.stored(name))

    def _takes(self, x: Tensor) -> bool:
        """Whether this call is not left to transformers' own products."""
        implementation = experts_implementation(self)
        if implementation not in _REPLACED_IMPLEMENTATIONS:
            native.warn_of_fallback(f"the experts are left to {implementation}, which the model was told to use")
            return False
        if not self.follows_formula():
            return False
        if not (x.is_cpu or torch.is_grad_enabled() or has_grouped_kernel(x)):
            return False  # for a few tokens it copies their experts' weights, which a CUDA graph can capture
        weights = [getattr(self, name) for name in (self.formula.up, self.formula.down) if not self._is_quantized(name)]
        if any(type(weight) not in _READ_BY_KERNELS or not weight.is_floating_point() for weight in weights):
            native.warn_of_fallback("the experts' weights are no plain tensors")
            return False
        return True

    def _project(self, x: Tensor, name: str, bias_name: str | None, routes: Routes) -> Tensor:
        bias = None if bias_name is None else getattr(self, bias_name)
        if isinstance(self, WidensWeights) and self.stored(name):
            y = widening_grouped_linear(x, self, name, self.formula.is_transposed, routes, bias)
        else:
            y = grouped_linear(x, getattr(self, name), self.formula.is_transposed, routes, bias)
        for a, b, scale in updates_of(self, name):
            if not routes.is_on_host and (lacking := -a.shape[1] % _RANK_UNIT):
                a, b = F.pad(a, (0, 0, 0, lacking)), F.pad(b, (0, lacking))
            low_rank = grouped_linear(x, a.to(y.dtype), False, routes)
            y = y + grouped_linear(low_rank, (scale * b).to(y.dtype).contiguous(), False, routes)
        return y

    def _activate(self, x: Tensor, routes: Routes) -> Tensor:
        formula = self.formula
        if formula.activation is None:
            return apply_own_gate(self, x)
        if not isinstance(formula.activation, str):
            return bias_activation(x, None, formula.activation, formula.is_gated)
        activation = child(self, formula.activation)
        kind = kernel_for(activation)
        if kind is None:  # it may have parameters, whose gradients are sums over all the rows
            return routes.without_spare_rows(
                call_activation(activation, routes.without_spare_rows(x), formula.is_gated)
            )
        return bias_activation(x, None, kind, formula.is_gated)
