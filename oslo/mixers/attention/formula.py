"""What an attention module computes, and the steps before its scores that differ from one formula to another."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Self

import torch
from torch import Tensor, nn

from oslo.compat import source
from oslo.compat.torch_private import child
from oslo.families.description import Packed, qkv_layers
from oslo.families.formula import Dropout, MixerFormula, Number, member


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


@dataclass(frozen=True)
class PositionScale:
    """A factor of the queries that grows with their position: `1 + beta * log(1 + floor(position / period))`."""

    beta: float
    period: int

    @classmethod
    def of(cls, module: nn.Module) -> Self | None:
        """That of a module whose code has one."""
        if "get_llama_4_attn_scale" not in source.names(module):
            return None
        numbers = member(module, "config.rope_parameters")
        return cls(numbers["llama_4_scaling_beta"], numbers["original_max_position_embeddings"])

    def applied(self, q: Tensor, positions: Tensor) -> Tensor:
        """q: (batch, heads, length, head_dim); positions: (batch or 1, length)."""
        factor = 1 + self.beta * torch.log(1 + torch.floor(positions / self.period))
        return q * factor[:, None, :, None].to(q.dtype)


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


@dataclass(frozen=True, kw_only=True)
class AttentionFormula(MixerFormula):
    """Attention, in this order:

        q, k, v = clamp(qkv(x), -clip, clip)
        q, k = rotary(qk_norm(q, k))
        q = position_scale(q)
        k, v = the cache's, with these added
        scores = softcap * tanh(scale * query_scale * q @ k.T / softcap) + mask
        attended = dropout(softmax([scores, sinks])) @ v
        y = output_dropout(out(inner_norm(attended * sigmoid(gate(x)))))

    Padding, sliding windows and ALiBi are in the mask that the model gives the block as `attention_mask`. Head
    counts are those of this rank.
    """

    qkv: Packed | tuple[str, ...]
    heads: int
    kv_heads: int
    head_dim: int
    scale: Number
    clip: Number | None = None
    query_scale: Number | None = None
    position_scale: PositionScale | None = None
    qk_norm: QkNorm | None = None
    rotary: Rotary | None = None
    softcap: Number | None = None
    sinks: str | None = None  # a parameter, (heads): a logit for each head, which has no value
    # Not None if the module is causal whatever its mask says: the most keys that a query sees, or 0 for all earlier.
    own_window: int | None = None
    dropout: Dropout | None = None
    gate: str | None = None
    has_gate_in_queries: bool = False  # in place of `gate`: their layer gives each head, and then that head's gate
    inner_norm: str | None = None
    output_dropout: Dropout | None = None
    is_only_eager: bool = False  # under SDPA the module does something else

    @property
    def inputs(self) -> tuple[str, ...]:
        return qkv_layers(self.qkv)

    @property
    def takes_angles(self) -> bool:
        return self.rotary is not None


def without_gate(projected: Tensor, formula: AttentionFormula) -> tuple[Tensor, Tensor | None]:
    """The first layers' outputs without any gate among the queries, and that gate: (batch, length, features)."""
    if not formula.has_gate_in_queries:
        return projected, None
    gated, others = projected.split(
        [2 * count * formula.head_dim for count in (formula.heads, formula.kv_heads)], dim=-1
    )
    q, gate = (half.flatten(2) for half in gated.unflatten(-1, (-1, 2, formula.head_dim)).unbind(3))
    return torch.cat([q, others], dim=-1), gate


def unpacked(qkv: Tensor, formula: AttentionFormula) -> Tensor:
    """(batch, length, features) -> (batch, length, heads + 2 * kv_heads, head_dim): queries, then keys, then values."""
    counts = (formula.heads, formula.kv_heads, formula.kv_heads)
    qkv = qkv.unflatten(2, (sum(counts), formula.head_dim))
    packed = formula.qkv
    if not isinstance(packed, Packed) or (packed.parts == 1 and packed.order == "qkv"):
        return qkv
    in_part = [counts["qkv".index(kind)] // packed.parts for kind in packed.order]
    shares = qkv.unflatten(2, (packed.parts, sum(in_part))).split(in_part, dim=3)
    return torch.cat([shares[packed.order.index(kind)].flatten(2, 3) for kind in "qkv"], dim=2)


def normalized_heads(module: nn.Module, norm: QkNorm, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """Calls the module's QK norms on the shape that they expect. q and k: (batch, length, their heads, head_dim)."""
    return _normalized(child(module, norm.query), norm.input, q), _normalized(child(module, norm.key), norm.input, k)


def _normalized(norm: nn.Module, layout: NormInput, x: Tensor) -> Tensor:
    if layout == NormInput.ALL_HEADS:
        return norm(x.flatten(2)).unflatten(2, x.shape[2:])
    if layout == NormInput.HEAD_MAJOR:
        return norm(x.transpose(1, 2)).transpose(1, 2)
    return norm(x)


def rope_tables(rotary: Rotary, tables: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """`position_embeddings` as cosines and sines with one angle for each pair: (batch or 1, length, pairs)."""
    first, second = tables
    cos, sin = (second, first) if rotary.has_sin_first else (first, second)
    if rotary.angles == Angles.IN_HALVES:
        pairs = cos.shape[-1] // 2
        cos, sin = cos[..., :pairs], sin[..., :pairs]
    elif rotary.angles == Angles.IN_PAIRS:
        cos, sin = cos[..., ::2], sin[..., ::2]
    return cos, -sin if rotary.is_reversed else sin
