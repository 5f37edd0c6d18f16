"""Finds attention that can be split by head, from its module tree.

Its layers must have one of the usual sets of names, their shapes must fit together, and it may have no other parameter
that might mix its heads.
"""

import re
from dataclasses import replace

from torch import nn

from oslo.families.description import Attention, Packed, qkv_layers
from oslo.families.layers import has_linear, in_features, out_features, parameters_outside
from oslo.mixers.attention.derivation import head_dim_of

# The names that transformers' families give their layers. In each table the first entry that fits is taken.
_SEPARATE_QKV = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("q", "k", "v"),
    ("q_lin", "k_lin", "v_lin"),
    ("self.query", "self.key", "self.value"),
)
_PACKED_QKV = (Packed("query_key_value", has_part_per_key_head=True), Packed("qkv_proj"))
_ATTENTION_OUT = ("o_proj", "out_proj", "dense", "o", "c_proj", "out_lin", "output.dense")
_PER_HEAD_PARAMETERS = ("sinks", "relative_attention_bias.weight")  # their last dimension runs over query heads


def by_names(module: nn.Module, path: str, besides: str | None = None) -> Attention | None:
    """The description that a family would give the module, or None if it is no such attention.

    `besides` is a child that is known not to mix the heads.
    """
    forms: list[Packed | tuple[str, str, str]] = [*_SEPARATE_QKV, *_PACKED_QKV]
    qkv = next((form for form in forms if all(has_linear(module, name) for name in qkv_layers(form))), None)
    out = output_layer(module)
    if qkv is None or out is None:
        return None
    attention = Attention(path, qkv, out)
    head_counts = count_heads(attention, module)
    return head_counts and _with_other_parameters(attention, module, *head_counts, besides)


def output_layer(module: nn.Module) -> str | None:
    return next((name for name in _ATTENTION_OUT if has_linear(module, name)), None)


def count_heads(attention: Attention, module: nn.Module) -> tuple[int, int] | None:
    """The query heads and the KV heads, from the layers' shapes. None if those do not come to whole heads."""
    head_dim = head_dim_of(_holder(attention, module))
    widths = [out_features(module, path) for path in qkv_layers(attention.qkv)]
    context_size = in_features(module, attention.out)  # the outputs of all heads, side by side
    if head_dim is None:
        return None
    if isinstance(attention.qkv, Packed):
        heads = context_size / head_dim
        kv_heads = (widths[0] - context_size) / (2 * head_dim)
    else:
        # A value head may have another size than a key head.
        _, key_features, value_features = widths
        kv_heads = key_features / head_dim
        heads = kv_heads * context_size / value_features
    if kv_heads < 1 or kv_heads % 1 != 0 or heads % kv_heads != 0:
        return None
    if not isinstance(attention.qkv, Packed) and widths[0] % heads != 0:
        return None
    return int(heads), int(kv_heads)


def _holder(attention: Attention, module: nn.Module) -> nn.Module:
    """The module that calls the input layers, and has the head counts and head_dim as attributes."""
    return module.get_submodule(qkv_layers(attention.qkv)[0].rpartition(".")[0])


def _with_other_parameters(
    attention: Attention, module: nn.Module, heads: int, kv_heads: int, besides: str | None
) -> Attention | None:
    """Adds the module's gates, per-head parameters and QK norms to the description.

    Returns None if it has a parameter of any other kind, which might mix the heads.
    """
    hidden_size = in_features(module, qkv_layers(attention.qkv)[0])
    context_size = in_features(module, attention.out)  # the outputs of all heads, side by side
    if isinstance(attention.qkv, Packed):
        head_dim = context_size // heads
    else:
        head_dim = out_features(module, attention.qkv[1]) // kv_heads
    gate_shapes = ((heads, hidden_size), (context_size, hidden_size))
    wide_norm_shapes = {"q": (heads * head_dim,), "k": (kv_heads * head_dim,)}

    holder = _holder(attention, module)
    holder_parameters = set(holder.parameters())
    for name, parameter in parameters_outside(module, (*qkv_layers(attention.qkv), attention.out)):
        owner = name.rpartition(".")[0]
        shape = tuple(parameter.shape)
        is_outside_heads = parameter not in holder_parameters or name.partition(".")[0] == besides
        is_gate_bias = owner in attention.gates
        # One norm that every head goes through. A norm further down may be one of a list, with one for each head.
        is_shared_norm = "norm" in owner and shape == (head_dim,) and module.get_submodule(owner) in holder.children()
        if is_outside_heads or is_gate_bias or is_shared_norm:
            continue

        qk_norm = re.fullmatch(r"(?P<side>q|k)\w*norm", owner)
        if owner.startswith(("g_", "gate")) and has_linear(module, owner) and shape in gate_shapes:
            attention = replace(attention, gates=(*attention.gates, owner))
        elif name in _PER_HEAD_PARAMETERS and shape[-1] == heads:
            attention = replace(attention, per_head={**attention.per_head, name: len(shape) - 1})
        elif qk_norm and shape == wide_norm_shapes[qk_norm["side"]]:
            attention = replace(attention, wide_norms={**attention.wide_norms, owner: qk_norm["side"]})
        else:
            return None
    return attention
