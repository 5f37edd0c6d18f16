"""Finds the modules of a model that a kernel can compute, and the mixin for each."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from oslo.compat import source
from oslo.compat.linear import OwnProduct, is_linear, is_stock_linear
from oslo.compat.patches import class_patch, is_foreign
from oslo.families.assumptions import Assumptions, Derived, settings_read_by
from oslo.families.block import Block, Branch, Mixer
from oslo.families.derivation.recall import runs_library_code
from oslo.families.feed_forward import Experts
from oslo.families.probes import NormFormula, norm_formula
from oslo.fusion.base import ByFormula
from oslo.fusion.block import FusedBlock
from oslo.fusion.experts import FusedExperts
from oslo.fusion.layers import FusedActivation, FusedAttentionFunction, FusedDropout, FusedLinear, FusedNorm
from oslo.fusion.mlp import FusedMlp, activation_kind
from oslo.kernels import native
from oslo.kernels.attention_interface import is_selecting, uses_interface
from oslo.kernels.plain_linear import PostponingLinear

CANDIDATE_MIXINS = (ByFormula, FusedLinear, FusedActivation, FusedDropout, FusedAttentionFunction, FusedNorm)


@dataclass(frozen=True)
class Candidate:
    """A module that can be fused, the mixin that does it, and the formula or the attributes that the mixin needs."""

    module: nn.Module
    mixin: type[nn.Module]
    attributes: dict[str, object] = field(default_factory=dict)
    derived: Derived[Any] | None = None


def find_candidates(model: nn.Module, blocks: Iterable[Block], adapted: Collection[nn.Module]) -> list[Candidate]:
    """What can be fused in these blocks, and all the model's norms. Each `adapted` layer is fused by itself."""
    found = [candidate for block in blocks for candidate in _in_block(block, adapted)]
    return [candidate for candidate in (*found, *_norms(model)) if is_unpatched(candidate.module)]


def within_classes(candidates: list[Candidate], model: nn.Module, classes: Iterable[type]) -> list[Candidate]:
    """The candidates that are instances of these classes, or lie inside one. Raises if a class has none."""
    chosen: set[nn.Module] = set()
    for cls in classes:
        if not isinstance(cls, type):
            raise TypeError(f"fuse takes a list of module classes, but was given {cls!r}.")
        instances: list[nn.Module] = [module for module in model.modules() if issubclass(type(module), cls)]
        inside = {part for instance in instances for part in instance.modules()}
        if not any(candidate.module in inside for candidate in candidates):
            names = sorted({type(candidate.module).__name__.removeprefix("Fused") for candidate in candidates})
            raise ValueError(f"This model has no {cls.__name__} to fuse. Choose from: {', '.join(names)}.")
        chosen |= inside
    return [candidate for candidate in candidates if candidate.module in chosen]


def is_unpatched(module: nn.Module) -> bool:
    """Whether the module, and all inside it that a kernel might compute, run their libraries' code. Warns if not."""
    patch = next(filter(None, map(class_patch, module.modules())), None)
    looks_attention_up = patch is None and "ALL_ATTENTION_FUNCTIONS" in source.names(module)
    if looks_attention_up and is_foreign(ALL_ATTENTION_FUNCTIONS["sdpa"]):
        patch = "the attention function sdpa"
    if patch is not None:
        native.warn_of_fallback(f"{patch} is patched, so the modules that run it are left as they are")
    return patch is None


def _in_block(block: Block, adapted: Collection[nn.Module]) -> Iterator[Candidate]:
    """The block and its branches where their formulas are known, and single modules elsewhere."""
    if block.whole is not None:
        yield Candidate(block.module, FusedBlock, derived=block.whole)
    in_branches: set[nn.Module] = set()
    for branch in block.walk():
        if branch.derived is not None and (mixin := _mixin_for(branch)) is not None:
            holder = block.module.get_submodule(branch.body.holder)
            in_branches.update(holder.modules())
            yield Candidate(holder, mixin, derived=branch.derived)

    for module in block.module.modules():
        could_have_formula = module is block.module or any(map(is_linear, module.children()))
        if could_have_formula and module not in in_branches and is_unpatched(module) and not runs_library_code(module):
            native.warn_of_fallback(f"{type(module).__name__} has a forward of its own, and is left as it is")
        if (kind := activation_kind(module)) is not None:
            assumptions = Assumptions.of(module, settings_read_by(module))
            yield Candidate(module, FusedActivation, {"kind": kind, "assumptions": assumptions})
        elif isinstance(module, OwnProduct) or (module in in_branches and module not in adapted):
            continue
        elif isinstance(module, FusedLinear | PostponingLinear) or is_stock_linear(module):
            yield Candidate(module, FusedLinear)
        elif type(module) is nn.Dropout and block.whole is None:
            yield Candidate(module, FusedDropout)
        elif uses_interface(module) and not is_selecting(module):
            yield Candidate(module, FusedAttentionFunction)


def _mixin_for(branch: Branch) -> type[nn.Module] | None:
    if isinstance(branch.body, Mixer):
        return branch.body.fused
    return FusedExperts if isinstance(branch.body, Experts) else FusedMlp


def _norms(model: nn.Module) -> Iterator[Candidate]:
    for module in model.modules():
        formula: NormFormula | None
        if isinstance(module, FusedNorm) and module.change_since_fusing() is None:
            formula = module.formula
        else:
            formula = norm_formula(module)
        if formula is not None:
            yield Candidate(module, FusedNorm, {"formula": formula, "assumptions": _norm_assumptions(module, formula)})


def _norm_assumptions(norm: nn.Module, formula: NormFormula) -> Assumptions:
    """The kernel would use a weight or a bias that is added later, though the norm's own code may not."""
    parameters = ("weight", "bias") if formula.is_centered else ("weight",)
    absent = [name for name in parameters if getattr(norm, name, None) is None]
    return Assumptions.of(norm, dict.fromkeys([*settings_read_by(norm), formula.eps, *absent]), [formula.eps])
