"""What a branch computes, in the terms that the kernels follow. Each mixer has a formula of its own, in mixers/.

Every `str` here is the dotted path of a module or a parameter. It leads to whatever is there now: a tensor rank's
slice, peft's wrapper or a quantized layer. A norm has a kernel if it is a `FusedNorm`, and an activation if
`activation_kind` knows it; any other is called as a module. A part that a branch lacks is None.
"""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple, TypeVar

from torch import nn

from oslo.families.description import Packed
from oslo.kernels.activation import Activation


@dataclass(frozen=True)
class Attribute:
    """A number that a module keeps, such as `self_attn.scaling`. It is read in each call, since a user may set it."""

    path: str


Number = float | Attribute
Dropout = Attribute  # leads to an `nn.Dropout`, or to a rate that applies in training


@dataclass(frozen=True, kw_only=True)
class Formula:
    """What one module computes from the hidden states."""

    path: str = ""  # of the module that calls the first layers, or "" if the block does
    out: str | None = None  # the last linear layer, which may lie outside that module
    returns_tuple: bool = False  # the output is the first of several values

    @property
    def inputs(self) -> tuple[str, ...]:
        """The linear layers that read the hidden states."""
        return ()


@dataclass(frozen=True, kw_only=True)
class MixerFormula(Formula):
    """The formula of a branch in which tokens meet."""

    cache_layer: int | Attribute | None  # the block's index in the cache. None if it takes no cache
    returns_indices: bool = False  # after its weights: the keys that it has chosen, for later blocks

    @property
    def takes_mask(self) -> bool:
        """Whether it needs `attention_mask`."""
        return True

    @property
    def takes_angles(self) -> bool:
        """Whether it needs `position_embeddings`."""
        return False


@dataclass(frozen=True, kw_only=True)
class MlpFormula(Formula):
    """`output_dropout(out(inner_norm(dropout(activation(gate(x)) * up(x)))))`, or with `activation(up(x))` inside."""

    columns: tuple[str, ...]  # (gate, up) or (up). If one layer is gated, the gate's features come first
    activation: str | Activation  # a module, or what the code calls as a function
    is_gated: bool
    limit: Number | None = None  # the gate is at most this before its activation, and `up` is within it either way
    takes_factor: bool = False  # in place of `up(x)`, it multiplies by the block's argument `per_layer_input`
    dropout: Dropout | None = None
    inner_norm: str | None = None
    output_dropout: Dropout | None = None

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.columns


@dataclass(frozen=True)
class ExpertGroups:
    """A router chooses within the `chosen` best of so many groups, which rank by the sum of their `best` experts."""

    count: int = 1
    chosen: int = 1
    best: int = 1


@dataclass(frozen=True)
class RouterFormula:
    """How a token chooses its experts:

    scores = softmax or sigmoid of (x @ weight.T + bias)
    chosen = the top_k of scores + selection_bias, within the best groups
    routing weights = scale * scores[chosen], where those scores are first divided by their sum if it normalizes
    """

    weight: str  # a parameter, (all experts, hidden_size)
    top_k: int
    is_sigmoid: bool
    normalizes: bool
    scale: float = 1.0
    bias: str | None = None  # a parameter, (all experts)
    selection_bias: str | None = None  # a parameter or a buffer, with a number for each expert
    groups: ExpertGroups = ExpertGroups()
    eps: float = 1e-20  # which is added to that sum


@dataclass(frozen=True)
class NormedRouter:
    """A module of its own: `router(norm(x) * gains * factor)`, with a scale for each expert's weight."""

    router: RouterFormula
    norm: str  # which has no weight
    gains: str
    factor: float
    expert_scales: str


@dataclass(frozen=True, kw_only=True)
class MixtureFormula(Formula):
    """A mixture of experts: `experts(x, chosen, routing weights) + sigmoid(shared_gate(x)) * shared(x)`.

    In a fused block the module's own `forward` runs, since transformers records its router's logits. It calls the
    fused experts and the fused shared MLP.
    """

    experts: str  # transformers' stack. Once it is a `FusedExperts`, its `formula` is an `ExpertsFormula`
    hidden_size: int
    # None if the module computes anything else. The fields below then say nothing.
    router: RouterFormula | None = None
    shared: MlpFormula | None = None
    shared_gate: str | None = None  # a linear layer with one output
    latent: tuple[str, str] | None = None  # the linear layers before and after the experts, which are then narrower


