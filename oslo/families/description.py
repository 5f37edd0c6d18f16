"""The terms in which a user, or builtin.py, describes a family. block.py has what the passes read.

As in Megatron, attention or an MLP starts with column-parallel layers and ends with one row-parallel layer.

Paths are dotted attribute names: a family's start at the base model, a branch's `path` at the block, and
the rest at the branch.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from transformers import PreTrainedConfig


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


def packed_heads(packed: Packed, heads: int, kv_heads: int) -> list[tuple[str, int]]:
    """The heads in the order of the layer's outputs: "q", "k" or "v", and the number among those of that kind."""
    parts = kv_heads if packed.has_part_per_key_head else packed.parts
    in_part = {"q": heads // parts, "k": kv_heads // parts, "v": kv_heads // parts}
    return [
        (kind, part * in_part[kind] + index)
        for part in range(parts)
        for kind in packed.order
        for index in range(in_part[kind])
    ]


def qkv_layers(qkv: Packed | tuple[str, ...]) -> tuple[str, ...]:
    """The paths of the one or three layers that give queries, keys and values."""
    return (qkv.path,) if isinstance(qkv, Packed) else qkv


@dataclass(frozen=True)
class Attention:
    """A block's attention. Between `qkv` and `out` each head must be computed alone, so tensor ranks can divide them.

    Args:
        path: the attention module, from the block.
        qkv: the query, key and value projections: three paths, or one `Packed` layer.
        out: the output projection.
        gates: further linear layers that read attention's input and have outputs for each query head.
        per_head: parameters with an entry for each query head, such as sinks, and the dimension that runs over heads.
        wide_norms: norms that span all heads at once, each with "q" or "k" for what it normalises.
        folded_arguments: arguments of `forward` that are shaped (batch x heads, ...), such as an ALiBi bias.
        local_sizes: attributes that must shrink with a rank's share of the heads, besides those with the usual names.
    """

    path: str
    qkv: Packed | tuple[str, str, str]
    out: str
    gates: tuple[str, ...] = ()
    per_head: Mapping[str, int] = field(default_factory=dict)
    wide_norms: Mapping[str, str] = field(default_factory=dict)
    folded_arguments: tuple[str, ...] = ()
    local_sizes: Mapping[str, Size] = field(default_factory=dict)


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
    """

    path: str
    up: str
    down: str
    activation: str | None = None
    gate: str | None = None
    is_packed: bool = False
    dropout: str | None = None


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
