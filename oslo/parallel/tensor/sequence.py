"""Sequence parallelism: between branches, each tensor rank keeps a part of the tokens instead of a copy of them all.

What a block does outside its branches (norms, dropout, residual adds) works on one token at a time, so its own
`forward` runs on a part unchanged. A branch gathers the tokens where it starts, and scatters their sum where it ends.
That is the traffic of the all-reduce which it replaces.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from oslo.compat.derivatives import first_order_only
from oslo.compat.mixins import add_mixin
from oslo.distributed import random
from oslo.distributed.axis import Axis
from oslo.parallel.tensor.whole import sum_whole_parameters

Move = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class TokenSplit:
    """Between the whole, (*shape, width), and a rank's part, (1, tokens / ranks, width), which zeros fill up."""

    axis: Axis
    shape: torch.Size

    def _by_rank(self, whole: Tensor) -> Tensor:
        flat, missing = whole.flatten(0, -2), -self.shape.numel() % self.axis.size
        return (F.pad(flat, (0, 0, 0, missing)) if missing else flat.contiguous()).unflatten(0, (self.axis.size, -1))

    def keep(self, whole: Tensor) -> Tensor:
        return self._by_rank(whole)[self.axis.rank, None].clone()

    def gather(self, part: Tensor) -> Tensor:
        parts = part.new_empty(self.axis.size, *part.shape[1:])
        dist.all_gather_single(parts, part.contiguous(), group=self.axis.group)
        return parts.flatten(0, 1)[: self.shape.numel()].unflatten(0, self.shape).detach()

    def start_sum(self, whole: Tensor) -> tuple[Tensor, dist.Work]:
        """This rank's part of the sum over all ranks, which is there when the work is done."""
        parts = self._by_rank(whole)
        part = parts.new_empty(1, *parts.shape[1:])
        return part, dist.reduce_scatter_single(part, parts, group=self.axis.group, async_op=True)

    def sum(self, whole: Tensor) -> Tensor:
        part, work = self.start_sum(whole)
        work.wait()
        return part


class Moved(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, there: Move, back: Move) -> Tensor:
        ctx.back = back
        return there(x)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.back(grad), None, None


@dataclass
class Tokens:
    """How a model's tokens lie now. None means that every rank has them all."""

    axis: Axis
    between_blocks: TokenSplit | None = None
    in_block: TokenSplit | None = None

    @property
    def is_partial(self) -> bool:
        return self.in_block is not None


class SequenceParallelBlock(nn.Module):
    name_prefix = ""
    tokens: Tokens
    is_first: bool  # of a run of blocks that this rank computes in one go
    is_last: bool

    def __call__(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Outside gradient checkpointing, which therefore keeps a part, and replays the call with its own split."""
        if self.is_first:
            is_training = self.training and torch.is_grad_enabled()
            self.tokens.between_blocks = TokenSplit(self.tokens.axis, x.shape[:-1]) if is_training else None
        if (split := self.tokens.between_blocks) is None:
            return super().__call__(x, *args, **kwargs)
        x = Moved.apply(x, split.keep, split.gather) if self.is_first else x
        result = super().__call__(x, *args, token_split=split, **kwargs)
        if not self.is_last:
            return result
        self.tokens.between_blocks = None
        whole = Moved.apply(result[0] if isinstance(result, tuple) else result, split.gather, split.keep)
        return (whole, *result[1:]) if isinstance(result, tuple) else whole

    def forward(self, x: Tensor, *args: Any, token_split: TokenSplit | None = None, **kwargs: Any) -> Any:
        if token_split is None:
            return super().forward(x, *args, **kwargs)
        self.tokens.in_block = token_split
        try:
            # Other tokens need other dropout masks.
            with random.seeded(random.derive_seed(random.draw_seed(), token_split.axis.rank), x.device):
                return super().forward(x, *args, **kwargs)
        finally:
            self.tokens.in_block = None


def split_tokens(runs: Sequence[Sequence[nn.Module]], tokens: Tokens) -> None:
    for run in runs:
        for block in run:
            sum_whole_parameters(block.modules(), tokens)
            add_mixin(block, SequenceParallelBlock, tokens=tokens, is_first=block is run[0], is_last=block is run[-1])
