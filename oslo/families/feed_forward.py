"""The bodies that treat each token alone: an MLP, a stack of experts, and the mixture that holds a stack."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from torch import nn

from oslo.compat import source
from oslo.compat.linear import is_linear
from oslo.compat.patches import patch_of
from oslo.compat.transformers_private import is_expert_stack
from oslo.distributed.axis import Axis
from oslo.distributed.shard import split_evenly
from oslo.families.anatomy import Anatomy
from oslo.families.answer import ask
from oslo.families.assumptions import Derived, argument_names
from oslo.families.block import Block, Body, Outputs, Share
from oslo.families.derivation.mixture import derive_experts
from oslo.families.derivation.mlp import derive_mlp, treats_tokens_alone
from oslo.families.derivation.recall import recall
from oslo.families.description import Mlp
from oslo.families.elementwise import keeps_features_apart
from oslo.families.formula import ExpertsFormula, MlpFormula
from oslo.families.layers import has_linear, in_features, out_features, parameters_outside
from oslo.families.own_experts import OwnExperts, experts_per_token, is_any_stack

# The names that transformers' families give their layers. The first entry that fits is taken.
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


@dataclass(frozen=True, kw_only=True)
class FeedForward(Body):
    """An MLP.

    Attributes:
        is_packed: its one column gives the gate's features, and then as many more.
        is_plain: it is known to treat each token alone, with no dropout before its last layer.
    """

    unit = "MLP features"

    is_packed: bool = False
    is_plain: bool = False

    @classmethod
    def find(cls, module: nn.Module, path: str, anatomy: Anatomy) -> Self | None:
        described = anatomy.family.mlp
        if described is not None and described.path == path:
            return cls._of(described, module, path)
        for mlp in (*_MLPS, _mlp_in_plan(anatomy.tensor_plan, path)):
            if mlp is None or not _has_layers_of(mlp, module):
                continue
            # An activation may have scalars. A block's other parameters are no part of the MLP that it holds.
            others = parameters_outside(module, (*_columns(mlp), mlp.down))
            if not path or all(parameter.numel() <= 1 for _, parameter in others):
                found = cls._of(mlp, module, path)
                return replace(found, count=0) if path and _mixes_features(module, found) else found
        has_experts = any(map(is_expert_stack, module.modules()))
        may_be_one = any(map(is_linear, module.children())) and len(argument_names(module)) == 1 and not has_experts
        return cls(path=path) if path and may_be_one else None

    @classmethod
    def _of(cls, mlp: Mlp, module: nn.Module, path: str) -> Self:
        count = ask(in_features, module, mlp.down).finding
        found = cls(path=path, count=count, columns=_columns(mlp), row=mlp.down, is_packed=mlp.is_packed)
        if not path:
            return found
        is_plain = mlp.activation is not None or _is_plain(module)
        return replace(
            found, is_plain=is_plain, has_one_input=is_plain or source.input_only_feeds(module, found.columns)
        )

    def divide(self, module: nn.Module, axis: Axis) -> Share:
        size = in_features(module, self.row)
        features = split_evenly(size, axis.size)[axis.rank]
        outputs = [features, range(size + features.start, size + features.stop)] if self.is_packed else [features]
        # Among a block's other modules, only the activation is between the MLP's layers.
        inside = [part for name, part in module.named_modules() if self.path or "act" in name]
        return Share(dict.fromkeys(self.columns, Outputs(outputs)), features, inside)

    def derive(self, holder: nn.Module) -> Derived[MlpFormula]:
        return derive_mlp(holder)


@dataclass(frozen=True, kw_only=True)
class Experts(Body):
    """transformers' stack of experts, which is called with (tokens, the chosen experts, their routing weights)."""

    unit = "experts"

    chosen: int  # by each token

    @classmethod
    def find(cls, module: Any, path: str, anatomy: Anatomy) -> Self | None:
        if not is_expert_stack(module):
            return None
        is_by_expert = all(one.ndim > 1 and len(one) == module.num_experts for one in module.parameters())
        return cls(path=path, count=module.num_experts if is_by_expert else 0, chosen=experts_per_token(anatomy))

    def derive(self, holder: nn.Module) -> Derived[ExpertsFormula]:
        return derive_experts(holder)


@dataclass(frozen=True, kw_only=True)
class Mixture(Body):
    """The module that holds a stack of experts, its router and any shared MLP. Its own `forward` always runs."""

    may_stay_whole = True

    @classmethod
    def find(cls, module: nn.Module, path: str, anatomy: Anatomy) -> Self | None:
        return cls(path=path) if path and any(map(is_any_stack, module.children())) else None


def uses_of_weights(block: Block) -> dict[nn.Parameter, float]:
    """For each of the block's parameters, the share of the whole one that a token meets: all, or its chosen experts."""
    uses = dict.fromkeys(block.module.parameters(), 1.0)
    for body in (branch.body for branch in block.walk()):
        if isinstance(body, Experts | OwnExperts) and body.count:
            uses |= dict.fromkeys(block.module_of(body).parameters(), body.chosen / body.count)
    return uses


def _is_plain(module: nn.Module) -> bool:
    """Whoever wrote it, since a split needs less than a formula."""
    return not patch_of(module) and bool(recall(treats_tokens_alone, module, lambda: treats_tokens_alone(module)))


def _mixes_features(module: nn.Module, mlp: FeedForward) -> bool:
    """Whether it was seen to. Where the trial cannot run, the check of the whole model has the last word."""
    question = (keeps_features_apart, mlp.columns, mlp.row)
    return recall(question, module, lambda: keeps_features_apart(module, mlp.columns, mlp.row)).finding is False


def _columns(mlp: Mlp) -> tuple[str, ...]:
    return (mlp.gate, mlp.up) if mlp.gate else (mlp.up,)


def _has_layers_of(mlp: Mlp, module: nn.Module) -> bool:
    """Whether the module has the MLP's layers, and they agree on the intermediate size."""
    if not all(has_linear(module, name) for name in (*_columns(mlp), mlp.down)):
        return False
    intermediate_size = in_features(module, mlp.down)
    column_size = 2 * intermediate_size if mlp.is_packed else intermediate_size
    return all(out_features(module, name) == column_size for name in _columns(mlp))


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
