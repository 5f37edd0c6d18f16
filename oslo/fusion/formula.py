"""What a block computes, in the terms that the kernels follow. `derivation/` finds it, and checks it against the block.

    x = attention branch(x)         a branch:  norm_of_sum(x + multiplier * dropout(norm_after(body(norm_before(x)))))
    x = feed-forward branch(x)

Every `str` here is the dotted path of a module or a parameter, from the block. It leads to whatever is there now: a
tensor rank's slice, peft's wrapper or a quantized layer. `projections.py` reads the linear layers. A norm has a kernel
if it is a `FusedNorm`, and an activation if `activation_kind` knows it; any other is called as a module.

A part that a block lacks is None. Head counts are those of this rank.
"""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, TypeVar

from torch import nn


@dataclass(frozen=True)
class Attribute:
    """A number that a module keeps, such as `self_attn.scaling`. It is read in each call, since a user may set it."""

    path: str


Number = float | Attribute
Dropout = Attribute  # leads to an `nn.Dropout`, or to a rate that applies in training


class Angles(Enum):
    """Where RoPE's tables, (batch or 1, length, width), hold the angle of pair i."""

    ONCE = auto()  # at i. There are `width` pairs
    IN_HALVES = auto()  # at i, and again at i + width / 2
    IN_PAIRS = auto()  # at 2i, and again at 2i + 1


@dataclass(frozen=True)
class Rotary:
    """RoPE from the two tables in `position_embeddings`: `(a, b) -> (a * cos - b * sin, b * cos + a * sin)`.

    The features of a head that come after its pairs stay as they are, which is partial RoPE.
    """

    angles: Angles
    is_interleaved: bool = False  # pair i is features 2i and 2i + 1, and not i and i + pairs
    has_sin_first: bool = False  # the tables are (sin, cos)
    is_reversed: bool = False  # the sines are negated
    is_optional: bool = False  # a call without tables turns nothing


class NormInput(Enum):
    """The shape in which a QK norm is given queries or keys."""

    ALL_HEADS = auto()  # (batch, length, heads * head_dim). On tensor ranks, its hooks gather the heads
    TOKEN_MAJOR = auto()  # (batch, length, heads, head_dim)
    HEAD_MAJOR = auto()  # (batch, heads, length, head_dim)


@dataclass(frozen=True)
class QkNorm:
    """The norms of the queries and of the keys."""

    query: str
    key: str
    input: NormInput
    is_after_rotary: bool = False


@dataclass(frozen=True)
class Packing:
    """The order of the heads in one layer for queries, keys and values.

    Its output is `parts` equal parts, each with its share of the three kinds in `order`, where 0 is the queries, 1 the
    keys and 2 the values. With four heads, one part is `qqqq kkkk vvvv`, and two are `qq kk vv qq kk vv`.
    """

    order: tuple[int, ...] = (0, 1, 2)
    parts: int = 1


@dataclass(frozen=True)
class AttentionFormula:
    """Attention, in this order:

        q, k, v = clamp(qkv(x), -clip, clip)
        q, k = rotary(qk_norm(q, k))
        k, v = the cache's, with these added
        scores = softcap * tanh(scale * query_scale * q @ k.T / softcap) + mask
        attended = dropout(softmax([scores, sinks])) @ v
        y = output_dropout(out(inner_norm(attended * sigmoid(gate(x)))))

    Padding, sliding windows and ALiBi are in the mask that the model gives the block as `attention_mask`.
    """

    path: str  # the module that calls `qkv`. It need not hold `out`
    qkv: tuple[str, ...]  # three layers, or one
    out: str | None  # None only after `relative_to`
    heads: int
    kv_heads: int
    head_dim: int
    scale: Number
    cache_layer: int | Attribute | None  # the block's index in the KV cache. None if it takes no cache
    packing: Packing = Packing()
    clip: Number | None = None
    query_scale: Number | None = None
    qk_norm: QkNorm | None = None
    rotary: Rotary | None = None
    softcap: Number | None = None
    sinks: str | None = None  # a parameter, (heads): a logit for each head, which has no value
    # Not None if the module is causal whatever its mask says: the most keys that a query sees, or 0 for all earlier.
    own_window: int | None = None
    dropout: Dropout | None = None
    gate: str | None = None
    inner_norm: str | None = None
    output_dropout: Dropout | None = None
    is_only_eager: bool = False  # under SDPA the module does something else


@dataclass(frozen=True)
class MlpFormula:
    """`output_dropout(down(inner_norm(dropout(activation(gate(x)) * up(x)))))`, or with `activation(up(x))` inside."""

    path: str  # the module that calls `columns`, or "" if the block does. It need not hold `down`
    columns: tuple[str, ...]  # (gate, up) or (up). If one layer is gated, the gate's features come first
    down: str | None  # None only after `relative_to`
    activation: str
    is_gated: bool
    dropout: Dropout | None = None
    inner_norm: str | None = None
    output_dropout: Dropout | None = None


