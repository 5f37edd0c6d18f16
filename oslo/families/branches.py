"""Finds the attention, MLPs and experts in a block, from its module tree and transformers' tensor plan."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from oslo.compat.linear import is_linear, matrix
from oslo.compat.mixins import original_classes
from oslo.compat.transformers_private import is_expert_stack
from oslo.families.description import Attention, Branch, Experts, Family, Mlp, Packed
from oslo.families.probes import with_formula

_SEPARATE = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("q", "k", "v"),
    ("q_lin", "k_lin", "v_lin"),
    ("self.query", "self.key", "self.value"),
)
_PACKED = (Packed("query_key_value", has_part_per_key_head=True), Packed("qkv_proj"))
_OUT = ("o_proj", "out_proj", "dense", "o", "c_proj", "out_lin", "output.dense")
_MLPS = (
    Mlp("", gate="gate_proj", up="up_proj", down="down_proj"),
    Mlp("", gate="w1", up="w3", down="w2"),
    Mlp("", gate="wi_0", up="wi_1", down="wo"),
    Mlp("", up="gate_up_proj", down="down_proj", is_packed=True),
    Mlp("", up="input_linear", down="output_linear", is_packed=True),
    Mlp("", up="up_proj", down="down_proj"),
    Mlp("", up="dense_h_to_4h", down="dense_4h_to_h"),
    Mlp("", up="fc_in", down="fc_out"),
    Mlp("", up="c_fc", down="c_proj"),
    Mlp("", up="wi", down="wo"),
    Mlp("", up="fc1", down="fc2"),
    Mlp("", up="intermediate.dense", down="output.dense"),
)


def branches_of(block: nn.Module, family: Family, plan: Mapping[str, str]) -> list[Branch]:
    """The block remembers them, since a pass changes the shapes that they are found by."""
    description = family.attention, family.mlp, family.by_layer
    if vars(block).get("_described_as") != description:
        found: list[Branch] = [written for written in (family.attention, family.mlp) if written]
        taken = [*family.by_layer, *(branch.path for branch in found)]
        for path, module in block.named_modules():
            if not any(f"{path}.".startswith(f"{other}.") for other in taken):
                styles = _planned(plan, path)
                new = _experts(module, path) or _attention(module, path) or _mlp(module, path, styles)
                found += [new] if new else []
                taken += [path] if new and path else []
        vars(block).update(_branches=found, _described_as=description)
    return vars(block)["_branches"]


def _planned(plan: Mapping[str, str], path: str) -> dict[str, str]:
    """transformers' style for each child of the module."""
    matches = ((re.search(rf"\*\.{re.escape(path)}\.(\w+)$", key), style) for key, style in plan.items())
    return {match[1]: style for match, style in matches if match}


def _layer(module: nn.Module, path: str) -> Any:
    """None unless it is a linear layer of torch's or transformers' own."""
    layer: Any = module
    for name in path.split("."):
        layer = dict(layer.named_children()).get(name) if layer is not None else None
    is_known = is_linear(layer) and original_classes(type(layer))[0].__module__.startswith(("torch.", "transformers."))
    return layer if is_known and layer.weight.ndim == 2 else None  # ZeRO 3 leaves it flat and empty


def _other_parameters(module: nn.Module, layers: tuple[str, ...]) -> Iterator[tuple[str, nn.Parameter]]:
    return ((name, value) for name, value in module.named_parameters() if name.rpartition(".")[0] not in layers)


def _experts(module: Any, path: str) -> Experts | None:
    is_stack = is_expert_stack(module) and all(p.ndim > 1 and len(p) == module.num_experts for p in module.parameters())
    return Experts(path) if is_stack else None


def _attention(module: nn.Module, path: str) -> Attention | None:
    separate = (names for names in _SEPARATE if all(_layer(module, name) for name in names))
    qkv = next(separate, None) or next((packed for packed in _PACKED if _layer(module, packed.path)), None)
    out = next((name for name in _OUT if _layer(module, name)), None)
    if qkv is None or out is None:
        return None
    attention = Attention(path, qkv, out)
    counts = attention.count_heads(module)
    return _with_other_parameters(attention, module, *counts) if counts else None


def _with_other_parameters(attention: Attention, module: nn.Module, heads: int, key_heads: int) -> Attention | None:
    """None if it has one that might mix the heads."""
    inputs = [matrix(_layer(module, name)).shape for name in attention.input_layers]
    mixed = matrix(_layer(module, attention.out)).shape[1]
    width = mixed // heads if len(inputs) == 1 else inputs[1][0] // key_heads
    holder = attention.holder(module)
    held = {*holder.parameters()}
    for name, parameter in _other_parameters(module, (*attention.columns, attention.out)):
        owner, shape = name.rpartition(".")[0], tuple(parameter.shape)
        layer, side = _layer(module, owner), re.fullmatch(r"(q|k)\w*norm", owner)
        # A norm further down may be one of a list, with one for each head.
        is_shared_norm = "norm" in owner and shape == (width,) and module.get_submodule(owner) in holder.children()
        if parameter not in held or owner in attention.gates or is_shared_norm:
            continue  # outside the heads, or the same for each
        if layer and re.match("g_|gate", owner) and shape in ((heads, inputs[0][1]), (mixed, inputs[0][1])):
            attention = replace(attention, gates=(*attention.gates, owner))
        elif name in ("sinks", "relative_attention_bias.weight") and shape[-1] == heads:
            attention = replace(attention, per_head={**attention.per_head, name: len(shape) - 1})
        elif side and shape == (width * (heads if side[1] == "q" else key_heads),):
            attention = replace(attention, wide_norms={**attention.wide_norms, owner: side[1]})
        else:
            return None
    return attention


def _mlp(module: nn.Module, path: str, styles: dict[str, str]) -> Mlp | None:
    columns, rows = ([name for name in styles if styles[name] == style] for style in ("colwise", "rowwise"))
    planned = (
        [Mlp("", columns[-1], rows[0], gate=[None, *columns][-2])] if len(rows) == 1 and 0 < len(columns) < 3 else []
    )
    for mlp in (*_MLPS, *planned):
        if not all(_layer(module, name) for name in (*mlp.columns, mlp.down)):
            continue
        inner = matrix(_layer(module, mlp.down)).shape[1] * (1 + mlp.is_packed)
        # A block has parameters that are no part of its MLP. An activation may have scalars.
        others = [p for _, p in _other_parameters(module, (*mlp.columns, mlp.down)) if p.numel() > 1] if path else []
        if not others and all(len(matrix(_layer(module, name))) == inner for name in mlp.columns):
            return with_formula(replace(mlp, path=path), module) if path else mlp
    return None
