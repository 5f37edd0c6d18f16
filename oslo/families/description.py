"""The vocabulary in which a family is described. The tensor, pipeline and fuse passes read nothing else about a model.

Paths are dotted attribute names: a family's from the base model, a branch's `path` from the block, and the rest from
the branch.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto

from torch import nn
from transformers import PreTrainedModel


class Size(Enum):
    """A size that an attention module keeps as an attribute, and that shrinks with its share of the heads."""

    HEADS = auto()
    QUERY_WIDTH = auto()
    QUERIES_PER_KV_HEAD = auto()


@dataclass(frozen=True)
class Packed:
    """One layer that gives all queries, then all keys, then all values."""

    path: str


@dataclass(frozen=True)
class Rotary:
    """How queries and keys are turned by the two tables in the `position_embeddings` argument."""

    is_interleaved: bool = False  # pairs of neighbours, with an angle each; or halves, with each angle given twice
    has_sin_first: bool = False


@dataclass(frozen=True)
class Core:
    """What attention computes between its layers. The strings name attributes of the module."""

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
    """Returns a tuple. Its first item is `dropout(out(...))`, which the block adds to the residual stream."""

    path: str
    qkv: Packed | tuple[str, str, str]
    out: str
    core: Core
    dropout: str | None = None
    # From the block: the norm that it reads. Naming it says that the block is its norms and two branches, no more.
    norm: str | None = None
    local_sizes: dict[str, Size] = field(default_factory=dict)

    @property
    def input_layers(self) -> tuple[str, ...]:
        return (self.qkv.path,) if isinstance(self.qkv, Packed) else self.qkv


@dataclass(frozen=True)
class Mlp:
    """`dropout(down(activation(up(x))))`, or with `activation(gate(x)) * up(x)` inside; added to the residual."""

    path: str
    up: str
    activation: str
    down: str
    gate: str | None = None
    dropout: str | None = None
    norm: str | None = None  # from the block: the norm that takes the stream once attention has been added to it


@dataclass(frozen=True)
class RmsNorm:
    """A class that computes `weight * x / sqrt(mean(x^2) + eps)`. `nn.LayerNorm` needs no description."""

    class_name: str
    eps: str


@dataclass(frozen=True)
class Family:
    model_types: tuple[str, ...]
    embeddings: tuple[str, ...]  # what runs before the blocks, tokens first; other parameters run after them
    blocks: str
    attention: Attention
    mlp: Mlp
    rms_norm: RmsNorm | None = None
    block_returns_tuple: bool = False

    def block_list(self, model: PreTrainedModel) -> nn.ModuleList:
        return model.base_model.get_submodule(self.blocks)

    def local_blocks(self, model: PreTrainedModel) -> list[nn.Module]:
        """The blocks that this rank computes: not the stubs of other stages' blocks, which have no parameters."""
        return [block for block in self.block_list(model) if next(block.parameters(), None) is not None]

    def token_embedding(self, model: PreTrainedModel) -> nn.Module:
        return model.base_model.get_submodule(self.embeddings[0])
