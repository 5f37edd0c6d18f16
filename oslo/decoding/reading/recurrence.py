"""Reads a recurrent mixer, as `mixers.recurrent.forward.Run` computes it."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from oslo.decoding import layout
from oslo.decoding.layout import NativeRule
from oslo.decoding.reading.attention import layer_in_cache
from oslo.decoding.reading.layers import LayerReader, Unsupported, fused_module, required_tensor, tensor_at
from oslo.decoding.uses import StateUse
from oslo.families.derivation.decay import present_decay
from oslo.families.formula import DecayFormula, joined, member, under, value_of
from oslo.mixers.delta_net import DeltaRule, GatedDeltaRule
from oslo.mixers.heads import parts_of_groups
from oslo.mixers.kda import DeltaRuleByChannel
from oslo.mixers.mamba2 import SelectiveScan
from oslo.mixers.recurrent.formula import Gate, Recurrence, SectionSource
from oslo.mixers.recurrent.forward import Division, RunsFormula
from oslo.mixers.short_conv import GatedConvolution

RULES: dict[type, NativeRule] = {
    GatedConvolution: NativeRule.CONVOLUTION,
    GatedDeltaRule: NativeRule.DELTA_RULE,
    DeltaRuleByChannel: NativeRule.DELTA_RULE,
    SelectiveScan: NativeRule.SELECTIVE_SCAN,
}


def read_recurrence(
    layers: LayerReader, block: nn.Module, in_block: Recurrence
) -> tuple[layout.NativeRecurrence, StateUse]:
    """The body, and what it keeps in a cache."""
    module = fused_module(block, in_block)
    assert isinstance(module, RunsFormula)
    formula, division = module.formula, module.division
    heads, groups = (len(division.own.heads), len(division.own.groups)) if division else (formula.heads, formula.groups)
    sizes = [len(division.features(one)) if division else formula.count(one) * one.width for one in formula.sections]
    sources, decay = _sources_and_decay(module, formula)
    direct = [source for source in sources if source.after is None]
    later = [source for source in sources if source.after is not None]
    conv = required_tensor(module, f"{formula.conv}.weight")[:, 0]
    least_step, most_step = formula.bounds if isinstance(formula, SelectiveScan) else (0.0, math.inf)
    group_dim = next((section.width for section in formula.sections if section.is_by_group), 0)
    norm_groups, norm_group = _norm_over_ranks(formula, division)
    body = layout.NativeRecurrence(
        rule=RULES[type(formula)],
        input_scale=value_of(module, formula.input_scale, 1.0),
        inputs=layers.linears(module, [source.after or source.path for source in (*direct, *later)]),
        later=layers.linears(module, [source.path for source in later]),
        scales=_scales(module, formula, division),
        order=_order(direct, later, sizes, groups),
        sizes=sizes,
        conv=conv,
        conv_bias=tensor_at(module, f"{formula.conv}.bias"),
        heads=heads,
        groups=groups,
        head_dim=formula.sections[-1].width,
        group_dim=group_dim,
        shared_group=_shared_group(formula, division, group_dim),
        log_rate=None if decay is None else required_tensor(module, decay.log_rate).squeeze(),
        bias=None if decay is None else required_tensor(module, decay.bias),
        skip=tensor_at(module, formula.skip) if isinstance(formula, SelectiveScan) else None,
        most_beta=formula.most_beta if isinstance(formula, DeltaRule) else 0.0,
        lowest_log_decay=0.0 if decay is None else decay.lowest,
        least_step=least_step,
        most_step=most_step,
        gate=list(Gate).index(formula.gate),
        norm=_norm(module, formula),
        norm_size=0 if formula.norm is None else formula.norm.size,
        gates_first=formula.norm is not None and formula.norm.gates_first,
        norm_groups=norm_groups,
        norm_group=norm_group,
        out=layers.linear(member(module, formula.out or "")),
    )
    channels, taps = conv.shape
    shape = formula.head_state and (heads, *formula.head_state)
    return body, StateUse(module, layer_in_cache(block, in_block), taps, channels, shape)


def _sources_and_decay(module: nn.Module, formula: Recurrence) -> tuple[list[SectionSource], DecayFormula | None]:
    """The formula's sources, with the layers of a module that computes the decay in that module's place."""
    if isinstance(formula, GatedDeltaRule | SelectiveScan):
        return list(formula.sources), DecayFormula(formula.log_rate, formula.bias)
    sources, decay = [], None
    for source in formula.sources:
        if source.is_opaque:
            found = present_decay(member(module, source.path))
            if found is None:
                raise Unsupported.without_kernel(member(module, source.path))
            decay = under(found, source.path)
            *first, last = decay.layers
            source = SectionSource(last, source.sections, after=first[0] if first else None)
        sources.append(source)
    return sources, decay


def _order(
    direct: Sequence[SectionSource], later: Sequence[SectionSource], sizes: Sequence[int], groups: int
) -> list[layout.NativeColumns]:
    by_section = defaultdict(list)
    column = 0
    for source in direct:
        turns = groups if source.is_grouped else 1
        for section in source.sections * turns:
            by_section[section].append(layout.NativeColumns(0, column, sizes[section] // turns))
            column += sizes[section] // turns
    for number, source in enumerate(later, start=1):
        (section,) = source.sections
        by_section[section].append(layout.NativeColumns(number, 0, sizes[section]))
    return [columns for section in sorted(by_section) for columns in by_section[section]]


def _scales(module: nn.Module, formula: Recurrence, division: Division | None) -> Tensor | None:
    scales = tensor_at(module, formula.scales)
    if scales is None or division is None:
        return scales
    (source,) = formula.sources
    ranges = division.outputs(formula, source.sections, source.is_grouped)
    return torch.cat([scales[..., span.start : span.stop] for span in ranges], dim=-1)


def _shared_group(formula: Recurrence, division: Division | None, width: int) -> layout.NativeSharedGroup | None:
    if division is None or not division.shares_groups:
        return None
    part = parts_of_groups(division.dealt, width)[division.axis.rank]
    return layout.NativeSharedGroup(formula.groups, division.own.groups.start, part.start)


def _norm(module: nn.Module, formula: Recurrence) -> layout.NativeNorm | None:
    if formula.norm is None:
        return None
    weight = required_tensor(module, joined(formula.norm.path, "weight"))
    return layout.NativeNorm(weight, None, value_of(module, formula.norm.eps), is_centered=False, adds_one=False)


def _norm_over_ranks(formula: Recurrence, division: Division | None) -> tuple[int, int]:
    """How many groups the norm has and which is this rank's, if some rank has only a part of one. Otherwise zeros."""
    if formula.norm is None or division is None:
        return 0, 0
    size, width = formula.norm.size, formula.sections[-1].width
    if not any(own.heads.start * width % size for own in division.dealt):
        return 0, 0
    return formula.heads * width // size, division.own.heads.start * width // size
