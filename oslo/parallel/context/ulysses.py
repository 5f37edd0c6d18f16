"""Moves tensors between whole rows, which every context rank has alike, each rank's tokens, and each rank's heads.

    by tokens: (batch, this rank's tokens, all heads, head_dim)
    by heads:  (batch, length, this rank's heads, head_dim)

The gradient of a part is the true one times the number of ranks, so that the ranks' mean is right for every weight.

Two all-to-alls stand around a mixer, and each is the other's backward pass. Several tensors travel in one message,
token by token, so that the parts that arrive are already whole rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from oslo.compat.derivatives import first_order_only, with_backward
from oslo.distributed.axis import Axis
from oslo.distributed.collectives import all_to_all, join_parts, scale_gradient, sum_gradients, sum_parts
from oslo.distributed.shard import split_evenly


@dataclass(frozen=True)
class TokenParts:
    """Consecutive parts of rows of `length` tokens, which differ by at most one token."""

    axis: Axis
    length: int

    @property
    def lengths(self) -> list[int]:
        """Of each rank's part."""
        return [len(part) for part in split_evenly(self.length, self.axis.size)]

    @property
    def own(self) -> range:
        """The positions that this rank holds."""
        return split_evenly(self.length, self.axis.size)[self.axis.rank]

    def cut(self, whole: Tensor, dim: int = 1) -> Tensor:
        """This rank's tokens along `dim`. Backward, every rank gets the gradient of the whole."""
        return with_backward(
            whole,
            lambda x: x.narrow(dim, self.own.start, len(self.own)).clone(memory_format=torch.contiguous_format),
            lambda grad: self.joined(grad / self.axis.size, dim),
        )

    def gather(self, part: Tensor) -> Tensor:
        """(rows, this rank's tokens, ...) -> (rows, length, ...), for code that every rank then runs alike."""
        return self.joined(scale_gradient(part, self.axis.size), dim=1)

    def shared(self, part: Tensor) -> Tensor:
        """(rows, this rank's tokens, ...) -> (rows, length, ...), for each rank to do its own part of the work with."""
        return sum_gradients(self.joined(part, dim=1), self.axis)

    def sum(self, term: Tensor) -> Tensor:
        """Adds up a result for this rank's tokens, such as their share of the loss."""
        return sum_parts(scale_gradient(term, self.axis.size).clone(), self.axis)

    def joined(self, part: Tensor, dim: int) -> Tensor:
        """All the ranks' tokens along `dim`, with the gradient left unscaled."""
        return join_parts(part.movedim(dim, -1), self.lengths, self.axis).movedim(-1, dim).contiguous()


@dataclass(frozen=True)
class Exchange:
    """Says for each of some tensors which of its heads each rank gets. Two ranks may get the same KV head."""

    parts: TokenParts
    heads: Sequence[Sequence[range]]  # by tensor and rank
    head_dims: Sequence[int]  # by tensor

    def to_heads(self, *by_tokens: Tensor) -> tuple[Tensor, ...]:
        return _Exchanged.apply(self._to_heads, self._to_tokens, *by_tokens)

    def to_tokens(self, *by_heads: Tensor) -> tuple[Tensor, ...]:
        return _Exchanged.apply(self._to_tokens, self._to_heads, *by_heads)

    def _to_heads(self, by_tokens: Sequence[Tensor]) -> list[Tensor]:
        batch = len(by_tokens[0])
        axis = self.parts.axis
        sent, received = self._sizes(batch)
        message = by_tokens[0].new_empty(sum(sent))
        for rank, to_rank in enumerate(message.split(sent)):
            for heads, x, place in zip(self.heads, by_tokens, self._places(to_rank, rank, batch), strict=True):
                place.copy_(x[:, :, heads[rank].start : heads[rank].stop])
        arrived = all_to_all(message, sent, received, axis)
        return self._places(arrived, axis.rank, batch, self.parts.length)

    def _to_tokens(self, by_heads: Sequence[Tensor]) -> list[Tensor]:
        batch = len(by_heads[0])
        axis = self.parts.axis
        received, sent = self._sizes(batch)
        message = by_heads[0].new_empty(sum(sent))
        for x, place in zip(by_heads, self._places(message, axis.rank, batch, self.parts.length), strict=True):
            place.copy_(x)
        arrived = all_to_all(message, sent, received, axis).split(received)
        by_rank = [self._places(from_rank, rank, batch) for rank, from_rank in enumerate(arrived)]
        return [_join_heads(pieces, heads) for *pieces, heads in zip(*by_rank, self.heads, strict=True)]

    def _features(self, rank: int) -> list[int]:
        """For each tensor, how many features of a token that rank gets."""
        return [len(heads[rank]) * head_dim for heads, head_dim in zip(self.heads, self.head_dims, strict=True)]

    def _sizes(self, batch: int) -> tuple[list[int], list[int]]:
        """The elements that this rank sends to each, and receives from each, on the way to the heads."""
        axis = self.parts.axis
        sent = [len(self.parts.own) * batch * sum(self._features(rank)) for rank in range(axis.size)]
        received = [length * batch * sum(self._features(axis.rank)) for length in self.parts.lengths]
        return sent, received

    def _places(self, message: Tensor, rank: int, batch: int, tokens: int | None = None) -> list[Tensor]:
        """Each tensor in a message with that rank's heads, as (batch, tokens, those heads, head_dim)."""
        features = self._features(rank)
        by_row = message.view(tokens or len(self.parts.own), batch, sum(features)).transpose(0, 1)
        return [
            part.unflatten(-1, (len(heads[rank]), head_dim))
            for part, heads, head_dim in zip(by_row.split(features, -1), self.heads, self.head_dims, strict=True)
        ]


def _join_heads(pieces: Sequence[Tensor], heads: Sequence[range]) -> Tensor:
    """Lays the ranks' heads side by side. Where two have the same KV head, their gradients add up."""
    all_heads = max(own.stop for own in heads)
    if sum(map(len, heads)) == all_heads:
        return torch.cat(list(pieces), dim=2)
    batch, tokens, _, head_dim = pieces[0].shape
    total = pieces[0].new_zeros(batch, tokens, all_heads, head_dim)
    for piece, own in zip(pieces, heads, strict=True):
        total[:, :, own.start : own.stop] += piece
    return total


class _Exchanged(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, there: Any, back: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.back = back
        return tuple(there(tensors))

    @staticmethod
    @first_order_only
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.back(grads)
