"""Single modules on the kernels: norms, the vocabulary, and the parts of a block that are not fused as a branch.

A vocabulary-parallel layer keeps its own `forward`, which holds the collectives. Its mixin here replaces only the
`local_*` method that it calls for this rank's tokens.
"""

from torch import Tensor, nn
from transformers import PreTrainedConfig

from oslo.compat.diversion import Divertible
from oslo.compat.linear import Projection, matrix
from oslo.compat.transformers_private import SwitchedAttention
from oslo.families.probes import NormFormula
from oslo.fusion.base import Fused
from oslo.kernels import attention_interface, native
from oslo.kernels.activation import Activation, bias_activation
from oslo.kernels.dropout import bias_dropout_add
from oslo.kernels.embedding import embedding
from oslo.kernels.linear import linear
from oslo.kernels.norm import Norm, normalize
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


class FusedDropout(Fused):
    """Mixin for an `nn.Dropout`. It keeps no mask."""

    p: float
    inplace: bool

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.inplace or not x.ndim:
            return super().forward(x)
        return bias_dropout_add(x, None, None, self.p)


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


def has_options(table: nn.Module) -> bool:
    """Whether an `nn.Embedding` is set to do more than look its rows up."""
    return bool(table.max_norm is not None or table.scale_grad_by_freq or table.sparse)


class FusedEmbedding(Fused):
    """Mixin for the `nn.Embedding` of the tokens."""

    weight: nn.Parameter
    padding_idx: int | None
    is_vocab_parallel: bool

    def local_embeddings(self, ids: Tensor) -> Tensor:
        """(...) -> (..., hidden_size)."""
        if has_options(self):
            native.warn_of_fallback("the embedding has max_norm, scale_grad_by_freq or sparse")
            return super().local_embeddings(ids) if self.is_vocab_parallel else super().forward(ids)  # type: ignore[misc]
        return embedding(ids, self.weight, self.padding_idx)

    def forward(self, ids: Tensor) -> Tensor:
        return super().forward(ids) if self.is_vocab_parallel else self.local_embeddings(ids)


class FusedHead(Fused, Divertible):
    """Mixin for the `nn.Linear` that gives the logits. Training goes to `head_cross_entropy` instead."""

    weight: nn.Parameter
    bias: nn.Parameter | None
    is_vocab_parallel: bool

    def local_logits(self, hidden: Tensor) -> Tensor:
        """(..., hidden_size) -> (..., this rank's tokens)."""
        return linear(hidden, [self.weight], self.bias)

    def compute(self, hidden: Tensor) -> Tensor:
        return super().compute(hidden) if self.is_vocab_parallel else self.local_logits(hidden)
