"""The terms in which a recurrent mixer's formula is written. Its sizes are the whole model's."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, ClassVar, NamedTuple, Self

from torch import Tensor, nn

from oslo.families.formula import Attribute, MixerFormula


class Section(NamedTuple):
    """Some of the first layers' outputs, such as the keys: (batch, length, heads or groups, width)."""

    width: int
    is_by_group: bool = False  # all such sections of a formula are convolved, and have one width


@dataclass(frozen=True)
class SectionSource:
    """A module whose output holds some of the sections, one after the other.

    Attributes:
        path: a linear layer; or, if `is_opaque`, a module that gives one section token by token and head by head.
        sections: their places in the formula's `sections`.
        is_grouped: each group has its share of all of them in turn.
        after: a small linear layer through which it reads the hidden states. All the heads share that one.
    """

    path: str
    sections: tuple[int, ...] = ()
    is_grouped: bool = False
    after: str | None = None
    is_opaque: bool = False


class Gate(Enum):
    """What the last section goes through before it multiplies the recurrence's output."""

    SILU = auto()
    SIGMOID = auto()
    NOTHING = auto()


@dataclass(frozen=True)
class GatedNorm:
    """An RMSNorm over each `size` neighbouring features. Its weight has one entry for each of those, or of all."""

    path: str
    eps: Attribute
    size: int
    gates_first: bool


class Observed(NamedTuple):
    """What a call of a module's stand-in showed.

    Attributes:
        channels: of the convolution.
        state: the recurrent state's shape for one row, or () if it keeps none.
        by_head: the paths of the module's own parameters.
        opaque: a child with parameters and layers of its own, and the shape that it gives each token.
        bounds: those of the call's one clamp, if it has one.
    """

    channels: int
    state: tuple[int, ...]
    by_head: tuple[str, ...]
    opaque: tuple[str, tuple[int, ...]] | None
    bounds: tuple[float, float] | None


class Carry(NamedTuple):
    """What a recurrence is given besides its sections.

    Attributes:
        heads: those that it computes, among this tensor rank's.
        is_step: it takes an answer's tokens, for which transformers has other code than for a prompt.
        keywords: the other fields, as the operations of `kernels.recurrent` take them.
    """

    heads: slice
    starts: Tensor | None
    state: Tensor | None
    returns_state: bool
    is_native: bool
    is_step: bool = False

    @property
    def keywords(self) -> dict[str, Any]:
        return {
            "starts": self.starts,
            "state": self.state,
            "returns_state": self.returns_state,
            "is_native": self.is_native,
        }


@dataclass(frozen=True, kw_only=True)
class Recurrence(MixerFormula):
    """A subclass has the sizes, the parameters and the recurrence of one kind. The derivation fills in these fields.

    Attributes:
        conv: a depthwise `nn.Conv1d` over the first `convolved` sections, of which only the parameters are used.
        input_scale: a factor of the hidden states.
        scales: a buffer with a factor for each output of the one source.
    """

    convolved: ClassVar[int]
    has_silu: ClassVar[bool] = True  # after the convolution
    masks_convolved: ClassVar[bool] = False  # padding is set to zero again after it

    heads: int
    groups: int
    cache_layer: int | Attribute | None = None
    sources: tuple[SectionSource, ...] = ()
    conv: str = ""
    gate: Gate = Gate.SILU
    norm: GatedNorm | None = None
    input_scale: Attribute | None = None
    scales: str | None = None

    @classmethod
    def candidates(cls, seen: Observed) -> Iterator[Self]:
        """Each formula of this kind that a module with these shapes might compute, the usual ones first.

        All have the same `sections`.
        """
        raise NotImplementedError

    @property
    def sections(self) -> tuple[Section, ...]:
        """Those that are convolved, then the others that the recurrence takes, and last the gate."""
        raise NotImplementedError

    @property
    def by_head(self) -> tuple[str, ...]:
        """The parameters with one entry for each head."""
        return ()

    @property
    def head_state(self) -> tuple[int, int] | None:
        """The shape of one head's recurrent state, if there is one."""
        return None

    @property
    def steps_differ(self) -> bool:
        """Whether `Carry.is_step` changes the result."""
        return False

    @property
    def flops(self) -> int:
        """Of the recurrence, for one token."""
        return 0

    def to_mix(self, sections: list[Tensor]) -> list[Tensor]:
        """What goes to the convolution and the recurrence, shaped as the first sections are. `sections` has no gate."""
        return sections

    def recur(self, module: nn.Module, carry: Carry, *sections: Tensor) -> tuple[Tensor, Tensor | None]:
        """The output, (batch, length, heads, the gate's width), and the last state if there is one."""
        raise NotImplementedError

    @property
    def inputs(self) -> tuple[str, ...]:
        return tuple(source.after or source.path for source in self.sources if not source.is_opaque)

    def count(self, section: Section) -> int:
        return self.groups if section.is_by_group else self.heads
