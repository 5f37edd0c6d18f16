"""The fused attention: one output for queries, keys and values, one RoPE kernel, and no score matrix."""

from typing import Any

from torch import Tensor
from transformers import EncoderDecoderCache

from oslo.compat.linear import finished, is_plain_linear, matrix
from oslo.compat.torch_private import child
from oslo.compat.transformers_private import attention_implementation
from oslo.families.description import Attention, Core
from oslo.fusion.base import concatenated_outputs, dropout_rate
from oslo.fusion.residual import DeferredOutput, FusedBranch
from oslo.kernels import attention_entry, native, paged_attention
from oslo.kernels.attention import split_qkv
from oslo.kernels.attention_interface import unrouted_config
from oslo.kernels.attention_mask import AttentionMask
from oslo.kernels.linear import linear
from oslo.kernels.rotary import apply_rope

Arguments = dict[str, Any]  # of a call of transformers' `forward`, by name

_CACHE_ARGUMENTS = ("cache", "past_key_values", "layer_past")  # its names in different families


class FusedAttention(FusedBranch):
    """Mixin that replaces the whole `forward` of an attention module whose family gives it a `Core`."""

    parts: Attention
    core: Core
    argument_names: tuple[str, ...]  # of the module's own `forward`

    def forward(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """hidden_states: (batch, length, hidden_size) -> an output of that shape, and the weights or None."""
        arguments = dict(zip(self.argument_names, args, strict=False), **kwargs)
        implementation = attention_implementation(unrouted_config(self))
        if implementation not in ("sdpa", "eager"):
            native.warn_of_fallback(f"attention is left to {implementation}, which the model was told to use")
            return super().forward(*args, **kwargs)
        dropout_p = self._weight_dropout()
        if dropout_p is None or arguments.get("encoder_hidden_states") is not None:
            native.warn_of_fallback("attention is given an encoder's states, or its dropout is wrapped or hooked")
            return super().forward(*args, **kwargs)

        q, k, v = self._project_qkv(arguments)
        mask = self.attention_mask(arguments)
        causal_if_unmasked = implementation == "sdpa" and not mask.is_causal and self._is_causal(arguments)
        # Eager attention returns its weights, and a hook may read them without asking.
        needs_weights = implementation == "eager" and (
            arguments.get("output_attentions") or not self.is_seen_by_block_alone()
        )
        backend = attention_entry.weights_backend if needs_weights else attention_entry.fused_backend
        pages = None if needs_weights or dropout_p else self.cache_pages(q, k, v, arguments)
        if pages is None:
            k, v = self.update_cache(k, v, arguments, kwargs)
        else:
            backend = pages.backend
        attended, weights = attention_entry.attend(
            self, q, k, v, mask, self.score_scale(), dropout_p, backend, causal_if_unmasked
        )
        return self._project_output(attended.flatten(2)), weights

    def cache_pages(self, q: Tensor, k: Tensor, v: Tensor, arguments: Arguments) -> paged_attention.Pages | None:
        """This layer of the call's cache, if that is paged and the kernel can read it in place."""
        for name in _CACHE_ARGUMENTS:
            cache = arguments.get(name)
            if isinstance(cache, paged_attention.ReadableInPlace) and paged_attention.has_kernel(q):
                return cache.pages(k, v, getattr(self, self.core.cache_layer))
        return None

    def update_cache(self, k: Tensor, v: Tensor, arguments: Arguments, kwargs: Arguments) -> tuple[Tensor, Tensor]:
        """Adds the new keys and values to any cache, and returns them all: (batch, kv_heads, keys, head_dim)."""
        for name in _CACHE_ARGUMENTS:
            cache = arguments.get(name)
            if cache is not None:
                if isinstance(cache, EncoderDecoderCache):
                    cache = cache.self_attention_cache
                return cache.update(k, v, getattr(self, self.core.cache_layer), kwargs=kwargs)
        return k, v

    def attention_mask(self, arguments: Arguments) -> AttentionMask:
        """The call's mask, with the causal window that some modules apply by themselves, as GPT-Neo's does."""
        tensor = arguments.get("attention_mask")
        if self.core.window is None:
            return AttentionMask(tensor)
        return AttentionMask(tensor, True, self.core.window(self))

    def rope_tables(self, arguments: Arguments) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """RoPE's cosines and sines as the model made them, each (batch or 1, length, angles), or None without RoPE."""
        rotary = self.core.rotary
        if rotary is None:
            return None, None
        first, second = arguments["position_embeddings"]
        return (second, first) if rotary.has_sin_first else (first, second)

    def score_scale(self) -> float:
        """The factor of `q @ k.T`."""
        return float(getattr(self, self.core.scale)) if self.core.scale else 1.0

    def count_kv_heads(self, qkv_heads: int) -> int:
        """The number of KV heads, given that of query, key and value heads together.

        It is not read from the layers' shapes, since a layer may be wrapped, or partitioned by ZeRO.
        """
        attribute = self.core.queries_per_key
        queries_per_kv_head = getattr(self, attribute) if attribute else 1
        return qkv_heads // (queries_per_kv_head + 2)

    def _weight_dropout(self) -> float | None:
        """The dropout probability of the attention weights, or None if a dropout module has to be called."""
        dropout = getattr(self, self.core.dropout)
        if isinstance(dropout, float | int):
            return float(dropout) if self.training else 0.0
        return dropout_rate(dropout)

    def _is_causal(self, arguments: Arguments) -> bool:
        is_causal = arguments.get("is_causal")
        return bool(self.is_causal if is_causal is None else is_causal)

    def _project_qkv(self, arguments: Arguments) -> tuple[Tensor, Tensor, Tensor]:
        """The queries, keys and values, after RoPE. Each is (batch, its heads, length, head_dim)."""
        layers = [child(self, path) for path in self.parts.input_layers]
        qkv = concatenated_outputs(layers, arguments["hidden_states"])
        batch, length, features = qkv.shape
        head_dim = getattr(self, self.core.head_width)
        qkv_heads = features // head_dim
        kv_heads = self.count_kv_heads(qkv_heads)
        qkv = qkv.reshape(batch, length, qkv_heads, head_dim)

        cos, sin = self.rope_tables(arguments)
        if cos is not None and sin is not None:
            is_interleaved = self.core.rotary is not None and self.core.rotary.is_interleaved
            if not is_interleaved:  # the tables hold each angle twice
                pairs = cos.shape[-1] // 2
                cos, sin = cos[..., :pairs], sin[..., :pairs]
            qkv = apply_rope(qkv, cos, sin, qkv_heads - kv_heads, is_interleaved)
        return split_qkv(qkv, kv_heads)

    def _project_output(self, attended: Tensor) -> Tensor | DeferredOutput:
        """(batch, length, heads * head_dim) -> (batch, length, hidden_size)."""
        layer = child(self, self.parts.out)
        if not is_plain_linear(layer):
            return self.output(layer(attended), None, self.parts.dropout)
        product = finished(layer, linear(attended, [matrix(layer)]))  # a row-parallel layer all-reduces here
        return self.output(product, layer.bias, self.parts.dropout)