@dataclass(frozen=True)
class RouterFormula:
    """How a token chooses its experts:

    scores = softmax or sigmoid of (x @ weight.T + bias)
    chosen = the top_k of scores + selection_bias
    routing weights = scale * scores[chosen], where those scores are first divided by their sum if it normalizes
    """

    weight: str  # a parameter, (all experts, hidden_size)
    top_k: int
    is_sigmoid: bool
    normalizes: bool
    scale: float = 1.0
    bias: str | None = None  # a parameter, (all experts)
    selection_bias: str | None = None  # a parameter or a buffer, with a number for each expert


@dataclass(frozen=True)
class MixtureFormula:
    """A mixture of experts: `experts(x, chosen, routing weights) + sigmoid(shared_gate(x)) * shared(x)`.

    In a fused block the module's own `forward` runs, since transformers records its router's logits. It calls the
    fused experts and the fused shared MLP.
    """

    path: str
    experts: str  # transformers' stack. Once it is a `FusedExperts`, its `formula` is an `ExpertsFormula`
    # None if the module computes anything else, as with groups of experts. The fields below then say nothing.
    router: RouterFormula | None = None
    shared: MlpFormula | None = None
    shared_gate: str | None = None  # a linear layer with one output
    returns_tuple: bool = False  # the output is the first of two values


@dataclass(frozen=True)
class ExpertsFormula:
    """Each expert of a stack is `down(activation(gate(x)) * up(x))`, or `down(activation(up(x)))`.

    The paths start at the stack. A tensor rank's stack holds its `local_experts` only.
    """

    up: str  # (experts, intermediate_size, hidden_size), or if gated twice as many rows, with the gate's first
    down: str  # (experts, hidden_size, intermediate_size)
    is_gated: bool
    is_transposed: bool  # the last two dimensions of both are the other way round
    activation: str | None  # None if the stack gates by a method of its own, which is then called
    up_bias: str | None = None  # (experts, the rows of `up`)
    down_bias: str | None = None  # (experts, hidden_size)


@dataclass(frozen=True)
class Residual:
    """What surrounds a branch's body: `norm_of_sum(x + multiplier * dropout(norm_after(body(norm_before(x)))))`."""

    norm_before: str | None = None
    norm_after: str | None = None
    dropout: Dropout | None = None
    multiplier: Number | None = None
    norm_of_sum: str | None = None


@dataclass(frozen=True)
class BlockFormula:
    """A whole block. A block that is fused whole is a `FusedBlock`, and has this as its `formula`."""

    attention: AttentionFormula
    around_attention: Residual
    feed_forward: MlpFormula | MixtureFormula
    around_feed_forward: Residual
    # Both branches read the block's input, and are added to it. If both name one `norm_before`, it runs once.
    is_parallel: bool = False


def member(module: nn.Module, path: str) -> Any:
    """The module, parameter, buffer or attribute at a dotted path."""
    found: Any = module
    for name in path.split("."):
        found = getattr(found, name)
    return found


def base_layer(module: nn.Module) -> Any:
    """The layer itself, or the one inside peft's wrapper."""
    return getattr(module, "base_layer", module)


def value_of(module: nn.Module, number: Number | None, default: float = 0.0) -> float:
    """A number's present value, or `default` if there is none. `module` is where the formula's paths start."""
    value = member(module, number.path) if isinstance(number, Attribute) else number
    return default if value is None else float(value)


def cache_layer_of(module: nn.Module, formula: AttentionFormula) -> int | None:
    """The present index of the attention's layer in the KV cache. `module` is where the formula's paths start."""
    layer = formula.cache_layer
    return member(module, layer.path) if isinstance(layer, Attribute) else layer


def attributes_in(part: object) -> Iterator[Attribute]:
    """The numbers that a formula reads in each call."""
    if isinstance(part, Attribute):
        yield part
    elif dataclasses.is_dataclass(part):
        for field in dataclasses.fields(part):
            yield from attributes_in(getattr(part, field.name))


def outer_layer(body: AttentionFormula | MlpFormula | MixtureFormula) -> str | None:
    """A branch's last linear layer if that lies outside the module at its `path`."""
    if isinstance(body, MixtureFormula) or not body.path:
        return None
    last = body.out if isinstance(body, AttentionFormula) else body.down
    return None if last is None or last.startswith(body.path + ".") else last


def joined(prefix: str, path: str) -> str:
    """One dotted path after another. Either may be empty."""
    return f"{prefix}.{path}" if prefix and path else prefix or path


Part = TypeVar("Part")


def under(part: Part, path: str) -> Part:
    """A formula of the module at `path`, with its paths starting where that path does."""
    return _with_paths(part, lambda inner: joined(path, inner))


def relative_to(part: Part, path: str) -> Part:
    """A part of a formula with its paths starting at the module at `path`. What lies outside that becomes None."""

    def inside(outer: str) -> str | None:
        return outer.removeprefix(path).removeprefix(".") if f"{outer}.".startswith(f"{path}.") else None

    return _with_paths(part, inside) if path else part


def _with_paths(value: Any, change: Callable[[str], str | None]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Attribute):
        return Attribute(path) if (path := change(value.path)) else None
    if isinstance(value, tuple):
        return tuple(_with_paths(entry, change) for entry in value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: _with_paths(getattr(value, field.name), change) for field in dataclasses.fields(value)}
        return dataclasses.replace(value, **fields)
    return value
