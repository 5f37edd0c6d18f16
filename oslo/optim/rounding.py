"""Changes 16-bit weights by amounts that they cannot hold, and is right in expectation.

A bf16 weight has 8 bits, so rounding to the nearest drops any change below 1/512 of it, which at the rates of
fine-tuning is nearly every one. Here the new value is computed in fp32, and goes to each of its two neighbours with a
probability that grows with its nearness (Gupta et al., 2015).

The noise follows from a seed alone. So ranks that hold copies of a weight stay equal, and a resumed run repeats itself.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from oslo.kernels import buffers

_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}  # of fp32's fraction
_CHUNK = 1 << 22  # elements that are in fp32 at a time


def is_narrow(tensor: Tensor) -> bool:
    return tensor.dtype in _DROPPED_BITS


def add_(weights: Tensor, change: Tensor, alpha: float, seed: int, decay: float = 0.0) -> None:
    """weights = weights * (1 - decay) + alpha * change, in place and at any precision."""
    pieces = in_fp32(weights, seed, change) if is_narrow(weights) else [(weights, change)]
    for values, own_change in pieces:
        if decay:
            values.mul_(1 - decay)
        values.add_(own_change, alpha=alpha)


def in_fp32(weights: Tensor, seed: int, *companions: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Yields the 16-bit weights piece by piece, in fp32, and rounds each back once the caller has changed it.

    Args:
        companions: of the weights' shape. Views of the same piece of each are yielded after the weights'.
    """
    if not weights.numel():
        return
    generator = torch.Generator(weights.device).manual_seed(seed)
    rows = max(1, _CHUNK // math.prod(weights.shape[1:]))
    for piece, *others in zip(*(torch.atleast_1d(one).split(rows) for one in (weights, *companions)), strict=True):
        values = buffers.empty(piece, dtype=torch.float32).copy_(piece)
        yield values, *others
        piece.copy_(_rounded(values, _DROPPED_BITS[weights.dtype], generator))


def _rounded(values: Tensor, dropped_bits: int, generator: torch.Generator) -> Tensor:
    """Adds noise to the last bits of each value and clears them, in place."""
    values.nan_to_num_(math.inf, math.inf, -math.inf)  # the carry could turn a NaN into zero
    count = values.numel()
    # Drawing is what takes the time, so each draw serves four values.
    draws = buffers.empty(values, (-(-count // 4),), torch.int64).random_(-(2**63), None, generator=generator)
    noise = buffers.empty(values, (count,), torch.int32).copy_(draws.view(torch.int16)[:count])
    dropped = (1 << dropped_bits) - 1
    values.view(-1).view(torch.int32).add_(noise.bitwise_and_(dropped)).bitwise_and_(~dropped)
    return values
