"""Layers that hold a slice of their weight. Each is a mixin for the layer that the model already has.

A branch (attention or MLP) starts with column layers, which keep some output features, and ends with a row layer,
which keeps the matching input features. So it costs one all-reduce forward, at its end, and one backward, at its start.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oslo.distributed import random
from oslo.distributed.collectives import join_parts, sum_gradients, sum_parts
from oslo.distributed.mesh import Axis
from oslo.distributed.shard import records
from oslo.modules.linear import Projection, matrix


class Region:
    """The stretch of a branch, from its input to its row layer, in which ranks compute different things."""

    def __init__(self, axis: Axis, has_dropout: bool) -> None:
        self.axis = axis
        self.has_dropout = has_dropout
        self._shared_stream: random.States | None = None

    def enter(self, branch: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """The branch's forward pre-hook."""
        x = args[0] if args else kwargs["hidden_states"]
        self._shared_stream = None
        if self.has_dropout and branch.training:
            # Heads need masks of their own, and ranks with more heads draw more numbers. Outside the region, ranks
            # must go on drawing the same masks.
            self._shared_stream = random.branch_off(random.derive_seed(random.draw_seed(), self.axis.rank), x.device)
        x = sum_gradients(x, self.axis)
        return ((x, *args[1:]), kwargs) if args else (args, {**kwargs, "hidden_states": x})

    def leave(self, part: Tensor) -> Tensor:
        if self._shared_stream is not None:
            random.restore(self._shared_stream, part.device)
            self._shared_stream = None
        return sum_parts(part, self.axis)


class ColumnParallel(Projection):
    """Needs no code of its own: the region sums the input's gradient once for all of a branch's column layers."""

    name_prefix = "ColumnParallel"


class SharedColumnParallel(nn.Module):
    """A key or value layer whose head other ranks hold too. Each sees some of its queries, so they add gradients."""

    name_prefix = "SharedColumnParallel"
    axis: Axis

    def forward(self, x: Tensor) -> Tensor:
        shared = {name: self._share(name, value) for name, value in self.named_parameters(recurse=False)}
        return F.linear(x, shared["weight"], shared.get("bias"))

    def _share(self, name: str, value: Tensor) -> Tensor:
        if not (torch.is_grad_enabled() and value.requires_grad):
            return value
        # Set among zeros, the gradients of all heads go in one all-reduce over the ranks' existing group.
        shard = records(self)[name]
        whole = value.new_zeros(shard.shape)
        shard.put(value, whole)
        ((held, _),) = shard.pieces()
        return sum_gradients(whole, self.axis)[held]


class RowParallel(Projection):
    name_prefix = "RowParallel"
    region: Region

    def finish(self, product: Tensor) -> Tensor:
        return self.region.leave(product)

    def forward(self, x: Tensor) -> Tensor:
        # Flat, since the sum overwrites the product, which must therefore not be a view.
        y = self.finish(F.linear(x.flatten(0, -2), matrix(self))).unflatten(0, x.shape[:-1])
        return y if self.bias is None else y + self.bias.to(y.dtype)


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
    padding_idx: int | None

    def own_vectors(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.weight, self.padding_idx)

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
        return F.linear(hidden, self.weight, self.bias)

    def forward(self, hidden: Tensor) -> Tensor:
        part = self.own_logits(sum_gradients(hidden, self.axis))
        return join_parts(part, [len(tokens) for tokens in self.token_ranges], self.axis)
