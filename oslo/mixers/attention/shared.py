"""Attention whose heads all depend on one more thing: an indexer, a compressor, or another block's keys."""

from dataclasses import dataclass

from torch import nn

from oslo.compat.mixins import add_mixin
from oslo.distributed.axis import Axis
from oslo.families.block import Mixer, Share


@dataclass(frozen=True, kw_only=True)
class SharedAttention(Mixer):
    """The kinds that `split_shared_attention=False` has tensor ranks split layer by layer, as oslo 0.1 did."""

    def divide(self, module: nn.Module, axis: Axis) -> Share:
        add_mixin(module, SharedHeads)
        return super().divide(module, axis)


class SharedHeads(nn.Module):
    """Marks such a module as divided by head."""

    leaves_fused_calls_alone = True
