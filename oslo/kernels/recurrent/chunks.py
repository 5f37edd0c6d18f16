"""What the recurrences share in PyTorch's operations: cutting rows into chunks, and the decays within a chunk."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Decays(NamedTuple):
    """The factors by which a state shrinks within each chunk. `channels` is 1 where a head has one decay."""

    entering: Tensor  # (..., size, channels): from before the chunk to each token
    between: Tensor  # (..., size, size, channels): at [i, j] from token j to token i, and zero for j > i
    leaving: Tensor  # (..., size, channels): from each token to the last
    across: Tensor  # (..., channels, 1): from before the chunk to its last token


def widened(x: Tensor) -> Tensor:
    """`x` in fp32, unless it is in fp64."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def forgetting_at(starts: Tensor | None, log_decay: Tensor) -> Tensor:
    """`log_decay` (batch, length, heads, channels), with a decay to nothing where a document begins."""
    return log_decay if starts is None else log_decay.masked_fill(starts[:, :, None, None], -torch.inf)


def to_chunks(x: Tensor, size: int, groups: int) -> Tensor:
    """(batch, length, heads, width) -> (chunks, batch, groups, heads / groups, size, width), padded with zeros."""
    x = F.pad(x, (0, 0, 0, 0, 0, -x.shape[1] % size))
    return x.unflatten(2, (groups, -1)).unflatten(1, (-1, size)).permute(1, 0, 3, 4, 2, 5)


def from_chunks(x: Tensor, length: int) -> Tensor:
    """Undoes `to_chunks`."""
    return x.permute(1, 0, 4, 2, 3, 5).flatten(3, 4).flatten(1, 2)[:, :length].contiguous()


def decays_of(log_decay: Tensor) -> Decays:
    """From (..., size, channels). Each span is summed by itself: a difference of running sums would cancel."""
    position = torch.arange(log_decay.shape[-2], device=log_decay.device)
    distance = (position[:, None] - position)[..., None]
    spans = torch.where(distance > 0, log_decay.unsqueeze(-2), 0).cumsum(-3)
    between = spans.masked_fill(distance < 0, -torch.inf).exp()
    entering = log_decay.cumsum(-2).exp()
    return Decays(entering, between, between[..., -1, :, :], entering[..., -1, :, None])
