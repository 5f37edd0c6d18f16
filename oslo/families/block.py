"""A block as the passes see it: a list of branches, each with how tensor ranks divide it and what it computes.

A branch is a part whose output is added to the residual stream:

    stream = norm_of_sum(stream + multiplier * dropout(norm_after(body(norm_before(stream)))))

Its body is a mixer, in which tokens meet, or a feed-forward module. Two finders describe it, since more models split
than fuse: `Body.find` goes by the module tree, and `Body.derive` by a trace. describe.py joins their results.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import Any, ClassVar, NamedTuple, Self

from torch import nn

from oslo.distributed.axis import Axis
from oslo.distributed.shard import Partition
from oslo.families.anatomy import Anatomy
from oslo.families.assumptions import Derived
from oslo.families.formula import Formula, Residual, joined


class Outputs(NamedTuple):
    """The output features that a tensor rank keeps of a column-parallel layer."""

    ranges: Sequence[range]
    is_shared: bool = False  # other ranks keep the same ones, so their gradients add up
    is_copy: bool = False  # an earlier rank does
    # If the ranks divide and exchange the last features: how many each computes, and those that this rank needs.
    exchange: tuple[list[int], range] | None = None


@dataclass(frozen=True)
class Share:
    """What one tensor rank keeps of a body. Paths start at the body's module.

    Attributes:
        columns: of the column-parallel layers.
        row: the input features of the row-parallel layer.
        inside: the modules whose uncut parameters see only this rank's heads or features.
        tensors: of the other parameters that are cut.
        side_columns: of layers that expand a latent before the others are called, which every rank computes whole.
    """

    columns: Mapping[str, Outputs]
    row: range
    inside: Sequence[nn.Module]
    tensors: Mapping[str, Partition] = field(default_factory=dict)
    side_columns: Mapping[str, Outputs] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Body:
    """A module of a block, with the sizes that it has in the whole model. There is a subclass for each kind.

    Attributes:
        path: from the block. It is "" if the block holds the layers itself.
        count: how many heads, features or experts tensor ranks may divide; 0 if they may not. None if a family
            describes the module, and its layers do not fit.
        columns: from `path`, the column-parallel layers.
        row: from `path`, the row-parallel layer.
        has_one_input: whether the module's first argument reaches the heads or features by the `columns` alone.
    """

    unit: ClassVar[str] = ""  # what `count` counts
    # Whether a rank that does not divide it, or not from its input on, gathers the tokens for it under sequence
    # parallelism. Such a body may also have fewer heads than there are ranks, and is then split layer by layer.
    may_stay_whole: ClassVar[bool] = False

    path: str
    count: int | None = 0
    columns: tuple[str, ...] = ()
    row: str = ""
    has_one_input: bool = False

    @property
    def holder(self) -> str:
        """From the block, the module that calls the columns: the body's own, or one such as BERT's `attention.self`."""
        return joined(self.path, self.columns[0].rpartition(".")[0]) if self.columns else self.path

    @classmethod
    def find(cls, module: nn.Module, path: str, anatomy: Anatomy) -> Self | None:
        """Describes a module of a whole block if it is of this kind."""
        raise NotImplementedError

    def divide(self, module: nn.Module, axis: Axis) -> Share:
        """Makes the module compute only this tensor rank's heads or features, and says which slices those need."""
        raise NotImplementedError

    def derive(self, holder: nn.Module) -> Derived[Any]:
        """What the module at `holder` computes now. It is a trial, as in answer.py."""
        raise NotImplementedError


class State(Flag):
    """What decoding keeps for a mixer."""

    BY_TOKEN = auto()  # keys and values, or latents. Masks keep packed documents apart
    WINDOW = auto()  # a convolution's last inputs
    RECURRENT = auto()  # a tensor of a fixed size for each head
    POOLED = auto()  # an indexer's keys or a compressor's, or the choice that another block's indexer has made


@dataclass(frozen=True, kw_only=True)
class Mixer(Body):
    """A body in which tokens meet. mixers/__init__.py says how to add one.

    Attributes:
        groups: of heads that share something, as queries share a KV head.
        flops_per_key: in the forward pass, for each earlier token that a token sees.
        flops_per_token: likewise what does not grow with the length, apart from the linear layers.
    """

    state: ClassVar[State]
    # The mixin that computes its formula, a subclass of `FusedBranch`. With None, its own `forward` always runs.
    fused: ClassVar[type[nn.Module] | None] = None

    groups: int = 1
    flops_per_key: int = 0
    flops_per_token: int = 0

    @property
    def follows_rows(self) -> bool:
        """Whether it has `follow_rows`. Without that, any state but one by token bars packing and context ranks."""
        return self.state != State.BY_TOKEN

    def follow_rows(self, module: nn.Module) -> None:
        """Makes the module heed the block's `Rows`, fused or not."""
        raise NotImplementedError


@dataclass(frozen=True)
class Branch:
    """A body, and its formula if the trace has found one.

    Attributes:
        derived: its paths start at the body's holder.
        inner: in a mixture of experts, its stack and any shared MLP.
    """

    body: Body
    derived: Derived[Any] | None = None
    inner: tuple["Branch", ...] = ()


@dataclass(frozen=True)
class MixerCall:
    """How a block's own `forward` calls a module that takes more than the hidden states, which hooks may rely on.

    Attributes:
        positional: the names of the arguments that the mixer is given by position.
        keywords: those that it is given by name.
        input_name: which of them all is the hidden states.
        hands_on_others: whether the block's other keyword arguments go to the mixer too.
        renamed: those of the mixer's arguments that the block has under another name, each with that name.
    """

    positional: tuple[str, ...]
    keywords: tuple[str, ...]
    input_name: str
    hands_on_others: bool
    renamed: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True, kw_only=True)
class WiredBranch(Branch):
    """A branch of a block whose own `forward` fits the formula above. Paths start at the block."""

    formula: Formula
    residual: Residual
    call: MixerCall | None  # None if it is given the hidden states alone


@dataclass(frozen=True)
class Wiring:
    """The formula of a whole block.

    Attributes:
        branches: in the order in which they run.
        also_returns: None if the block returns a bare tensor. Otherwise, for each further entry of its tuple, its place
            among attention's results, or None if it is None.
        output_scale: a buffer by which it multiplies its output.
    """

    branches: tuple[WiredBranch, ...]
    also_returns: tuple[int | None, ...] | None
    output_scale: str | None = None


@dataclass(frozen=True)
class Block:
    """One transformer layer, as it was when it was described.

    Attributes:
        branches: `WiredBranch`es first, if there is a `whole`. Cross-attention is never one.
        whole: the block's own formula, or None for the reason in `obstacle`.
        window: the most keys that its attention sees, or 0 for all earlier ones.
    """

    module: nn.Module
    branches: tuple[Branch, ...]
    whole: Derived[Wiring] | None
    obstacle: str | None
    window: int

    def walk(self) -> Iterator[Branch]:
        """The branches, and those inside them."""
        for branch in self.branches:
            yield from (branch, *branch.inner)

    @property
    def mixers(self) -> list[Mixer]:
        return [branch.body for branch in self.branches if isinstance(branch.body, Mixer)]

    def module_of(self, body: Body) -> nn.Module:
        return self.module.get_submodule(body.path)
