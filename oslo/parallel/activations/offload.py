"""Keeps each checkpointed block's input in the host's memory, from its forward pass until its backward pass.

The copies are queued among the device's other work, so the host never waits for one.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from oslo.compat.mixins import add_inner_mixin


class _OnHost(NamedTuple):
    values: Tensor
    device: torch.device


def _pack(block_input: Tensor, saved: Tensor) -> Tensor | _OnHost:
    """Autograd calls it for each tensor that checkpointing saves. Masks and RoPE tables serve other blocks too."""
    if saved.is_cpu or saved is not block_input:
        return saved.detach()
    if saved.is_meta:  # `oslo plan` simulates a device that has no values
        return _OnHost(torch.zeros((), dtype=saved.dtype, device="cpu").expand(saved.shape), saved.device)
    pinned = torch.empty(saved.shape, dtype=saved.dtype, device="cpu", pin_memory=True)
    return _OnHost(pinned.copy_(saved.detach(), non_blocking=True), saved.device)


def _unpack(packed: Tensor | _OnHost) -> Tensor:
    return packed.values.to(packed.device, non_blocking=True) if isinstance(packed, _OnHost) else packed


class OffloadingBlock(nn.Module):
    """Mixin for a block. It does nothing while the block is not checkpointed."""

    def __call__(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not (self.training and torch.is_grad_enabled() and self.gradient_checkpointing):
            return super().__call__(x, *args, **kwargs)
        # Autograd keeps the hook as long as what it packed, so the hook must let go of the input.
        held = [x]
        try:
            with torch.autograd.graph.saved_tensors_hooks(lambda saved: _pack(held[0], saved), _unpack):
                return super().__call__(x, *args, **kwargs)
        finally:
            held.clear()


def check_offloading(blocks: Iterable[nn.Module]) -> None:
    for block in blocks:
        if not hasattr(block, "gradient_checkpointing"):
            raise ValueError(f"offload_activations needs gradient checkpointing, which {type(block).__name__} lacks.")


def offload_inputs(blocks: Iterable[nn.Module]) -> None:
    """Beneath sequence parallelism's mixin, so that it sees the part of the tokens that checkpointing saves."""
    for block in blocks:
        add_inner_mixin(block, OffloadingBlock)
