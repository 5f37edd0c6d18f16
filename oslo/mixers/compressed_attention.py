"""Compressed attention: one head of keys that are the values too, from a window of tokens and from pooled entries.

    q = rope(norm(q_up(norm(q_down(x)))))
    kv = [rope(norm(kv_proj(x))), the compressor's entries]
    y = out(by_group(inverse rope(attention(q, kv, kv, sinks))))

Tensor ranks divide the groups of heads that `by_group` has a matrix for. All that comes before the heads is whole on
each, inside the region, so its gradients are summed. Context ranks keep their own queries, and gather the one head.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from oslo.compat.config_view import ConfigView
from oslo.compat.mixins import add_mixin
from oslo.distributed.axis import Axis
from oslo.distributed.shard import Partition, split_evenly
from oslo.families.anatomy import Anatomy
from oslo.families.assumptions import Derived
from oslo.families.block import Outputs, Share
from oslo.families.derivation.stand_in import LENGTH, ROWS, fixed_randn
from oslo.families.formula import member
from oslo.families.layers import has_linear, in_features, out_features
from oslo.fusion.base import Arguments, cache_in, formula_attributes
from oslo.kernels.attention_entry import AttentionResult
from oslo.kernels.attention_mask import AttentionMask, additive, causal_band
from oslo.kernels.attention_weights import attention_reference
from oslo.mixers.attention.formula import Angles, Rotary
from oslo.mixers.attention.shared import SharedHeads
from oslo.mixers.attention.trial import tables_for
from oslo.mixers.attention.written import Attended, FormulaCall, FusedWritten, WrittenFormula
from oslo.mixers.attention.written_trial import derive_written
from oslo.mixers.heads import scaled
from oslo.mixers.pooled.compressor import Compressed, with_last_rotated
from oslo.mixers.pooled.mixer import PoolingMixer, formula_over_rows, pooling_parts
from oslo.mixers.rows import PLAIN_ROWS, Rows, current_rows
from oslo.mixers.spans import Span, by_documents, by_tiles, spans_of

_QUERY_DOWN, _QUERY_UP, _KV, _BY_GROUP, _OUT = _LAYERS = "q_a_proj", "q_b_proj", "kv_proj", "o_a_proj", "o_b_proj"
_COMPRESSOR = "compressor"
_TRIAL_ENTRIES = 3


@dataclass(frozen=True, kw_only=True)
class CompressedFormula(WrittenFormula):
    """Its sizes are read from the module in each call, so it holds for a tensor rank's heads too."""

    runs_under_sdpa: ClassVar[bool] = False
    first_layers: tuple[str, ...] = (_QUERY_DOWN, _KV)

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.first_layers

    @classmethod
    def candidates(cls, module: Any) -> Iterator[Self]:
        yield cls(out=_OUT, rotary=Rotary(Angles.IN_PAIRS, is_interleaved=True))

    def trial_arguments(self, module: Any, mask: Tensor | None) -> Arguments:
        return {
            "attention_mask": {"sliding_attention": mask, "compression": fixed_randn("counts", ROWS, LENGTH + 1)},
            "position_embeddings": {module.rope_layer_type: tables_for(Angles.IN_PAIRS, module.head_dim // 4)},
        }

    def trial_results(self, module: Any) -> Mapping[str, object]:
        entries = fixed_randn("entries", ROWS, 1, _TRIAL_ENTRIES, module.head_dim)
        return {_COMPRESSOR: (entries, fixed_randn("seen", ROWS, LENGTH, _TRIAL_ENTRIES) > 0)}

    def over_rows(self, module: Any, arguments: Arguments, rows: Rows) -> tuple[Any, ...]:
        call = FormulaCall(
            module, self, arguments, module.argument_names, _unfused_backend, is_eager=True, is_fused=False
        )
        return call.unfused_results()

    def attended(self, call: FormulaCall) -> Attended:
        module: Any = call.module
        cos, sin = call.arguments["position_embeddings"][module.rope_layer_type]
        latent = call.apply("q_a_norm", call.project(_QUERY_DOWN, call.x))
        q = call.apply("q_b_norm", call.project(_QUERY_UP, latent).unflatten(-1, (-1, module.head_dim)))
        kv = call.apply("kv_norm", call.project(_KV, call.x))[:, :, None]
        q, kv = (with_last_rotated(x, (cos, sin), call.rotated) for x in (q, kv))
        kv = kv.transpose(1, 2)
        kv, _ = call.cached(kv, kv)

        compressed = None
        if module.compressor is not None:
            positions, counts = call.arguments["position_ids"], call.arguments["attention_mask"]["compression"]
            compressed = module.compressor(call.x, latent, positions, counts, cache_in(call.arguments), **call.others)
        rows = current_rows()
        if rows is PLAIN_ROWS:
            output, weights = _under_given_mask(call, q, kv, compressed)
        else:
            output, weights = _by_documents(call, q, kv, compressed, rows), None
        output = with_last_rotated(output, (cos, -sin), call.rotated)
        by_group = output.reshape(*output.shape[:2], module.config.o_groups, -1)
        return Attended(call.apply(_BY_GROUP, by_group).flatten(2), weights)


def _under_given_mask(
    call: FormulaCall, q: Tensor, kv: Tensor, compressed: tuple[Tensor, Tensor] | None
) -> AttentionResult:
    """q: (batch, length, heads, head_dim); kv: (batch, 1, keys, head_dim)."""
    mask = call.arguments["attention_mask"]["sliding_attention"]
    if compressed is not None:
        entries, are_seen = compressed
        kv = torch.cat([kv, entries], dim=2)
        mask = torch.cat([mask, additive(are_seen[:, None], mask.dtype)], dim=-1)
    v = kv.view_as(kv)  # torch.compile takes no kernel that is given one tensor twice
    return call.attend(q.transpose(1, 2), kv, v, AttentionMask(mask, sinks=member(call.module, "sinks")))


def _by_documents(call: FormulaCall, q: Tensor, kv: Tensor, compressed: Compressed | None, rows: Rows) -> Tensor:
    """A few queries at a time, with the keys in their windows and their document's entries."""
    module: Any = call.module
    window, sinks = module.config.sliding_window, module.sinks
    kv = rows.whole(kv[:, 0])

    def in_tile(span: Span, tokens: range, q: Tensor) -> Tensor:
        reached = slice(max(tokens.start - window + 1, span.tokens.start), tokens.stop)
        keys = kv[span.rows, reached]
        is_seen = causal_band(len(tokens), keys.shape[1], window, q.device).expand(len(q), -1, -1)
        if rows.is_token is not None:
            is_seen = is_seen & rows.is_token[span.rows, None, reached]
        if compressed is not None:
            keys = torch.cat([keys, compressed.entries[span.rows, span.groups.start : span.groups.stop]], dim=1)
            is_seen = torch.cat([is_seen, compressed.are_seen(span, tokens)], dim=-1)
        mask = AttentionMask(is_seen[:, None], sinks=sinks)
        return call.attend(q.transpose(1, 2), keys[:, None], keys[:, None], mask)[0]

    length = kv.shape[1]
    spans = spans_of(rows, length) if compressed is None else compressed.groups.spans
    return by_documents(partial(by_tiles, in_tile), spans, rows.own_tokens(length), q)


def _unfused_backend(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask, scale: float, dropout_p: float
) -> AttentionResult:
    return attention_reference(q, k, v, scale, mask, dropout_p), None


@dataclass(frozen=True, kw_only=True)
class CompressedAttention(PoolingMixer):
    """A module is of this kind only if it was seen to compute the formula. `parts` has that too, under ""."""

    unit = "groups of attention heads"
    fused = FusedWritten
    may_stay_whole = True

    @classmethod
    def find(cls, module: Any, path: str, anatomy: Anatomy) -> Self | None:
        if not all(has_linear(module, name) for name in _LAYERS) or not hasattr(module, _COMPRESSOR):
            return None
        own = formula_over_rows(module, partial(derive_written, module, CompressedFormula))
        parts = {} if module.compressor is None else pooling_parts(module, _COMPRESSOR, anatomy.hidden_size)
        if own is None or parts is None:
            return None
        return cls(
            path=path,
            count=module.o_a_proj.n_groups,
            columns=(_QUERY_UP,),
            row=_OUT,
            has_one_input=True,
            flops_per_key=4 * out_features(module, _QUERY_UP),
            parts={"": own, **parts},
        )

    def derive(self, holder: nn.Module) -> Derived[WrittenFormula]:
        return derive_written(holder, CompressedFormula)

    def divide(self, module: Any, axis: Axis) -> Share:
        all_groups = module.o_a_proj.n_groups
        groups = split_evenly(all_groups, axis.size)[axis.rank]
        heads = scaled(groups, module.num_heads // all_groups)
        features = scaled(groups, in_features(module, _OUT) // all_groups)
        config = ConfigView(module.config, o_groups=len(groups))
        add_mixin(module, SharedHeads, config=config, num_heads=len(heads), num_key_value_groups=len(heads))
        module.o_a_proj.n_groups = len(groups)
        own = self.parts[""]
        vars(module).update(formula_attributes(module, own, own.formula))  # which noted the sizes of the whole
        tensors = {"sinks": Partition(0, (heads,)), f"{_BY_GROUP}.weight": Partition(0, (features,))}
        return Share({_QUERY_UP: Outputs([scaled(heads, module.head_dim)])}, features, list(module.modules()), tensors)
