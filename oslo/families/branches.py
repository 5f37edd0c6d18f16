"""Finds the attention, MLPs and experts in a block, from its module tree and transformers' tensor plan.

A module counts as a branch if its layers have one of the usual sets of names, their shapes fit together, and it has no
other parameter that might mix its heads or features.
"""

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
_PER_HEAD_PARAMETERS = ("sinks", "relative_attention_bias.weight")  # their last dimension runs over query heads


def branches_of(block: nn.Module, family: Family, tp_plan: Mapping[str, str]) -> list[Branch]:
    """The branches that the family describes, and then those that are found in the rest of the block.

    The block remembers the answer, since a pass changes the shapes that the branches are found by.

    Args:
        block: one transformer layer.
        family: the model's description.
        tp_plan: the config's `base_model_tp_plan`, such as `{"layers.*.mlp.up_proj": "colwise"}`.
    """
    description = (family.attention, family.mlp, family.by_layer)
    if vars(block).get("_described_as") != description:
        vars(block).update(_branches=_find_branches(block, family, tp_plan), _described_as=description)
    return vars(block)["_branches"]


def _find_branches(block: nn.Module, family: Family, tp_plan: Mapping[str, str]) -> list[Branch]:
    branches: list[Branch] = [written for written in (family.attention, family.mlp) if written]
    taken_paths = [*family.by_layer, *(branch.path for branch in branches)]
    for path, module in block.named_modules():
        if any(f"{path}.".startswith(f"{taken}.") for taken in taken_paths):
            continue
        branch = _as_experts(module, path) or _as_attention(module, path) or _as_mlp(module, path, tp_plan)
        if branch is None:
            continue
        branches.append(branch)
        if path:  # a block that holds a branch's layers itself, as OPT's does, may hold other branches too
            taken_paths.append(path)
    return branches


def _has_linear(module: nn.Module, path: str) -> bool:
    """Whether the module has, at that path, a linear layer of torch's or transformers' own."""
    layer: Any = module
    for name in path.split("."):
        layer = dict(layer.named_children()).get(name)
        if layer is None:
            return False
    if not is_linear(layer):
        return False
    is_known_class = original_classes(type(layer))[0].__module__.startswith(("torch.", "transformers."))
    return is_known_class and layer.weight.ndim == 2  # ZeRO 3 leaves it flat and empty


def _out_features(module: nn.Module, path: str) -> int:
    return matrix(module.get_submodule(path)).shape[0]


def _in_features(module: nn.Module, path: str) -> int:
    return matrix(module.get_submodule(path)).shape[1]


def _parameters_outside(module: nn.Module, layers: tuple[str, ...]) -> Iterator[tuple[str, nn.Parameter]]:
    """The module's named parameters, but for those of the given layers."""
    for name, parameter in module.named_parameters():
        if name.rpartition(".")[0] not in layers:
            yield name, parameter


def _as_experts(module: nn.Module, path: str) -> Experts | None:
    """Describes the module if it is a stack of experts whose parameters are all (num_experts, ...)."""
    if not is_expert_stack(module):
        return None
    if all(parameter.ndim > 1 and len(parameter) == module.num_experts for parameter in module.parameters()):
        return Experts(path)
    return None


def _as_attention(module: nn.Module, path: str) -> Attention | None:
    """Describes the module if it is attention that can be split by heads."""
    qkv = _find_qkv(module)
    out = next((name for name in _ATTENTION_OUT if _has_linear(module, name)), None)
    if qkv is None or out is None:
        return None
    attention = Attention(path, qkv, out)
    head_counts = attention.count_heads(module)
    if head_counts is None:
        return None
    return _with_other_parameters(attention, module, *head_counts)


def _find_qkv(module: nn.Module) -> Packed | tuple[str, str, str] | None:
    for names in _SEPARATE_QKV:
        if all(_has_linear(module, name) for name in names):
            return names
    for packed in _PACKED_QKV:
        if _has_linear(module, packed.path):
            return packed
    return None


