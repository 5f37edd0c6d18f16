"""DeepSeek-V4's compressor, whose entries attention sees in place of tokens, and the indexer that chooses among them.

    entry = rope(norm(sum(kv(x) * softmax(gate(x) + position_bias))))       over the tokens of a group

If groups overlap, both layers give two halves. An entry has the first of the group before, and the second of its own.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.masking_utils import build_selection_mask

from oslo.families.derivation.trace import agrees
from oslo.families.formula import Attribute
from oslo.fusion.base import Arguments
from oslo.kernels.rotary import RotaryTables, apply_rope_reference
from oslo.mixers.pooled.formula import Pooling
from oslo.mixers.pooled.groups import TokenGroups
from oslo.mixers.rows import Rows
from oslo.mixers.spans import Span

_LAYERS = {"kv_proj", "gate_proj", "position_bias", "kv_norm", "rotary_emb"}
_RATE = Attribute("compress_rate")


def with_last_rotated(x: Tensor, tables: RotaryTables, rotate: Callable[[Tensor, RotaryTables], Tensor]) -> Tensor:
    """RoPE on as many of the last features of x, (batch, length, heads, head_dim), as the tables are wide."""
    width = tables[0].shape[-1]
    kept, turned = x.split([x.shape[-1] - width, width], dim=-1)
    return torch.cat([kept, rotate(turned, tables)], dim=-1)


def _in_fp32(x: Tensor, tables: RotaryTables) -> Tensor:
    cos, sin = (table[..., ::2] for table in tables)
    return apply_rope_reference(x.float(), cos, sin, x.shape[2], is_interleaved=True).to(x.dtype)


def _rotated(module: Any, x: Tensor, positions: Tensor, like: Tensor) -> Tensor:
    return with_last_rotated(x, module.rotary_emb(like, position_ids=positions, layer_type="compress"), _in_fp32)


def _entries(module: Any, x: Tensor, rows: Rows, overlaps: bool) -> tuple[Tensor, TokenGroups]:
    """(batch, groups, head_dim), of whole rows."""
    states = rows.whole(torch.cat([module.kv_proj(x), module.gate_proj(x)], dim=-1))
    groups = TokenGroups(rows, states, module.compress_rate)
    places = groups.first_places()
    kv, gates = groups.members(states).chunk(2, dim=-1)
    gates = gates + module.position_bias
    if overlaps:
        (earlier_kv, kv), (earlier_gates, gates) = kv.chunk(2, dim=-1), gates.chunk(2, dim=-1)
        is_first = (places == 0)[..., None, None]
        kv = torch.cat([earlier_kv.roll(1, dims=1).masked_fill(is_first, 0), kv], dim=2)
        gates = torch.cat([earlier_gates.roll(1, dims=1).masked_fill(is_first, -torch.inf), gates], dim=2)
    entries = module.kv_norm((kv * gates.softmax(dim=2, dtype=torch.float32).to(kv.dtype)).sum(dim=2))
    return _rotated(module, entries[:, :, None], places, entries)[:, :, 0], groups


class Compressed(NamedTuple):
    """What a compressor gives attention where the rows are not plain."""

    entries: Tensor  # (batch, groups, head_dim)
    groups: TokenGroups
    chosen: Tensor | None  # (batch, this rank's tokens, any), by an indexer

    def are_seen(self, span: Span, tokens: range) -> Tensor:
        """(the span's rows, these tokens, its groups)."""
        if self.chosen is None:
            return self.groups.are_complete(span, tokens)
        first = self.groups.own.start
        chosen = self.chosen[span.rows, tokens.start - first : tokens.stop - first]
        return build_selection_mask(chosen - span.groups.start, len(span.groups))


@dataclass(frozen=True, kw_only=True)
class Compressor(Pooling):
    """Its groups overlap if it has an indexer."""

    @classmethod
    def candidates(cls, layers: set[str], module: Any) -> Iterator[Self]:
        if layers - {"indexer"} == _LAYERS:
            yield cls(group_size=_RATE, budget=None)

    def over_rows(self, module: Any, arguments: Arguments, rows: Rows) -> Compressed:
        entries, groups = _entries(module, arguments["hidden_states"], rows, overlaps=module.indexer is not None)
        return Compressed(entries, groups, None if module.indexer is None else module.indexer(**arguments))

    def matches(self, found: Compressed, expected: tuple[Tensor, Tensor], groups: TokenGroups) -> bool:
        entries, are_seen = expected
        ((span,),) = groups.spans
        is_complete = groups.are_complete(span, span.tokens).any(dim=1)
        have_same_entries = agrees(found.entries[is_complete], entries[:, 0][is_complete])
        return have_same_entries and torch.equal(found.are_seen(span, span.tokens), are_seen)


@dataclass(frozen=True, kw_only=True)
class EntryIndexer(Pooling):
    """It compresses keys of its own in the same groups, and its budget counts entries."""

    @classmethod
    def candidates(cls, layers: set[str], module: Any) -> Iterator[Self]:
        if layers == _LAYERS | {"q_b_proj", "scorer"}:
            yield cls(group_size=_RATE, budget=Attribute("index_topk"))

    @torch.no_grad()
    def over_rows(self, module: Any, arguments: Arguments, rows: Rows) -> Tensor:
        x, scorer = arguments["hidden_states"], module.scorer
        keys, groups = _entries(module, x, rows, overlaps=True)
        q = module.q_b_proj(arguments["q_residual"]).unflatten(-1, (-1, module.head_dim))
        q = _rotated(module, q, arguments["position_ids"], x)

        def score(products: Tensor, weights: Tensor) -> Tensor:
            return (F.relu(products) * scorer.softmax_scale * weights.unsqueeze(-1)).sum(dim=2)

        weights = scorer.weights_proj(x).float() * scorer.weights_scaling
        return groups.best(score, min(module.index_topk, groups.count), keys, q, weights)
