"""The fused attention: one output for queries, keys and values, one RoPE kernel, and no score matrix."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import EncoderDecoderCache

from oslo.compat.torch_private import backward_pass_id, child, count_of_writes, is_output_watched
from oslo.compat.transformers_private import attention_implementation, captured_outputs
from oslo.families.assumptions import Derived
from oslo.families.formula import cache_layer_of, member, value_of
from oslo.fusion.base import Arguments, FusedBranch, cache_in, dropout_rate
from oslo.fusion.projections import concatenated_outputs, last_projection
from oslo.fusion.residual import BranchOutput
from oslo.kernels import attention_entry, native
from oslo.kernels.attention import split_qkv
from oslo.kernels.attention_interface import unrouted_config
from oslo.kernels.attention_mask import AttentionMask, causal_band
from oslo.kernels.rotary import apply_rope
from oslo.mixers.attention.formula import AttentionFormula, normalized_heads, rope_tables, unpacked, without_gate


class FusedSoftmax(FusedBranch):
    """What the mixins for all the forms of softmax attention share."""

    _is_recorded = False  # transformers recorded the attention weights in the last forward pass

    def implementation(self) -> str:
        """The attention that the model is set to."""
        return implementation_of(self)

    def takes_call(self, arguments: Arguments) -> bool:
        """Whether the formula may compute this call. If not, the user is told why."""
        if (implementation := self.implementation()) not in ("sdpa", "eager"):
            native.warn_of_fallback(f"attention is left to {implementation}, which the model was told to use")
            return False
        if obstacle := self.obstacle(arguments):
            native.warn_of_fallback(f"attention {obstacle}")
        return not obstacle

    def backend_for(self, arguments: Arguments, for_block: bool) -> attention_entry.AttentionFunction:
        """Eager attention returns its weights, and a hook may read them without asking."""
        needs_weights = self.implementation() == "eager" and (not for_block or self._is_asked_for_weights(arguments))
        return attention_entry.weights_backend if needs_weights else attention_entry.fused_backend

    def _is_asked_for_weights(self, arguments: Arguments) -> bool:
        """Some models do not hand `output_attentions` on, and only record what their attention returns."""
        by_config = "config" in vars(self) and unrouted_config(self).output_attentions
        if by_config or "output_attentions" in arguments:
            return bool(by_config or arguments["output_attentions"])
        if torch.compiler.is_compiling() or backward_pass_id() < 0:  # a recomputation does as the first run did
            self._is_recorded = "attentions" in captured_outputs()
        return self._is_recorded


def implementation_of(module: nn.Module) -> str:
    """The attention that the model is set to. A module without a config knows only its own eager code."""
    return attention_implementation(unrouted_config(module)) if "config" in vars(module) else "eager"


def is_causal_call(module: nn.Module, arguments: Arguments) -> bool:
    """Whether SDPA would be causal if it were given no mask."""
    is_causal = arguments.get("is_causal")
    return bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)


class FusedAttention(FusedSoftmax):
    """Mixin that replaces the whole `forward` of an attention module which was seen to compute `formula`."""

    formula: AttentionFormula  # its paths start at this module
    causal_rule: "CausalRule"  # only if the formula has an `own_window`

    def keep(self, derived: Derived[AttentionFormula]) -> None:
        super().keep(derived)
        if derived.formula.own_window is not None:
            self.causal_rule = CausalRule(self, derived.formula.own_window)

    def forward(self, *args: Any, for_block: bool = False, **kwargs: Any) -> tuple[Any, ...]:
        """hidden_states: (batch, length, hidden_size) -> an output of that shape, and the weights or None.

        With `for_block`, only a fused block and transformers' recording of outputs see the result. The output may then
        be a `BranchOutput`, and the weights are built only if they are asked for.
        """
        arguments = dict(zip(self.argument_names, args, strict=False), **kwargs)
        if not self.takes_call(arguments):
            return super().forward(*args, **kwargs)

        x = arguments[self.argument_names[0]]
        formula = self.formula
        qkv = concatenated_outputs([child(self, path) for path in formula.inputs], x)
        query_heads = 2 * formula.heads if formula.has_gate_in_queries else formula.heads
        if qkv.shape[-1] != (query_heads + 2 * formula.kv_heads) * formula.head_dim:
            native.warn_of_fallback("attention has had its number of heads changed since fuse()")
            return super().forward(*args, **kwargs)
        qkv, gate = without_gate(qkv, formula)
        q, k, v = self._heads(qkv, arguments.get("position_embeddings"))
        if formula.position_scale is not None:
            q = formula.position_scale.applied(q, arguments["position_ids"])
        mask = self.attention_mask(arguments)
        dropout_p = dropout_rate(self, formula.dropout)
        causal_if_unmasked = self.implementation() == "sdpa" and not mask.is_causal and is_causal_call(self, arguments)
        backend = self.backend_for(arguments, for_block)
        k, v = self.update_cache(k, v, arguments, kwargs)
        attended, weights = attention_entry.attend(
            self, q, k, v, mask, self.score_scale(), dropout_p, backend, causal_if_unmasked
        )
        output = self._project_output(attended.flatten(2), x, gate)
        return output if for_block and not is_output_watched(self) else output.compute(), weights

    def change_since_fusing(self) -> str | None:
        if self.formula.is_only_eager and self.implementation() == "sdpa":
            return "has been set to sdpa since fuse()"
        if self.formula.own_window is not None and not self.causal_rule.holds_in(self):
            return "has had its causal mask changed since fuse()"
        return super().change_since_fusing()

    def update_cache(self, k: Tensor, v: Tensor, arguments: Arguments, kwargs: Arguments) -> tuple[Tensor, Tensor]:
        """Adds the new keys and values to any cache, and returns them all: (batch, kv_heads, keys, head_dim)."""
        cache = cache_in(arguments)
        if cache is None:
            return k, v
        if isinstance(cache, EncoderDecoderCache):
            cache = cache.self_attention_cache
        return cache.update(k, v, cache_layer_of(self, self.formula), kwargs=kwargs)

    def attention_mask(self, arguments: Arguments) -> AttentionMask:
        """The call's mask, with what the module adds: a causal window of its own, a soft cap and sinks."""
        formula = self.formula
        return AttentionMask(
            arguments.get("attention_mask"),
            is_causal=formula.own_window is not None,
            window=formula.own_window or 0,
            softcap=value_of(self, formula.softcap),
            sinks=None if formula.sinks is None else member(self, formula.sinks),
        )

    def score_scale(self) -> float:
        """The factor of `q @ k.T`."""
        return value_of(self, self.formula.scale) * value_of(self, self.formula.query_scale, 1.0)

    def obstacle(self, arguments: Mapping[str, Any]) -> str | None:
        rotary = self.formula.rotary
        if rotary is not None and not rotary.is_optional and arguments.get("position_embeddings") is None:
            return "is given no position_embeddings"
        return super().obstacle(arguments)

    def _heads(self, qkv: Tensor, tables: tuple[Tensor, Tensor] | None) -> tuple[Tensor, Tensor, Tensor]:
        """The queries, keys and values, after their norms and RoPE. Each is (batch, its heads, length, head_dim)."""
        formula = self.formula
        if clip := value_of(self, formula.clip):
            qkv = qkv.clamp(-clip, clip)
        qkv = unpacked(qkv, formula)
        norm = formula.qk_norm
        if norm is None or norm.is_after_rotary:
            qkv = self._rotated(qkv, tables, formula.heads + formula.kv_heads)
        q, k, v = split_qkv(qkv, formula.kv_heads)
        if norm is None:
            return q, k, v

        q, k = normalized_heads(self, norm, q.transpose(1, 2), k.transpose(1, 2))
        if not norm.is_after_rotary:
            q = self._rotated(q, tables, formula.heads)
            k = self._rotated(k, tables, formula.kv_heads)
        return q.transpose(1, 2), k.transpose(1, 2), v

    def _rotated(self, x: Tensor, tables: tuple[Tensor, Tensor] | None, heads: int) -> Tensor:
        """RoPE on the first `heads` of x: (batch, length, all heads, head_dim)."""
        rotary = self.formula.rotary
        if rotary is None or tables is None:
            return x
        return apply_rope(x, *rope_tables(rotary, tables), heads, rotary.is_interleaved)

    def _project_output(self, attended: Tensor, x: Tensor, gate: Tensor | None) -> BranchOutput:
        """(batch, length, heads * head_dim) -> (batch, length, hidden_size)."""
        formula = self.formula
        if formula.gate is not None:
            gate = concatenated_outputs([child(self, formula.gate)], x)
        if gate is not None:
            attended = attended * gate.sigmoid()
        if formula.inner_norm is not None:
            attended = child(self, formula.inner_norm)(attended)
        p = dropout_rate(self, formula.output_dropout)
        if formula.out is None:
            return BranchOutput(attended, None, p)
        return BranchOutput(*last_projection(child(self, formula.out), attended), p)