def _with_other_parameters(attention: Attention, module: nn.Module, heads: int, kv_heads: int) -> Attention | None:
    """Adds the module's gates, per-head parameters and QK norms to the description.

    Returns None if it has a parameter of any other kind, which might mix the heads.
    """
    hidden_size = _in_features(module, attention.input_layers[0])
    context_size = _in_features(module, attention.out)  # the outputs of all heads, side by side
    if isinstance(attention.qkv, Packed):
        head_dim = context_size // heads
    else:
        head_dim = _out_features(module, attention.qkv[1]) // kv_heads
    gate_shapes = ((heads, hidden_size), (context_size, hidden_size))
    wide_norm_shapes = {"q": (heads * head_dim,), "k": (kv_heads * head_dim,)}

    holder = attention.holder(module)
    holder_parameters = set(holder.parameters())
    for name, parameter in _parameters_outside(module, (*attention.columns, attention.out)):
        owner = name.rpartition(".")[0]
        shape = tuple(parameter.shape)
        is_outside_heads = parameter not in holder_parameters
        is_gate_bias = owner in attention.gates
        # One norm that every head goes through. A norm further down may be one of a list, with one for each head.
        is_shared_norm = "norm" in owner and shape == (head_dim,) and module.get_submodule(owner) in holder.children()
        if is_outside_heads or is_gate_bias or is_shared_norm:
            continue

        qk_norm = re.fullmatch(r"(?P<side>q|k)\w*norm", owner)
        if owner.startswith(("g_", "gate")) and _has_linear(module, owner) and shape in gate_shapes:
            attention = replace(attention, gates=(*attention.gates, owner))
        elif name in _PER_HEAD_PARAMETERS and shape[-1] == heads:
            attention = replace(attention, per_head={**attention.per_head, name: len(shape) - 1})
        elif qk_norm and shape == wide_norm_shapes[qk_norm["side"]]:
            attention = replace(attention, wide_norms={**attention.wide_norms, owner: qk_norm["side"]})
        else:
            return None
    return attention


def _as_mlp(module: nn.Module, path: str, tp_plan: Mapping[str, str]) -> Mlp | None:
    """Describes the module if it is an MLP that can be split by features."""
    for mlp in (*_MLPS, _mlp_in_plan(tp_plan, path)):
        if mlp is None or not _has_layers_of(mlp, module):
            continue
        if not path:  # the module is the block, whose other parameters and `forward` are no part of the MLP
            return mlp
        other_parameters = _parameters_outside(module, (*mlp.columns, mlp.down))
        if all(parameter.numel() <= 1 for _, parameter in other_parameters):  # an activation may have scalars
            return with_formula(replace(mlp, path=path), module)
    return None


def _has_layers_of(mlp: Mlp, module: nn.Module) -> bool:
    """Whether the module has the MLP's layers, and they agree on the intermediate size."""
    if not all(_has_linear(module, name) for name in (*mlp.columns, mlp.down)):
        return False
    intermediate_size = _in_features(module, mlp.down)
    column_size = 2 * intermediate_size if mlp.is_packed else intermediate_size
    return all(_out_features(module, name) == column_size for name in mlp.columns)


def _mlp_in_plan(tp_plan: Mapping[str, str], path: str) -> Mlp | None:
    """The MLP that transformers' plan implies, if it gives the module one row layer and one or two column layers."""
    styles = {}
    for pattern, style in tp_plan.items():
        if match := re.search(rf"\*\.{re.escape(path)}\.(?P<child>\w+)$", pattern):
            styles[match["child"]] = style
    columns = [child for child, style in styles.items() if style == "colwise"]
    rows = [child for child, style in styles.items() if style == "rowwise"]
    if len(rows) == 1 and len(columns) == 1:
        return Mlp("", up=columns[0], down=rows[0])
    if len(rows) == 1 and len(columns) == 2:
        return Mlp("", gate=columns[0], up=columns[1], down=rows[0])
    return None
