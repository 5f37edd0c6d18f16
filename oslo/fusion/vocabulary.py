"""The fused token embedding, and the head for calls that want logits. Training goes to `head_cross_entropy` instead.

A layer that is split by token keeps its own `forward`, which joins what the ranks' `own_*` methods give.
"""

from torch import Tensor, nn

from oslo.compat.diversion import Divertible
from oslo.fusion.base import Fused
from oslo.kernels.embedding import embedding
from oslo.kernels.linear import linear


class FusedEmbedding(Fused):
    weight: nn.Parameter
    padding_idx: int | None
    is_split: bool

    def own_vectors(self, ids: Tensor) -> Tensor:
        return embedding(ids, self.weight, self.padding_idx)

    def forward(self, ids: Tensor) -> Tensor:
        return super().forward(ids) if self.is_split else self.own_vectors(ids)


class FusedHead(Fused, Divertible):
    weight: nn.Parameter
    bias: nn.Parameter | None
    is_split: bool

    def own_logits(self, hidden: Tensor) -> Tensor:
        return linear(hidden, [self.weight], self.bias)

    def compute(self, hidden: Tensor) -> Tensor:
        return super().compute(hidden) if self.is_split else self.own_logits(hidden)
