"""The fused LayerNorm and RMSNorm."""

from torch import Tensor

from oslo.families.probes import NormFormula
from oslo.fusion.base import Fused
from oslo.kernels.norm import Norm, normalize


class FusedNorm(Fused):
    """Mixin for a module that was seen to compute `formula`."""

    formula: NormFormula

    def settings(self) -> Norm:
        """The module's present parameters and epsilon, as the kernel takes them."""
        formula = self.formula
        weight: Tensor | None = getattr(self, "weight", None)
        if weight is not None and formula.adds_one:  # such a norm stores its gain less one
            weight = 1 + weight.float()
        bias = getattr(self, "bias", None) if formula.is_centered else None
        return Norm(weight, bias, getattr(self, formula.eps), formula.is_centered, formula.widens)

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        if not self.follows_formula():
            return super().forward(*args, **kwargs)
        (x,) = (*args, *kwargs.values())  # classes name it differently
        return normalize(x, self.settings())
