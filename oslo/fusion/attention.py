"""The fused attention: one product for queries, keys and values, one rotary kernel, and no score matrix."""

from typing import Any

from torch import Tensor
from transformers import EncoderDecoderCache

from oslo.compat.linear import finished, is_plain_linear, matrix
from oslo.compat.torch_private import child
from oslo.compat.transformers_private import attention_implementation
from oslo.families.description import Attention, Core
from oslo.fusion.base import dropout_rate, side_by_side
from oslo.fusion.residual import FusedBranch
from oslo.kernels import native
from oslo.kernels.attention import attention, attention_with_weights, unpack_heads
from oslo.kernels.linear import linear
from oslo.kernels.rotary import rotate
from oslo.kernels.softmax import Visibility


class FusedAttention(FusedBranch):
    parts: Attention
    argument_names: tuple[str, ...]  # of the module's own `forward`
    config: Any

    @property
    def core(self) -> Core:
        assert self.parts.core is not None
        return self.parts.core

    def forward(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        given = {**dict(zip(self.argument_names, args, strict=False)), **kwargs}
        implementation, p = attention_implementation(self.config), self._weight_dropout()
        if implementation not in ("sdpa", "eager"):
            native.warn_of_fallback(f"attention is left to {implementation}, which the model was told to use")
            return super().forward(*args, **kwargs)
        if p is None or given.get("encoder_hidden_states") is not None:
            native.warn_of_fallback("attention is given an encoder's states, or its dropout is wrapped or hooked")
            return super().forward(*args, **kwargs)

        core = self.core
        q, k, v = self._project(given["hidden_states"], self.tables(given))
        k, v = self.with_cached(k, v, given, kwargs)

        visibility = Visibility(given.get("attention_mask"))
        if core.window is not None:
            visibility = Visibility(visibility.mask, True, core.window(self))
        elif visibility.mask is None and q.shape[2] > 1 and implementation == "sdpa" and self._is_causal(given):
            # transformers leaves the mask out only if the queries start at the first key. A static cache has more.
            visibility, k, v = Visibility(None, True), k[:, :, : q.shape[2]], v[:, :, : q.shape[2]]

        scale = self.score_scale()
        if implementation == "eager" and (given.get("output_attentions") or not self.handover.is_open):
            mixed, weights = attention_with_weights(q, k, v, scale, visibility, p)  # someone may read them
        else:
            mixed, weights = attention(q, k, v, scale, visibility, p), None

        out, mixed = child(self, self.parts.out), mixed.flatten(2)
        if not is_plain_linear(out):
            return self.end(out(mixed), None, self.parts.dropout), weights
        return self.end(finished(out, linear(mixed, [matrix(out)])), out.bias, self.parts.dropout), weights

    def with_cached(self, k: Tensor, v: Tensor, given: dict[str, Any], kwargs: dict[str, Any]) -> tuple[Tensor, Tensor]:
        for name in ("cache", "past_key_values", "layer_past"):
            if (cache := given.get(name)) is not None:
                cache = cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache
                return cache.update(k, v, getattr(self, self.core.cache_layer), kwargs=kwargs)
        return k, v

    def tables(self, given: dict[str, Any]) -> tuple[Tensor, ...]:
        """The cosines and the sines, if queries and keys are turned."""
        if (rotary := self.core.rotary) is None:
            return ()
        return given["position_embeddings"][:: -1 if rotary.has_sin_first else 1]

    def score_scale(self) -> float:
        return float(getattr(self, self.core.scale)) if self.core.scale else 1.0

    def key_heads_among(self, heads: int) -> int:
        """From the module and not from its layers, which may be wrapped, or partitioned by ZeRO."""
        grouping = self.core.queries_per_key
        return heads // (2 + (getattr(self, grouping) if grouping else 1))

    def _weight_dropout(self) -> float | None:
        dropout = getattr(self, self.core.dropout)
        if isinstance(dropout, float | int):
            return float(dropout) if self.training else 0.0
        return dropout_rate(dropout)

    def _is_causal(self, given: dict[str, Any]) -> bool:
        return bool(self.is_causal if given.get("is_causal") is None else given["is_causal"])

    def _project(self, x: Tensor, tables: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """x: (batch, length, width) -> queries, keys and values, each (batch, its heads, length, head width)."""
        core = self.core
        packed = side_by_side([child(self, path) for path in self.parts.input_layers], x)
        width = getattr(self, core.head_width)
        heads = packed.shape[2] // width
        key_heads = self.key_heads_among(heads)
        packed = packed.reshape(*packed.shape[:2], heads, width)
        if core.rotary is not None:
            is_interleaved = core.rotary.is_interleaved
            cos, sin = tables if is_interleaved else (table[..., : table.shape[-1] // 2] for table in tables)
            packed = rotate(packed, cos, sin, heads - key_heads, is_interleaved)
        return unpack_heads(packed, key_heads)
