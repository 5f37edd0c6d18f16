"""Layers that hold a slice of their weight. Each is a mixin for the layer that the model already has.

A branch (attention or MLP) starts with column layers, which keep some output features, and ends with a row layer,
which keeps the matching input features. So it costs one all-reduce forward, at its end, and one backward, at its start.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oslo.distributed.axis import Axis
from oslo.distributed.collectives import join_parts, sum_gradients, sum_parts
from oslo.distributed.shard import records
from oslo.kernels.plain_linear import PostponingLinear
from oslo.parallel.tensor.region import Region


class ColumnParallel(PostponingLinear):
    """The region sums the input's gradient, once for all of a branch's column layers."""

    name_prefix = "ColumnParallel"
    region: Region

    def forward(self, x: Tensor) -> Tensor:
        return self.product(self.region.for_column(x), self.bias)


class GatheredColumnParallel(nn.Module):
    """A layer outside any branch. Every rank gets its whole output."""

    name_prefix = "GatheredColumnParallel"
    axis: Axis
    widths: list[int]  # of each rank's outputs

    def forward(self, x: Tensor) -> Tensor:
        return join_parts(super().forward(sum_gradients(x, self.axis)), self.widths, self.axis)


class PackedColumnParallel(nn.Module):
    """Gives this rank's queries and then its one key and value head, of which it computes only some features."""

    name_prefix = "PackedColumnParallel"
    region: Region
    widths: list[int]  # how many features of keys and values each rank computes
    kept: range  # of them all

    def forward(self, x: Tensor) -> Tensor:
        axis, y = self.region.axis, super().forward(self.region.for_column(x))
        queries, part = y.tensor_split([y.shape[-1] - self.widths[axis.rank]], dim=-1)
        whole = sum_gradients(join_parts(part, self.widths, axis), axis)
        return torch.cat([queries, whole[..., self.kept.start : self.kept.stop]], dim=-1)


class SharedColumnParallel(nn.Module):
    """A key or value layer whose head other ranks hold too. Each sees some of its queries, so they add gradients."""

    name_prefix = "SharedColumnParallel"
    region: Region

    def forward(self, x: Tensor) -> Tensor:
        shared = {name: self._share(name, value) for name, value in self.named_parameters(recurse=False)}
        return F.linear(self.region.for_column(x), shared["weight"], shared.get("bias"))

    def _share(self, name: str, value: Tensor) -> Tensor:
        if not (torch.is_grad_enabled() and value.requires_grad):
            return value
        # Set among zeros, the gradients of all heads go in one all-reduce over the ranks' existing group.
        shard = records(self)[name]
        whole = value.new_zeros(shard.shape)
        shard.put(value, whole)
        ((held, _),) = shard.pieces()
        return sum_gradients(whole, self.region.axis)[held]


class RowParallel(PostponingLinear):
    name_prefix = "RowParallel"
    region: Region

    def finish(self, product: Tensor) -> Tensor:
        return self.region.leave(product)

    def forward(self, x: Tensor) -> Tensor:
        self.region.forget_input()
        y, bias = self.finish(self.product(x, None)), self.bias
        return y if bias is None else y + bias.to(y.dtype)


class VocabParallel(nn.Module):
    """A layer with a row of its weight for each token, of which this rank keeps some."""

    name_prefix = "VocabParallel"
    axis: Axis
    token_ranges: list[range]  # each rank's
    weight: nn.Parameter

    @property
    def tokens(self) -> range:
        return self.token_ranges[self.axis.rank]


class VocabParallelEmbedding(VocabParallel):
    def own_vectors(self, ids: Tensor) -> Tensor:
        return super().forward(ids)

    def forward(self, ids: Tensor) -> Tensor:
        # Ids outside the whole vocabulary stay outside this part of it, to fail here as they do in nn.Embedding.
        valid = (ids >= 0) & (ids < self.token_ranges[-1].stop)
        elsewhere = valid & ((ids < self.tokens.start) | (ids >= self.tokens.stop))
        found = self.own_vectors((ids - self.tokens.start).masked_fill_(elsewhere, 0))
        return sum_parts(found.masked_fill(elsewhere[..., None], 0), self.axis)


class VocabParallelHead(VocabParallel):
    """Gives every rank whole logits."""

    bias: nn.Parameter | None

    def own_logits(self, hidden: Tensor) -> Tensor:
        return super().forward(hidden)

    def forward(self, hidden: Tensor) -> Tensor:
        part = self.own_logits(sum_gradients(hidden, self.axis))
        return join_parts(part, [len(tokens) for tokens in self.token_ranges], self.axis)
