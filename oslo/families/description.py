"""The vocabulary in which a family is described. The tensor, pipeline and fuse passes read nothing else about a model.

Paths are dotted attribute names: a family's from the base model, a branch's `path` from the block, and the rest from
the branch. Whatever a `Family` leaves out is derived from the model.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from torch import nn

from oslo.compat.linear import matrix

HEAD_WIDTH_NAMES = ("head_dim", "head_size", "attention_head_size", "key_value_proj_dim")


class Size(Enum):
    """A size that an attention module keeps as an attribute, and that shrinks with its share of the heads."""

    HEADS = auto()
    KEY_HEADS = auto()
    QUERY_WIDTH = auto()
    KEY_WIDTH = auto()
    QUERIES_PER_KV_HEAD = auto()
    PARTS = auto()  # of a packed layer; a rank's share has one


@dataclass(frozen=True)
class Packed:
    """One layer that gives queries, keys and values. It repeats `order` in each of its parts."""

    path: str
    order: str = "qkv"
    parts: int = 1
    has_part_per_key_head: bool = False  # each with the head's queries, in place of a fixed number


@dataclass(frozen=True)
class Rotary:
    """How queries and keys are turned by the two tables in the `position_embeddings` argument."""

    is_interleaved: bool = False  # pairs of neighbours, with an angle each; or halves, with each angle given twice
    has_sin_first: bool = False


@dataclass(frozen=True)
class Core:
    """What attention computes between its layers, so that kernels can replace all of its `forward`.

    The strings name attributes of the module. It must return a tuple that starts with `dropout(out(...))`.
    """

    dropout: str  # a rate, or an nn.Dropout
    scale: str | None = "scaling"
    head_width: str = "head_dim"
    queries_per_key: str | None = None  # heads, if they are grouped
    cache_layer: str = "layer_idx"
    rotary: Rotary | None = None
    # For a module that is causal whatever its mask says: how many keys a query sees, or 0 for all.
    window: Callable[[nn.Module], int] | None = None


@dataclass(frozen=True)
class Attention:
    """Between `qkv` and `out`, each head is computed alone."""

    path: str
    qkv: Packed | tuple[str, str, str]
    out: str
    core: Core | None = None
    dropout: str | None = None
    # From the block: the norm that it reads. Naming it says that the block is its norms and two branches, no more.
    norm: str | None = None
    gates: tuple[str, ...] = ()  # further layers with outputs for each query head
    per_head: Mapping[str, int] = field(default_factory=dict)  # parameters, with their dimension over query heads
    wide_norms: Mapping[str, str] = field(default_factory=dict)  # over all heads of "q" or of "k"
    folded_arguments: tuple[str, ...] = ()  # of `forward`, shaped (batch x heads, ...)
    local_sizes: Mapping[str, Size] = field(default_factory=dict)  # beyond the usual names

    @property
    def input_layers(self) -> tuple[str, ...]:
        return (self.qkv.path,) if isinstance(self.qkv, Packed) else self.qkv

    @property
    def columns(self) -> tuple[str, ...]:
        return *self.input_layers, *self.gates

    @property
    def row(self) -> str:
        return self.out

    def holder(self, branch: nn.Module) -> Any:
        """The module that calls the input layers, and has the sizes."""
        return branch.get_submodule(self.input_layers[0].rpartition(".")[0])

    def count_heads(self, branch: nn.Module) -> tuple[int, int] | None:
        """Of queries, and of keys. None if the layers' shapes do not come to whole heads."""
        holder, outputs = self.holder(branch), [len(matrix(branch.get_submodule(path))) for path in self.input_layers]
        width = next(filter(None, (getattr(holder, name, None) for name in HEAD_WIDTH_NAMES)), None)
        mixed = matrix(branch.get_submodule(self.out)).shape[1]
        if not isinstance(width, int):
            return None
        if isinstance(self.qkv, Packed):
            queries, keys = mixed / width, (outputs[0] - mixed) / (2 * width)
        else:
            keys = outputs[1] / width
            queries = keys * mixed / outputs[2]
        if keys < 1 or keys % 1 or queries % keys or (len(outputs) > 1 and outputs[0] % queries):
            return None
        return int(queries), int(keys)


@dataclass(frozen=True)
class Mlp:
    """Between `up` (and `gate`) and `down`, each feature is computed alone.

    Naming `activation` says that `forward` is `dropout(down(activation(up(x))))`, or the same with
    `activation(gate(x)) * up(x)` inside.
    """

    path: str
    up: str
    down: str
    activation: str | None = None
    gate: str | None = None
    is_packed: bool = False  # `up` gives the gate's features, and then its own
    dropout: str | None = None
    norm: str | None = None  # from the block: the norm that takes the stream once attention has been added to it

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.gate, self.up) if self.gate else (self.up,)

    @property
    def row(self) -> str:
        return self.down


@dataclass(frozen=True)
class Experts:
    """transformers' stack of experts: `forward(tokens, chosen experts, their weights)`."""

    path: str


Branch = Attention | Mlp | Experts


@dataclass(frozen=True)
class Family:
    model_types: tuple[str, ...]
    blocks: str | None = None
    embeddings: tuple[str, ...] | None = None  # what runs before the blocks; other parameters run after them
    attention: Attention | None = None
    mlp: Mlp | None = None
    by_layer: tuple[str, ...] = ()  # paths in a block that look like branches, but mix their heads or features
    refuse: Callable[[Any], str | None] | None = None  # given a config, why it cannot be sharded