@dataclass(frozen=True)
class ExpertsFormula:
    """Each expert of a stack is `down(activation(gate(x)) * up(x))`, or `down(activation(up(x)))`.

    The paths start at the stack. A tensor rank's stack holds its `local_experts` only.
    """

    up: str  # (experts, intermediate_size, hidden_size), or if gated twice as many rows, with the gate's first
    down: str  # (experts, hidden_size, intermediate_size)
    is_gated: bool
    is_transposed: bool  # the last two dimensions of both are the other way round
    activation: str | Activation | None  # None if the stack gates by a method of its own, which is then called
    up_bias: str | None = None  # (experts, the rows of `up`)
    down_bias: str | None = None  # (experts, hidden_size)


class OwnGate(NamedTuple):
    """`gate * sigmoid(sharpness * gate) * (up + offset)`, with the gate at most `limit`, and `up` within it."""

    is_interleaved: bool  # the gate's features and up's alternate
    limit: float
    offset: float
    sharpness: float


@dataclass(frozen=True)
class DecayFormula:
    """The logarithm of a recurrence's decay: `-exp(log_rate) * softplus(a + bias)`, with a rate for each head.

    Attributes:
        layers: of a module that computes the decay itself: the one or two that give `a`.
        lowest: unless it is 0, the logarithm is instead `lowest * sigmoid(exp(log_rate) * (a + bias))`.
    """

    log_rate: str
    bias: str
    layers: tuple[str, ...] = ()
    lowest: float = 0.0


class Streams(Enum):
    """How a branch joins several residual streams, by way of what its connection returns. y is the branch's output."""

    MIXED = auto()  # (gains, mixing, x): `mixing.T @ streams + gains * y`, on (batch, length, streams, hidden_size)
    GATED = auto()  # (x, streams, gains): `streams + gains * y`, on (batch, length, streams * hidden_size)


@dataclass(frozen=True)
class Connection:
    """A hyper-connection: the module that makes a branch's input, x, out of several residual streams."""

    path: str
    streams: Streams


@dataclass(frozen=True)
class ExpertsBeside:
    """Experts that the block holds itself. With x the stream, the output y of a branch's body becomes

    norm_of_body(y) + norm_after(experts(norm_before(x), *the router's choices and weights for x))
    """

    router: str
    experts: str
    norm_before: str
    norm_after: str
    norm_of_body: str


@dataclass(frozen=True)
class Residual:
    """What surrounds a branch's body: `norm_of_sum(x + multiplier * dropout(norm_after(body(norm_before(x)))))`."""

    norm_before: str | None = None
    norm_after: str | None = None
    dropout: Dropout | None = None
    multiplier: Number | None = None
    norm_of_sum: str | None = None
    is_parallel: bool = False  # it reads what the branch before it read. If both name one `norm_before`, that runs once
    casts_input: bool = False  # to the dtype of `norm_before`'s weight
    connection: Connection | None = None  # it gives x and takes the place of the sum
    experts: ExpertsBeside | None = None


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


def attributes_in(part: object) -> Iterator[Attribute]:
    """The numbers that a formula reads in each call."""
    if isinstance(part, Attribute):
        yield part
    elif isinstance(part, tuple):
        for entry in part:
            yield from attributes_in(entry)
    elif dataclasses.is_dataclass(part):
        for field in dataclasses.fields(part):
            yield from attributes_in(getattr(part, field.name))


def cache_layer_of(module: nn.Module, formula: MixerFormula) -> int | None:
    """The present index of the mixer's layer in the cache. `module` is where the formula's paths start."""
    layer = formula.cache_layer
    return member(module, layer.path) if isinstance(layer, Attribute) else layer


def outer_layer(formula: Formula) -> str | None:
    """A branch's last linear layer if that lies outside the module at its `path`."""
    is_outside = formula.path and formula.out is not None and not formula.out.startswith(f"{formula.path}.")
    return formula.out if is_outside else None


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
    if isinstance(value, Packed):
        return dataclasses.replace(value, path=change(value.path) or "")
    if isinstance(value, tuple):
        return tuple(_with_paths(entry, change) for entry in value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: _with_paths(getattr(value, field.name), change) for field in dataclasses.fields(value)}
        return dataclasses.replace(value, **fields)
    return value
