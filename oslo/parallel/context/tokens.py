"""Moves tensors between whole rows, which every context rank has alike, and each rank's part of their tokens.

The gradient of a part is the true one times the number of ranks, so that the ranks' mean is right for every weight.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from oslo.compat.derivatives import first_order_only
from oslo.distributed.all_to_all import scale_gradient
from oslo.distributed.axis import Axis
from oslo.distributed.collectives import join_parts, sum_parts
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
        return _Cut.apply(whole, self, dim)

    def gather(self, part: Tensor) -> Tensor:
        """(rows, this rank's tokens, ...) -> (rows, length, ...), for code that every rank then runs alike."""
        return self.joined(scale_gradient(part, self.axis.size), dim=1)

    def sum(self, term: Tensor) -> Tensor:
        """Adds up a result for this rank's tokens, such as their share of the loss."""
        return sum_parts(scale_gradient(term, self.axis.size).clone(), self.axis)

    def joined(self, part: Tensor, dim: int) -> Tensor:
        """All the ranks' tokens along `dim`, with the gradient left unscaled."""
        return join_parts(part.movedim(dim, -1), self.lengths, self.axis).movedim(-1, dim).contiguous()


class _Cut(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, parts: TokenParts, dim: int) -> Tensor:
        ctx.parts = parts
        ctx.dim = dim
        return whole.narrow(dim, parts.own.start, len(parts.own)).clone(memory_format=torch.contiguous_format)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.parts.joined(grad / ctx.parts.axis.size, ctx.dim), None, None
