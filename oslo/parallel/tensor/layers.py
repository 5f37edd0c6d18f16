"""Layers that hold a slice of their weight. Each is a mixin for the layer that the model already has.

A branch (attention or MLP) starts with column-parallel layers, which keep some output features, and ends with a
row-parallel layer, which keeps the matching input features. So it costs one all-reduce forward, at its end (Megatron's
g), and one backward, at its start (Megatron's f).
"""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oslo.call_context import current
from oslo.compat.linear import OwnProduct, matrix, output_dim
from oslo.distributed.axis import Axis
from oslo.distributed.collectives import join_parts, sum_gradients, sum_parts
from oslo.distributed.shard import records
from oslo.kernels.plain_linear import PostponingLinear
from oslo.parallel.tensor.exposure import HoldsSlices
from oslo.parallel.tensor.region import Region


class ColumnRegion(Protocol):
    """What a column-parallel layer needs of its `Region`."""

    @property
    def axis(self) -> Axis: ...

    def column_input(self, x: Tensor) -> Tensor: ...


class ColumnParallel(HoldsSlices, PostponingLinear):
    """(..., in_features) -> (..., this rank's out_features). The region applies f, once for all such layers."""

    name_prefix = "ColumnParallel"
    region: ColumnRegion

    def forward(self, x: Tensor) -> Tensor:
        return self.product(self.region.column_input(x), self.bias)


class GatheredColumnParallel(HoldsSlices):
    """A column-parallel layer outside any branch. Every rank gets its whole output, (..., out_features)."""

    name_prefix = "GatheredColumnParallel"
    axis: Axis
    features_by_rank: list[int]  # how many outputs each rank computes
    bias: nn.Parameter | None

    def forward(self, x: Tensor) -> Tensor:
        x = sum_gradients(x, self.axis)
        # A `Conv1D` would reshape its product to `nf` features, which are those of the whole output.
        is_stock_conv1d = output_dim(self) == 1 and not isinstance(self, OwnProduct)
        part = F.linear(x, matrix(self), self.bias) if is_stock_conv1d else super().forward(x)
        return join_parts(part, self.features_by_rank, self.axis)


class PackedColumnParallel(HoldsSlices):
    """One layer for queries, keys and values, with more ranks than KV heads.

    A rank computes its own queries, and some features of the one KV head that it shares. The ranks exchange those, so
    the output is (..., this rank's query features + 2 * head_dim).
    """

    name_prefix = "PackedColumnParallel"
    region: ColumnRegion
    kv_features_by_rank: list[int]  # how many features of keys and values each rank computes
    local_kv_features: range  # those of this rank's KV head, among all that the ranks compute

    def forward(self, x: Tensor) -> Tensor:
        axis = self.region.axis
        y = super().forward(self.region.column_input(x))
        query_features = y.shape[-1] - self.kv_features_by_rank[axis.rank]
        queries, kv_part = y.tensor_split([query_features], dim=-1)
        all_kv = sum_gradients(join_parts(kv_part, self.kv_features_by_rank, axis), axis)
        local_kv = all_kv[..., self.local_kv_features.start : self.local_kv_features.stop]
        return torch.cat([queries, local_kv], dim=-1)


class SharedColumnParallel(HoldsSlices):
    """A key or value layer whose head other ranks hold too. Each sees some of its queries, so they add gradients."""

    name_prefix = "SharedColumnParallel"
    region: ColumnRegion

    def forward(self, x: Tensor) -> Tensor:
        shared = {name: self._with_summed_gradient(name, value) for name, value in self.named_parameters(recurse=False)}
        x = self.region.column_input(x)
        if isinstance(self, OwnProduct):
            return self.product(x, shared.get("bias"))
        return F.linear(x, shared["weight"], shared.get("bias"))

    def _with_summed_gradient(self, name: str, value: Tensor) -> Tensor:
        if not (torch.is_grad_enabled() and value.requires_grad):
            return value
        # Set among zeros, the gradients of all heads go in one all-reduce over the ranks' existing group.
        shard = records(self)[name]
        whole = value.new_zeros(shard.shape)
        shard.put(value, whole)
        ((index_in_whole, _),) = shard.pieces()
        return sum_gradients(whole, self.region.axis)[index_in_whole]


class RowParallel(HoldsSlices, PostponingLinear):
    """(..., this rank's in_features) -> (..., out_features). The bias is whole, and is added after g."""

    name_prefix = "RowParallel"
    region: Region

    def forward(self, x: Tensor) -> Tensor:
        # The region ends before the product, because gradient checkpointing may stop its replay in there.
        lora_output = self.region.end(x.device)
        y = self.region.reduce(self.product(x, None), lora_output)
        bias = self.bias
        return y if bias is None else y + bias.to(y.dtype)

    def finish(self, product: Tensor) -> Tensor:
        """Ends the region for a fused branch, which computes this layer's product and adds its bias itself."""
        return self.region.reduce(product, self.region.end(product.device))


class VocabParallel(HoldsSlices):
    """A layer with a row of its weight for each token, of which this rank keeps some."""

    name_prefix = "VocabParallel"
    axis: Axis
    token_ranges: list[range]  # the token ids that each rank keeps
    weight: nn.Parameter

    @property
    def tokens(self) -> range:
        """The token ids that this rank keeps."""
        return self.token_ranges[self.axis.rank]


class VocabParallelEmbedding(VocabParallel):
    """ids: (...) -> (..., hidden_size). Each rank gives zeros for the others' tokens, and g adds them up."""

    def local_embeddings(self, ids: Tensor) -> Tensor:
        """Looks up rows of this rank's slice. `FusedEmbedding` overrides it."""
        return super().forward(ids)

    def forward(self, ids: Tensor) -> Tensor:
        # Ids outside the whole vocabulary stay outside this part of it, to fail here as they do in nn.Embedding.
        is_valid = (ids >= 0) & (ids < self.token_ranges[-1].stop)
        is_remote = is_valid & ((ids < self.tokens.start) | (ids >= self.tokens.stop))
        local_ids = (ids - self.tokens.start).masked_fill_(is_remote, 0)
        embeddings = self.local_embeddings(local_ids).masked_fill(is_remote[..., None], 0)
        return sum_parts(embeddings, self.axis)


class VocabParallelHead(VocabParallel):
    """(..., hidden_size) -> (..., vocab_size): every rank gets whole logits. A training loss does without them."""

    bias: nn.Parameter | None

    def local_logits(self, hidden: Tensor) -> Tensor:
        """The logits of this rank's tokens. `FusedHead` overrides it."""
        return super().forward(hidden)

    def forward(self, hidden: Tensor) -> Tensor:
        part = self.local_logits(sum_gradients(hidden, self.axis))
        if current.divides_logits:
            return part
        return join_parts(part, [len(tokens) for tokens in self.token_ranges], self.axis)
