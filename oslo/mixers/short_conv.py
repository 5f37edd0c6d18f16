"""The gated short convolution, as in LFM2: `out(C * convolution(B * x))`. Each channel counts as a head."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from torch import Tensor, nn

from oslo.families.block import State
from oslo.mixers.recurrent.formula import Carry, Observed, Recurrence, Section
from oslo.mixers.recurrent.mixer import RecurrentMixer


@dataclass(frozen=True, kw_only=True)
class GatedConvolution(Recurrence):
    """The sections are B, x and the gate C."""

    convolved = 1
    has_silu = False

    @classmethod
    def candidates(cls, seen: Observed) -> Iterator[Self]:
        if not seen.state and not seen.by_head and seen.opaque is None and seen.bounds is None:
            yield cls(heads=seen.channels, groups=seen.channels)

    @property
    def sections(self) -> tuple[Section, ...]:
        return (Section(1),) * 3

    def to_mix(self, sections: list[Tensor]) -> list[Tensor]:
        return [sections[0] * sections[1]]

    def recur(self, module: nn.Module, carry: Carry, *sections: Tensor) -> tuple[Tensor, None]:
        return sections[0], None


@dataclass(frozen=True, kw_only=True)
class ShortConv(RecurrentMixer):
    unit = "channels"
    state = State.WINDOW
    kind = GatedConvolution
