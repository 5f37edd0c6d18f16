"""Hooks for attention that is split by head: they slice per-head masks and biases, and run norms over all heads."""

import re
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from oslo.distributed.axis import Axis
from oslo.distributed.collectives import sum_gradients, sum_parts

# The names of what an earlier block may have made, for this rank's heads alone.
_FROM_EARLIER_BLOCK = re.compile(r".*(bias|state|key|value|kv).*")


@dataclass
class PerHeadArguments:
    """Slices dimension 1 of each (batch, heads, queries, keys) argument named `*mask` or `*bias`, such as ALiBi's.

    What all heads share, such as a mask or a table of positions, stays whole. If any of these is learned, a rank
    computes only its own heads' part of the gradient, so that gradient is all-reduced.
    """

    axis: Axis
    all_heads: int
    local_heads: range
    argument_names: tuple[str, ...]  # of the attention module's `forward`
    batch_by_head_names: tuple[str, ...]  # those that are shaped (batch * heads, ...)
    input_widths: set[int]  # of the column-parallel layers, which sum the gradients of hidden states themselves

    def narrow(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The attention module's forward pre-hook."""
        named_args = tuple(map(self._narrowed, self.argument_names, args))
        other_args = args[len(named_args) :]
        return named_args + other_args, {name: self._narrowed(name, value) for name, value in kwargs.items()}

    def _narrowed(self, name: str, value: object) -> object:
        if type(value) is tuple:
            return tuple(self._narrowed(name, table) for table in value)
        if not isinstance(value, Tensor):
            return value

        if name in self.batch_by_head_names:
            by_head = sum_gradients(value, self.axis).unflatten(0, (-1, self.all_heads))
            return self._local_heads_of(by_head).flatten(0, 1)
        if name.endswith(("mask", "bias")) and value.ndim == 4 and value.shape[1] == self.all_heads:
            return self._local_heads_of(sum_gradients(value, self.axis))
        if name.endswith(("mask", "position_embeddings")):  # one for all heads
            return sum_gradients(value, self.axis)
        if not value.requires_grad or _FROM_EARLIER_BLOCK.fullmatch(name):
            return value
        is_hidden_states = value.ndim > 1 and value.shape[-1] in self.input_widths
        return value if is_hidden_states else sum_gradients(value, self.axis)

    def _local_heads_of(self, value: Tensor) -> Tensor:
        """(batch, all heads, ...) -> (batch, this rank's heads, ...)."""
        return value.narrow(1, self.local_heads.start, len(self.local_heads))


@dataclass
class NormOverAllHeads:
    """Hooks for a norm over all heads' features at once such as a `q_norm`. Every rank computes all of it."""

    axis: Axis
    all_features: int
    local_features: range
    is_copy: bool  # an earlier rank has the same features

    def gather_input(self, norm: nn.Module, args: tuple[Tensor]) -> Tensor:
        """The forward pre-hook: (..., this rank's features) -> (..., all features), as a sum of zero-padded parts."""
        (x,) = args
        if self.is_copy:
            x = x * 0  # and not new zeros, so that this rank still joins the backward pass
        padded = F.pad(x, (self.local_features.start, self.all_features - self.local_features.stop))
        # An all-reduce in both directions, since each rank uses only its slice of the norm's output.
        return sum_gradients(sum_parts(padded, self.axis), self.axis)

    def narrow_output(self, norm: nn.Module, args: tuple[Tensor], output: Tensor) -> Tensor:
        """The forward hook: (..., all features) -> (..., this rank's features)."""
        return output[..., self.local_features.start : self.local_features.stop].contiguous()
