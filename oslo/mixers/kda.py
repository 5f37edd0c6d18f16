"""Kimi's delta attention (KDA): a delta net with a decay for each channel of a head's keys.

A module of its own computes that decay, in a form that differs between models, so its `forward` runs.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from torch import Tensor, nn

from oslo.mixers.delta_net import DeltaRule
from oslo.mixers.recurrent.formula import Observed
from oslo.mixers.recurrent.mixer import RecurrentMixer


@dataclass(frozen=True, kw_only=True)
class DeltaRuleByChannel(DeltaRule):
    """The section `a` is the logarithm of the decay itself."""

    @classmethod
    def candidates(cls, seen: Observed) -> Iterator[Self]:
        if seen.opaque is not None and seen.opaque[1] == seen.state[:2] and not seen.by_head:
            yield from (cls(**sizes) for sizes in cls.sizes(seen))

    @property
    def decay_width(self) -> int:
        return self.key_dim

    def log_decay(self, module: nn.Module, heads: slice, a: Tensor) -> Tensor:
        return a.float()


@dataclass(frozen=True, kw_only=True)
class Kda(RecurrentMixer):
    kind = DeltaRuleByChannel
