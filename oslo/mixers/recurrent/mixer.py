"""A recurrent mixer as the passes see it."""

from dataclasses import dataclass, field
from typing import ClassVar, Self

from torch import nn

from oslo.compat.linear import is_linear
from oslo.compat.mixins import add_mixin
from oslo.distributed.axis import Axis
from oslo.distributed.shard import Partition
from oslo.families.anatomy import Anatomy
from oslo.families.answer import require
from oslo.families.assumptions import Derived
from oslo.families.block import Mixer, Outputs, Share, State
from oslo.families.derivation.recall import foreign_part, recall
from oslo.families.formula import member
from oslo.families.layers import out_features
from oslo.fusion.base import formula_attributes
from oslo.mixers.heads import deal_heads, merged, scaled
from oslo.mixers.recurrent.derivation import convolution_of, derive_recurrence
from oslo.mixers.recurrent.formula import Recurrence
from oslo.mixers.recurrent.forward import Division, FusedRecurrence, NormByFormula, RunsFormula


@dataclass(frozen=True, kw_only=True)
class RecurrentMixer(Mixer):
    """A subclass names its `kind` of formula. A module is of that kind only if it was seen to compute one."""

    unit = "heads"
    state = State.WINDOW | State.RECURRENT
    fused = FusedRecurrence
    may_stay_whole = True
    kind: ClassVar[type[Recurrence]]

    derived: Derived[Recurrence] = field(repr=False, compare=False)

    @classmethod
    def find(cls, module: nn.Module, path: str, anatomy: Anatomy) -> Self | None:
        derived = None
        if isinstance(module, RunsFormula) and module.assumptions.broken_in(module) is None:  # it may have adapters
            derived = module.derived if type(module.formula) is cls.kind else None
        elif path and convolution_of(module) and not foreign_part(module):
            derived = recall(repr(cls), module, lambda: derive_recurrence(module, cls.kind)).finding
        if derived is None:
            return None
        formula = derived.formula
        conv = member(module, formula.conv)
        return cls(
            path=path,
            count=formula.heads,
            groups=formula.groups,
            columns=tuple(source.path for source in formula.sources if not source.is_opaque),
            row=formula.out or "",
            has_one_input=True,
            flops_per_token=formula.flops + 2 * conv.in_channels * conv.kernel_size[0],
            derived=derived,
        )

    def derive(self, holder: nn.Module) -> Derived[Recurrence]:
        if not isinstance(holder, RunsFormula) or holder.division is None:
            return derive_recurrence(holder, self.kind)
        require(holder.assumptions.broken_in(holder) is None, "it has been changed since it was divided")
        return holder.derived  # its own `forward` no longer runs

    def follow_rows(self, module: nn.Module) -> None:
        add_mixin(module, RunsFormula, **formula_attributes(module, self.derived, self.derived.formula))
        if (norm := self.derived.formula.norm) is not None:
            add_mixin(module.get_submodule(norm.path), NormByFormula)

    def divide(self, module: nn.Module, axis: Axis) -> Share:
        formula = self.derived.formula
        division = vars(module)["division"] = Division(axis, deal_heads(formula.heads, formula.groups, axis.size))
        features = division.features(formula.sections[-1])

        channels = Partition(0, tuple(merged(division.outputs(formula, range(formula.convolved)))))
        tensors = {f"{formula.conv}.weight": channels, f"{formula.conv}.bias": channels}
        tensors |= dict.fromkeys(formula.by_head, Partition(0, (division.own.heads,)))
        if formula.norm is not None and len(member(module, formula.norm.path).weight) != formula.sections[-1].width:
            tensors[f"{formula.norm.path}.weight"] = Partition(0, (features,))
        columns: dict[str, Outputs] = {}
        for source in formula.sources:
            if source.is_opaque:
                _divide_opaque(module, source.path, formula.heads, division.own.heads, columns, tensors)
            else:
                columns[source.path] = Outputs(merged(division.outputs(formula, source.sections, source.is_grouped)))
        return Share(columns, features, list(module.modules()), tensors)


def _divide_opaque(
    mixer: nn.Module, path: str, heads: int, own: range, columns: dict[str, Outputs], tensors: dict[str, Partition]
) -> None:
    """Adds the slices of a module whose own `forward` runs: its last layer, and its own parameters, go by head."""
    module = mixer.get_submodule(path)
    *_, last = (name for name, layer in module.named_children() if is_linear(layer))
    width = out_features(module, last) // heads
    columns[f"{path}.{last}"] = Outputs([scaled(own, width)])
    for name, parameter in module.named_parameters(recurse=False):
        dim = max(range(parameter.ndim), key=parameter.size)
        tensors[f"{path}.{name}"] = Partition(dim, (scaled(own, parameter.size(dim) // heads),))
    if "num_heads" in vars(module):
        vars(module)["num_heads"] = len(own)
