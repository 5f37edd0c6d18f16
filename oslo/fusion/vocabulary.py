"""The fused token embedding, and the head for calls that want logits. Training goes to `head_cross_entropy` instead.

A vocabulary-parallel layer keeps its own `forward`, which holds the collectives. These mixins replace only the
`local_*` method that it calls for this rank's tokens.
"""

from torch import Tensor, nn

from oslo.compat.diversion import Divertible
from oslo.fusion.base import Fused
from oslo.kernels import native
from oslo.kernels.embedding import embedding
from oslo.kernels.linear import linear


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
    """Mixin for the `nn.Linear` that gives the logits."""

    weight: nn.Parameter
    bias: nn.Parameter | None
    is_vocab_parallel: bool

    def local_logits(self, hidden: Tensor) -> Tensor:
        """(..., hidden_size) -> (..., this rank's tokens)."""
        return linear(hidden, [self.weight], self.bias)

    def compute(self, hidden: Tensor) -> Tensor:
        return super().compute(hidden) if self.is_vocab_parallel else self.local_logits(hidden)
