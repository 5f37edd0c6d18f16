"""Reads the forms of attention. Each function gives the body, and what it keeps in a cache."""

from typing import Any

from torch import nn

from oslo.decoding import layout
from oslo.decoding.reading.layers import (
    LayerReader,
    Unsupported,
    fused_module,
    norm_at,
    read_norm,
    refuse_dropout,
    tensor_at,
)
from oslo.decoding.uses import KeyUse
from oslo.families.description import Packed, packed_heads
from oslo.families.formula import MixerFormula, cache_layer_of, value_of
from oslo.mixers.attention.formula import Angles, AttentionFormula, NormInput, Rotary
from oslo.mixers.latent_attention import LatentFormula
from oslo.mixers.normed_attention import NormedFormula


def read_attention(
    layers: LayerReader, block: nn.Module, formula: AttentionFormula
) -> tuple[layout.NativeAttention, KeyUse]:
    module = fused_module(block, formula)
    refuse_dropout(block, formula.dropout, formula.output_dropout)
    heads, kv_heads, head_dim, qk_norm = formula.heads, formula.kv_heads, formula.head_dim, formula.qk_norm
    places, gates = _places(heads, kv_heads, formula.has_gate_in_queries)
    if isinstance(formula.qkv, Packed):
        places = list(map(packed_heads(formula.qkv, heads, kv_heads).index, packed_heads(Packed(""), heads, kv_heads)))
    if formula.gate is not None:
        gates = list(range(len(places), len(places) + heads))
    *inputs, out = layers.linears(block, [*formula.inputs, formula.gate, formula.out])
    body = layout.NativeAttention(
        inputs=inputs,
        out=out,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        places=places,
        gates=gates,
        scale=value_of(block, formula.scale, 1.0) * value_of(block, formula.query_scale, 1.0),
        clip=value_of(block, formula.clip),
        softcap=value_of(block, formula.softcap),
        query_norm=norm_at(block, qk_norm.query) if qk_norm else None,
        key_norm=norm_at(block, qk_norm.key) if qk_norm else None,
        inner_norm=norm_at(block, formula.inner_norm),
        norms_all_heads=qk_norm is not None and qk_norm.input is NormInput.ALL_HEADS,
        norms_after_rotary=qk_norm is not None and qk_norm.is_after_rotary,
        rotary=_rotary(formula.rotary),
        sinks=tensor_at(block, formula.sinks),
    )
    return body, KeyUse(
        module, layer_in_cache(block, formula), kv_heads, head_dim, head_dim, window=formula.own_window or 0
    )


def read_normed_attention(
    layers: LayerReader, block: nn.Module, formula: NormedFormula
) -> tuple[layout.NativeAttention, KeyUse]:
    module: Any = fused_module(block, formula)
    refuse_dropout(block, formula.dropout)
    *inputs, out = layers.linears(block, [*formula.qkv, formula.out])
    head_dim, has_keys = module.head_dim, len(inputs) > 1
    heads = out.weight.shape[1] // head_dim
    kv_heads = heads // module.num_key_value_groups
    places, gates = _places(heads, kv_heads, formula.has_gate)
    queries, keys = places[:heads], places[heads : heads + kv_heads]
    body = layout.NativeAttention(
        inputs=inputs,
        out=out,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        places=(queries, queries + 2 * keys, places)[
            len(inputs) - 1
        ],  # with two layers, the keys' gives the values too
        gates=gates,
        scale=value_of(block, formula.scale),
        query_norm=read_norm(module.q_norm),
        key_norm=read_norm(module.k_norm) if has_keys else None,
        value_norm=read_norm(module.v_norm) if has_keys and formula.has_value_norm else None,
        rotary=_rotary(formula.rotary),
    )
    layer = layer_in_cache(block, formula) if has_keys else None
    shared_as = module.layer_type if formula.leaves_keys or not has_keys else None
    return body, KeyUse(module, layer, kv_heads, head_dim, head_dim, shared_as=shared_as)


def read_latent_attention(
    layers: LayerReader, block: nn.Module, formula: LatentFormula
) -> tuple[layout.NativeLatentAttention, KeyUse]:
    module: Any = fused_module(block, formula)
    refuse_dropout(block, formula.dropout)
    *inputs, out = layers.linears(block, [*formula.first_layers, formula.out])
    has_query_latent = getattr(module, "q_a_proj", None) is not None
    body = layout.NativeLatentAttention(
        inputs=inputs,
        query_norm=read_norm(module.q_a_layernorm) if has_query_latent else None,
        query_up=layers.linear(module.q_b_proj) if has_query_latent else None,
        latent_norm=read_norm(module.kv_a_layernorm),
        out=out,
        heads=out.weight.shape[1] // module.v_head_dim,
        own_dim=module.qk_nope_head_dim,
        shared_dim=module.qk_rope_head_dim,
        latent_dim=module.kv_lora_rank,
        value_dim=module.v_head_dim,
        scale=value_of(block, formula.scale),
        rotary=_rotary(formula.rotary),
        sorts_pairs=formula.sorts_pairs,
    )
    key_width = body.latent_dim + body.shared_dim
    return body, KeyUse(module, layer_in_cache(block, formula), 1, key_width, body.latent_dim, is_latent=True)


def layer_in_cache(block: nn.Module, formula: MixerFormula) -> int:
    layer = cache_layer_of(block, formula)
    if layer is None:
        raise Unsupported(f"{type(block).__name__} takes no cache")
    return layer


def _places(heads: int, kv_heads: int, has_gates: bool) -> tuple[list[int], list[int]]:
    """`places` and `gates`, for separate layers. The first may give each query head, and then that head's gate."""
    if not has_gates:
        return list(range(heads + 2 * kv_heads)), []
    return [*range(0, 2 * heads, 2), *range(2 * heads, 2 * (heads + kv_heads))], list(range(1, 2 * heads, 2))


def _rotary(formula: Rotary | None) -> layout.NativeRotary | None:
    if formula is None:
        return None
    columns_for_pair = 1 if formula.angles is Angles.ONCE else 2
    angle_step = 2 if formula.angles is Angles.IN_PAIRS else 1
    flags = formula.is_interleaved, formula.is_reversed, formula.is_optional
    return layout.NativeRotary(columns_for_pair, angle_step, *flags)
