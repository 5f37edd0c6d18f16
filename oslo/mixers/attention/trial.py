"""One call of an attention module's stand-in, and the same call by a formula in plain PyTorch."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from oslo.families.assumptions import CACHE_ARGUMENTS
from oslo.families.derivation.stand_in import LENGTH, ROWS, StandIn, fixed_randn
from oslo.families.derivation.trace import Trace
from oslo.families.formula import member, value_of
from oslo.kernels.attention_mask import causal_band
from oslo.kernels.rotary import RotaryTables, apply_rope_reference
from oslo.mixers.attention.formula import (
    Angles,
    AttentionFormula,
    normalized_heads,
    rope_tables,
    unpacked,
    without_gate,
)

CACHED = 2  # tokens
_FIRST_POSITION = 10_000_000  # far enough on that a factor which grows with the position shows


def tables_for(angles: Angles, pairs: int, length: int = LENGTH) -> RotaryTables:
    """RoPE's two tables, (ROWS, length, width), in one of their layouts."""
    phases = fixed_randn("angles", ROWS, length, pairs)
    if angles is Angles.IN_HALVES:
        phases = phases.repeat(1, 1, 2)
    elif angles is Angles.IN_PAIRS:
        phases = phases.repeat_interleave(2, dim=-1)
    return phases.cos(), phases.sin()


def far_positions() -> Tensor:
    """(ROWS, LENGTH)."""
    return _FIRST_POSITION + torch.arange(LENGTH).repeat(ROWS, 1)


def _after_cached_tokens(new: Tensor) -> Tensor:
    return torch.cat([new[:, :, -CACHED:].flip(-1), new], dim=2)


class RecordingCache:
    """A KV cache that seems to hold some tokens already, and notes what it is given."""

    def __init__(self) -> None:
        self.updates: list[tuple[Tensor, Tensor, int]] = []

    def update(self, k: Tensor, v: Tensor, layer: int, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        self.updates.append((k, v, layer))
        return _after_cached_tokens(k), _after_cached_tokens(v)


@dataclass
class AttentionCall:
    """The arguments of a call.

    Attributes:
        copy: the module.
        x: (ROWS, LENGTH, hidden_size).
        tables: its `position_embeddings`.
        has_cache: whether it is given a cache.
        is_training: the module's mode.
        implementation: "eager", which is given a mask of random numbers, or "sdpa", which is given none.
    """

    copy: StandIn
    x: Tensor
    tables: RotaryTables | None
    has_cache: bool
    is_training: bool = True
    implementation: str = "eager"

    def run(self) -> tuple[Any, Trace, RecordingCache]:
        """What the module's own `forward` returns, with the call's trace and its cache."""
        cache = RecordingCache()
        parameters = inspect.signature(self.copy.module.forward).parameters
        _, *others = (name for name, one in parameters.items() if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL))
        arguments: dict[str, Any] = {
            name: None for name in others if parameters[name].default is inspect.Parameter.empty
        }
        offered = {
            "attention_mask": self._mask(),
            "position_embeddings": self.tables,
            "position_ids": far_positions(),
        }
        takes_any = len(others) + 1 < len(parameters)
        arguments |= {name: value for name, value in offered.items() if takes_any or name in others}
        arguments |= {name: cache for name in CACHE_ARGUMENTS if self.has_cache and name in others}

        with self.copy.start(self.is_training, self.implementation) as trace:
            for table in self.tables or ():
                trace.add(table, "input", path="position_embeddings")
            return self.copy.module(trace.add(self.x.clone(), "input"), **arguments), trace, cache

    def heads(self, formula: AttentionFormula) -> tuple[Tensor, Tensor, Tensor]:
        """The formula's queries, keys and values, each (ROWS, its heads, LENGTH, head_dim). Call it in a trace."""
        module = self.copy.module
        qkv, _ = self._projected(formula)
        if formula.clip is not None:
            qkv = qkv.clamp(-value_of(module, formula.clip), value_of(module, formula.clip))
        qkv = unpacked(qkv, formula)
        q, k, v = qkv.split([formula.heads, formula.kv_heads, formula.kv_heads], dim=2)

        norm = formula.qk_norm
        if norm is not None and not norm.is_after_rotary:
            q, k = normalized_heads(module, norm, q, k)
        if formula.rotary is not None and self.tables is not None:
            cos, sin = rope_tables(formula.rotary, self.tables)
            q, k = (apply_rope_reference(x, cos, sin, x.shape[2], formula.rotary.is_interleaved) for x in (q, k))
        if norm is not None and norm.is_after_rotary:
            q, k = normalized_heads(module, norm, q, k)
        return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)

    def by_formula(self, formula: AttentionFormula) -> Tensor:
        """What the formula says that the module's first output is."""
        copy = self.copy
        with copy.start(self.is_training):
            q, k, v = self.heads(formula)
            if formula.position_scale is not None:
                q = formula.position_scale.applied(q, far_positions())
            if self.has_cache:
                k, v = _after_cached_tokens(k), _after_cached_tokens(v)
            k, v = (x.repeat_interleave(formula.heads // formula.kv_heads, dim=1) for x in (k, v))
            weights = copy.drop(formula.dropout, self._weights(formula, q @ k.mT))
            attended = (weights @ v).transpose(1, 2).flatten(2)
            gate = self._projected(formula)[1] if formula.gate is None else copy.apply(formula.gate, self.x)
            if gate is not None:
                attended = attended * gate.sigmoid()
            return copy.drop(formula.output_dropout, copy.apply(formula.out, copy.apply(formula.inner_norm, attended)))

    def _projected(self, formula: AttentionFormula) -> tuple[Tensor, Tensor | None]:
        return without_gate(torch.cat([self.copy.apply(path, self.x) for path in formula.inputs], dim=-1), formula)

    def _weights(self, formula: AttentionFormula, products: Tensor) -> Tensor:
        """(ROWS, heads, LENGTH, keys) -> the same shape."""
        module = self.copy.module
        keys = products.shape[-1]
        scores = products * value_of(module, formula.scale) * value_of(module, formula.query_scale, 1.0)
        if softcap := value_of(module, formula.softcap):
            scores = softcap * torch.tanh(scores / softcap)
        if (mask := self._mask()) is not None:
            scores = scores + mask
        is_causal_by_default = mask is None and getattr(module, "is_causal", True)
        if formula.own_window is not None or is_causal_by_default:
            scores = scores.masked_fill(~causal_band(LENGTH, keys, formula.own_window or 0, scores.device), -torch.inf)
        if formula.sinks is not None:
            sinks = member(module, formula.sinks).view(-1, 1, 1).expand(ROWS, -1, LENGTH, 1)
            scores = torch.cat([scores, sinks], dim=-1)
        return scores.softmax(-1)[..., :keys]

    def _mask(self) -> Tensor | None:
        if self.implementation == "sdpa":
            return None
        return fixed_randn("mask", ROWS, 1, LENGTH, LENGTH + CACHED if self.has_cache else LENGTH)
