"""Megatron's sequence parallelism: between branches, each tensor rank keeps a part of the tokens, and not them all.

What a block does outside its branches (norms, dropout, residual adds) works on one token at a time, so its own
`forward` runs on a part unchanged. A branch all-gathers the tokens where it starts, and reduce-scatters its output
where it ends. That is the traffic of the all-reduce which they replace.

A mixture of experts, or latent attention, computes some things whole on every rank. It gathers the tokens, runs as it
does without sequence parallelism, and keeps this rank's part of its output.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from oslo.call_context import current, using
from oslo.compat.derivatives import with_backward
from oslo.compat.mixins import add_mixin
from oslo.compat.torch_versions import all_gather_single, reduce_scatter_single
from oslo.distributed import random
from oslo.distributed.axis import Axis
from oslo.parallel.tensor.replicated import sum_replicated_gradients


@dataclass(frozen=True)
class TokenSplit:
    """Moves hidden states between two forms. Only the methods that say so record a gradient.

    whole: (batch, length, hidden_size).
    part: (1, ceil(batch * length / ranks), hidden_size). Rows are flattened so that any length divides, and zeros
        fill up the last ranks' parts.
    """

    axis: Axis
    shape: torch.Size  # (batch, length)

    def local_part(self, whole: Tensor) -> Tensor:
        """This rank's part of a tensor that every rank has."""
        return self._all_parts(whole)[self.axis.rank, None].clone()

    def all_gather(self, part: Tensor) -> Tensor:
        """The whole, from each rank's part."""
        parts = part.new_empty(self.axis.size, *part.shape[1:])
        all_gather_single(parts, part.contiguous(), group=self.axis.group)
        tokens = parts.flatten(0, 1)[: self.shape.numel()]
        return tokens.unflatten(0, self.shape).detach()

    def start_reduce_scatter(self, whole: Tensor) -> tuple[Tensor, dist.Work]:
        """This rank's part of the sum over all ranks, which is there when the work is done."""
        parts = self._all_parts(whole)
        part = parts.new_empty(1, *parts.shape[1:])
        return part, reduce_scatter_single(part, parts, group=self.axis.group, async_op=True)

    def reduce_scatter(self, whole: Tensor) -> Tensor:
        """This rank's part of the sum over all ranks."""
        part, work = self.start_reduce_scatter(whole)
        work.wait()
        return part

    def local_part_with_gradient(self, whole: Tensor) -> Tensor:
        return with_backward(whole, self.local_part, self.all_gather)

    def all_gather_with_gradient(self, part: Tensor) -> Tensor:
        """For code that every rank then runs alike, so that each has the whole gradient."""
        return with_backward(part, self.all_gather, self.local_part)

    def reduce_scatter_with_gradient(self, whole: Tensor) -> Tensor:
        return with_backward(whole, self.reduce_scatter, self.all_gather)

    def _all_parts(self, whole: Tensor) -> Tensor:
        """whole -> (ranks, tokens of a part, hidden_size)."""
        tokens = whole.flatten(0, -2)
        padding = -self.shape.numel() % self.axis.size
        tokens = F.pad(tokens, (0, 0, 0, padding)) if padding else tokens.contiguous()
        return tokens.unflatten(0, (self.axis.size, -1))


def active_token_split(axis: Axis) -> TokenSplit | None:
    """How the running block's tokens are split, or None if every rank has them all."""
    shape = current.split_tokens_in_block
    return None if shape is None else TokenSplit(axis, shape)


@dataclass(frozen=True)
class _SplitTokensScope:
    """The `Scope` of a block's norms and row biases, which see only this rank's tokens while those are split."""

    axis: Axis

    @property
    def is_active(self) -> bool:
        return current.split_tokens_in_block is not None


class SequenceParallelBlock(nn.Module):
    """Mixin for a block. In training, the first of a run splits the tokens, and the last gathers them again."""

    tensor_axis: Axis
    is_first: bool  # of a run of blocks that this rank computes in one go
    is_last: bool

    def __call__(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Runs outside gradient checkpointing, which therefore saves a part, and replays `forward` with its split."""
        if self.is_first:
            is_training = self.training and torch.is_grad_enabled()
            current.split_tokens_between_blocks = x.shape[:-1] if is_training else None
        if current.split_tokens_between_blocks is None:
            return super().__call__(x, *args, **kwargs)

        split = TokenSplit(self.tensor_axis, current.split_tokens_between_blocks)
        if self.is_first:
            x = split.local_part_with_gradient(x)
        output = super().__call__(x, *args, token_split=split, **kwargs)
        if not self.is_last:
            return output

        current.split_tokens_between_blocks = None
        if isinstance(output, tuple):
            return (split.all_gather_with_gradient(output[0]), *output[1:])
        return split.all_gather_with_gradient(output)

    def forward(self, x: Tensor, *args: Any, token_split: TokenSplit | None = None, **kwargs: Any) -> Any:
        if token_split is None:
            return super().forward(x, *args, **kwargs)
        current.split_tokens_in_block = token_split.shape
        current.shared_seed_in_block = random.draw_seed()
        try:
            # Other tokens need other dropout masks.
            with random.seeded(random.derive_seed(current.shared_seed_in_block, self.tensor_axis.rank), x.device):
                return super().forward(x, *args, **kwargs)
        finally:
            current.split_tokens_in_block = None


class GathersTokens(nn.Module):
    """Mixin for a block's child that takes the hidden states first, and needs all their tokens."""

    tensor_axis: Axis
    path_in_block: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        split = active_token_split(self.tensor_axis)
        if split is None:
            return super().__call__(*args, **kwargs)
        whole = split.all_gather_with_gradient(args[0] if args else kwargs.pop("hidden_states"))
        # What the ranks compute alike, such as a router's noise, they must also draw alike.
        seed = random.derive_seed(current.shared_seed_in_block, self.path_in_block)
        with using(split_tokens_in_block=None), random.seeded(seed, whole.device):
            output = super().__call__(whole, *args[1:], **kwargs)

        hidden = output[0] if isinstance(output, tuple) else output
        part = split.local_part_with_gradient(hidden.view(whole.shape))
        return (part, *output[1:]) if isinstance(output, tuple) else part


def gather_tokens_in(block: nn.Module, paths: Iterable[str], axis: Axis) -> None:
    """Makes these children of a sequence-parallel block run on all the tokens."""
    for path in paths:
        add_mixin(block.get_submodule(path), GathersTokens, tensor_axis=axis, path_in_block=path)


def split_tokens(runs: Sequence[Sequence[nn.Module]], axis: Axis) -> None:
    """Makes each run of consecutive blocks sequence-parallel. Call it once their branches have their regions."""
    scope = _SplitTokensScope(axis)
    for run in runs:
        for block in run:
            sum_replicated_gradients(block.modules(), scope)
            is_first, is_last = block is run[0], block is run[-1]
            add_mixin(block, SequenceParallelBlock, tensor_axis=axis, is_first=is_first, is_last=is_last)