class CausalRule:
    """The buffer in which an attention module keeps its own causal mask. A formula has only that mask's window."""

    def __init__(self, module: nn.Module, window: int) -> None:
        self._name = next(name for name, one in module.named_buffers(recurse=False) if not one.is_floating_point())
        self._window = window
        self._buffer = getattr(module, self._name)
        self._writes = _writes_to(self._buffer)
        self._holds = True

    def holds_in(self, module: nn.Module) -> bool:
        """Whether the buffer still has that window. Its values are read only after it was replaced or written to."""
        if torch.compiler.is_compiling():
            return self._holds
        buffer = getattr(module, self._name)
        if buffer is not self._buffer or _writes_to(buffer) != self._writes:
            self._holds = window_of(buffer) == self._window
            self._buffer = buffer
            self._writes = _writes_to(buffer)
        return self._holds


def _writes_to(buffer: Tensor) -> int:
    return count_of_writes(buffer) if buffer.is_cpu else 0  # DDP rewrites buffers in each step, and a GPU would wait


def window_of(buffer: Tensor) -> int | None:
    """The most keys that a square causal mask shows to a query, or 0 for all earlier. None for any other tensor."""
    rule = buffer.squeeze()
    if rule.dtype != torch.bool or rule.ndim != 2:
        return None
    window = int(rule[-1].sum()) % len(rule)
    return window if torch.equal(rule, causal_band(len(rule), len(rule), window, rule.device)) else None
