"""Single layers and attention cores on the kernels, for the parts of a block that are not fused as a whole."""

from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from oslo.compat import source
from oslo.compat.linear import Projection, matrix
from oslo.compat.transformers_private import SwitchedAttention
from oslo.fusion.base import Fused
from oslo.kernels import native
from oslo.kernels.activation import Activation, bias_activation
from oslo.kernels.attention import attention
from oslo.kernels.linear import linear
from oslo.kernels.softmax import Visibility

_IMPLEMENTATION = "oslo"


class FusedLinear(Fused):
    bias: nn.Parameter | None

    def product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return linear(x, [matrix(self)], bias)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) if isinstance(self, Projection) else self.product(x, self.bias)


class FusedActivation(Fused):
    kind: Activation

    def forward(self, x: Tensor) -> Tensor:
        return bias_activation(x, None, self.kind)


class FusedCore(Fused):
    """Its own `forward` runs, and finds the kernel through transformers' attention interface."""

    @property
    def config(self) -> Any:
        return SwitchedAttention(vars(self)["config"], replacement=_IMPLEMENTATION)


def uses_interface(module: nn.Module) -> bool:
    """Whether it looks its attention function up by name, and reads that name for nothing else."""
    return (
        "config" in vars(module)
        and source.mentions(module, "get_interface") == source.mentions(module, "_attn_implementation") == 1
    )


def _attend(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Takes what `sdpa_attention_forward` does."""
    extras = [name for name in ("position_bias", "softcap", "s_aux") if kwargs.get(name) is not None]
    if extras or k.shape != v.shape:
        native.warn_of_fallback(f"the attention kernel takes no {extras[0] if extras else 'values of another width'}")
        return sdpa_attention_forward(module, q, k, v, attention_mask, dropout, scaling, is_causal, **kwargs)
    visibility = Visibility(attention_mask)
    if (
        attention_mask is None
        and q.shape[2] > 1
        and (getattr(module, "is_causal", True) if is_causal is None else is_causal)
    ):
        visibility, k, v = Visibility(None, True), k[:, :, : q.shape[2]], v[:, :, : q.shape[2]]
    return attention(q, k, v, q.shape[-1] ** -0.5 if scaling is None else scaling, visibility, dropout), None


AttentionInterface.register(_IMPLEMENTATION, _attend)
