"""The steps of a block's formula that call modules around a branch. The fused block and its check both run them."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from oslo.compat.torch_private import child
from oslo.families.formula import Connection, ExpertsBeside, Streams


def read_streams(
    block: nn.Module, connection: Connection | None, streams: Tensor
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """A branch's input, and the function that takes its output and gives the new streams.

    A branch with no connection reads all the streams, and adds to them all.
    """
    if connection is None:
        return streams, streams.add
    if connection.streams is Streams.MIXED:
        gains, mixing, x = child(block, connection.path)(streams)
        return x, lambda y: _with_output(mixing.to(streams.dtype).mT @ streams, gains.to(streams.dtype), y)
    x, kept, gains = child(block, connection.path)(streams)
    return x, lambda y: _with_output(kept.unflatten(-1, (gains.shape[-1], -1)), gains, y).flatten(-2)


def _with_output(streams: Tensor, gains: Tensor, y: Tensor) -> Tensor:
    """In one pass. streams: (..., streams, hidden_size); gains: (..., streams); y: (..., hidden_size)."""
    return torch.addcmul(streams, gains.unsqueeze(-1), y.unsqueeze(-2))


def with_experts(block: nn.Module, beside: ExpertsBeside, stream: Tensor, y: Tensor) -> Tensor:
    """Adds the experts' output for the stream to y, the output of a branch's body. All are (..., hidden_size)."""
    y = child(block, beside.norm_of_body)(y)
    tokens = stream.flatten(0, -2)
    _, weights, chosen = child(block, beside.router)(tokens)
    routed = child(block, beside.experts)(child(block, beside.norm_before)(tokens), chosen, weights)
    return y + child(block, beside.norm_after)(routed.reshape(stream.shape))
