"""Single modules on the kernels, for the parts of a block that are not fused as a whole branch."""

from torch import Tensor
from transformers import PreTrainedConfig

from oslo.compat.linear import Projection, matrix
from oslo.compat.transformers_private import SwitchedAttention
from oslo.fusion.base import Fused
from oslo.kernels import attention_interface
from oslo.kernels.activation import Activation, bias_activation
from oslo.kernels.linear import linear
from oslo.kernels.plain_linear import PostponingLinear


class FusedLinear(Fused, Projection):
    """Mixin for `nn.Linear` and `Conv1D`: (..., in_features) -> (..., out_features)."""

    def product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return linear(x, [matrix(self)], bias)

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(self, PostponingLinear):  # it may be parallel, and calls `product` among its collectives
            return super().forward(x)
        return self.product(x, self.bias)


class FusedActivation(Fused):
    """Mixin for a module that computes the activation `kind`."""

    kind: Activation

    def forward(self, x: Tensor) -> Tensor:
        return bias_activation(x, None, self.kind) if self.follows_formula() else super().forward(x)


class FusedAttentionFunction(Fused):
    """Mixin for an attention module whose own `forward` runs, and finds the kernel in transformers' interface."""

    @property
    def config(self) -> SwitchedAttention:
        for_eager = getattr(vars(self)["config"], "eager_replacement", "eager")  # context ranks have a route for it
        config = attention_interface.unrouted_config(self)
        return SwitchedAttention(config, replacement=attention_interface.FUSED, eager_replacement=for_eager)

    @config.setter
    def config(self, config: PreTrainedConfig) -> None:
        vars(self)["config"] = config
