"""The terms in which a family is described. The tensor and pipeline passes read nothing else about a model.

A block is one transformer layer. A branch is a block's attention, MLP or experts: a part whose output is added to the
residual stream. As in Megatron, a branch starts with column-parallel layers and ends with one row-parallel layer.

Paths are dotted attribute names: a family's start at the base model, a branch's `path` at the block, and
the rest at the branch.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from oslo.compat.linear import matrix

_HEAD_DIM_NAMES = ("head_dim", "head_size", "attention_head_size", "key_value_proj_dim")


class Size(Enum):
    """A size that an attention module keeps as an attribute, and that shrinks with its share of the heads."""

    HEADS = auto()  # query heads
    KEY_HEADS = auto()  # KV heads
    QUERY_WIDTH = auto()  # query heads x head_dim
    KEY_WIDTH = auto()  # KV heads x head_dim
    QUERIES_PER_KV_HEAD = auto()
    PARTS = auto()  # `Packed.parts`, which is 1 for a rank's share


@dataclass(frozen=True)
class Packed:
    """A fused QKV projection: one linear layer whose output holds queries, keys and values.

    The output is a row of equal parts, each with some heads' queries, keys and values. With four heads, one part is
    `qqqq kkkk vvvv`, and two are `qq kk vv qq kk vv`.

    Args:
        path: the layer, from the attention module.
        order: the letters "q", "k" and "v", in their order within a part.
        parts: how many parts there are.
        has_part_per_key_head: ignore `parts`; each KV head has a part, with the query heads that attend to it.
    """

    path: str
    order: str = "qkv"
    parts: int = 1
    has_part_per_key_head: bool = False


@dataclass(frozen=True)
class Attention:
    """A block's attention. Between `qkv` and `out` each head must be computed alone, so tensor ranks can divide them.

    Args:
        path: the attention module, from the block.
        qkv: the query, key and value projections: three paths, or one `Packed` layer.
        out: the output projection.
        core: not read. `fuse` derives what attention computes.
        dropout: not read, likewise.
        norm: not read, likewise.
        gates: further linear layers that read attention's input and have outputs for each query head.
        per_head: parameters with an entry for each query head, such as sinks, and the dimension that runs over heads.
        wide_norms: norms that span all heads at once, each with "q" or "k" for what it normalises.
        folded_arguments: arguments of `forward` that are shaped (batch x heads, ...), such as an ALiBi bias.
        local_sizes: attributes that must shrink with a rank's share of the heads, besides those with the usual names.
    """

    path: str
    qkv: Packed | tuple[str, str, str]
    out: str
    core: object = None
    dropout: str | None = None
    norm: str | None = None
    gates: tuple[str, ...] = ()
    per_head: Mapping[str, int] = field(default_factory=dict)
    wide_norms: Mapping[str, str] = field(default_factory=dict)
    folded_arguments: tuple[str, ...] = ()
    local_sizes: Mapping[str, Size] = field(default_factory=dict)

    @property
    def input_layers(self) -> tuple[str, ...]:
        """The paths of the one or three layers that give queries, keys and values."""
        return (self.qkv.path,) if isinstance(self.qkv, Packed) else self.qkv

    @property
    def columns(self) -> tuple[str, ...]:
        """The paths of the column-parallel layers, whose output features tensor ranks divide."""
        return *self.input_layers, *self.gates

    @property
    def row(self) -> str:
        """The path of the row-parallel layer, whose input features tensor ranks divide."""
        return self.out

    def holder(self, branch: nn.Module) -> Any:
        """Finds the module that calls the input layers, and has the head counts and head_dim as attributes.

        Args:
            branch: the module at `path`.

        Returns:
            `branch` itself, or a module inside it such as BERT's `attention.self`.
        """
        parent_path = self.input_layers[0].rpartition(".")[0]
        return branch.get_submodule(parent_path)

    def count_heads(self, branch: nn.Module) -> tuple[int, int] | None:
        """Works out the numbers of heads from the layers' shapes.

        Args:
            branch: the module at `path`.

        Returns:
            The query heads and the KV heads, or None if the shapes do not come to whole heads.
        """
        head_dim = head_dim_of(self.holder(branch))
        out_features = [len(matrix(branch.get_submodule(path))) for path in self.input_layers]
        context_size = matrix(branch.get_submodule(self.out)).shape[1]  # the outputs of all heads, side by side
        if head_dim is None:
            return None
        if isinstance(self.qkv, Packed):
            heads = context_size / head_dim
            kv_heads = (out_features[0] - context_size) / (2 * head_dim)
        else:
            # A value head may have another size than a key head.
            _, key_features, value_features = out_features
            kv_heads = key_features / head_dim
            heads = kv_heads * context_size / value_features
        if kv_heads < 1 or kv_heads % 1 != 0 or heads % kv_heads != 0:
            return None
        if not isinstance(self.qkv, Packed) and out_features[0] % heads != 0:
            return None
        return int(heads), int(kv_heads)


def head_dim_of(attention: nn.Module) -> int | None:
    """The size of a head, if the module keeps it under a usual name."""
    for name in _HEAD_DIM_NAMES:
        if value := getattr(attention, name, None):
            return value if isinstance(value, int) else None
    return None


@dataclass(frozen=True)
class Mlp:
    """A block's MLP. Between `up` and `down` each feature must be computed alone, so tensor ranks can divide them.

    Args:
        path: the MLP module, from the block. It is "" if the block holds the layers itself.
        up: the layer from hidden_size to intermediate_size.
        down: the layer from intermediate_size to hidden_size.
        activation: the activation module. Naming it says that `forward` is `dropout(down(activation(up(x))))`, or with
            a gate `dropout(down(activation(gate(x)) * up(x)))`, with no dropout inside.
        gate: a gated MLP's second layer from hidden_size to intermediate_size.
        is_packed: `up` is both layers in one. The gate's features come first.
        dropout: the dropout after `down`, if there is one.
        norm: not read. `fuse` derives where a block's norms are.
    """

    path: str
    up: str
    down: str
    activation: str | None = None
    gate: str | None = None
    is_packed: bool = False
    dropout: str | None = None
    norm: str | None = None

    @property
    def columns(self) -> tuple[str, ...]:
        """The paths of the column-parallel layers, whose output features tensor ranks divide."""
        return (self.gate, self.up) if self.gate else (self.up,)

    @property
    def row(self) -> str:
        """The path of the row-parallel layer, whose input features tensor ranks divide."""
        return self.down


@dataclass(frozen=True)
class Experts:
    """transformers' stack of experts, which is called with (tokens, the chosen experts, their routing weights).

    Args:
        path: the stack, from the block.
    """

    path: str


Branch = Attention | Mlp | Experts


@dataclass(frozen=True)
class Family:
    """Where the models of some types keep their parts, for `register_family`. Whatever it leaves out is derived.

    Args:
        model_types: the values of `config.model_type` that it is for, such as `("llama", "mistral")`.
        blocks: the list of blocks, from the base model.
        embeddings: the modules and parameters that are used before the blocks, from the base model. They go to the
            first pipeline stage, and all others outside the blocks to the last.
        attention: each block's attention.
        mlp: each block's MLP.
        by_layer: paths in a block that look like attention or an MLP, but mix their heads or features. Tensor ranks
            split their linear layers one by one.
        refuse: given a config, returns why the model cannot be sharded, or None if it can.
    """

    model_types: tuple[str, ...]
    blocks: str | None = None
    embeddings: tuple[str, ...] | None = None
    attention: Attention | None = None
    mlp: Mlp | None = None
    by_layer: tuple[str, ...] = ()
    refuse: Callable[[PreTrainedConfig], str | None] | None = None
