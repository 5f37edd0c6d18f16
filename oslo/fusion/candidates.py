"""Finds the modules of a model that a kernel can compute, and the mixin for each."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from torch import nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from oslo.compat import source
from oslo.compat.linear import OwnProduct, is_stock_linear
from oslo.compat.patches import author_of, class_patch, is_foreign
from oslo.families.anatomy import Anatomy
from oslo.families.description import Attention, Branch, Mlp
from oslo.families.probes import norm_formula
from oslo.fusion.attention import FusedAttention
from oslo.fusion.base import Fused, argument_names
from oslo.fusion.layers import FusedActivation, FusedAttentionFunction, FusedLinear
from oslo.fusion.mlp import FusedMlp, activation_kind
from oslo.fusion.norm import FusedNorm
from oslo.kernels import native
from oslo.kernels.attention_interface import uses_interface
from oslo.kernels.plain_linear import PostponingLinear

CANDIDATE_MIXINS = (FusedAttention, FusedMlp, FusedLinear, FusedActivation, FusedAttentionFunction, FusedNorm)


@dataclass(frozen=True)
class Candidate:
    """A module that can be fused, the mixin that does it, and the attributes that the mixin needs."""

    module: nn.Module
    mixin: type[Fused]
    attributes: dict[str, object] = field(default_factory=dict)


def find_candidates(anatomy: Anatomy, adapted: Collection[nn.Module]) -> list[Candidate]:
    """What can be fused in this rank's blocks, and all the model's norms. Each `adapted` layer is fused by itself."""
    found: list[Candidate] = []
    for block in anatomy.local_blocks:
        found += _in_block(anatomy, block, adapted)
    found += _norms(anatomy.model)
    return [candidate for candidate in found if is_unpatched(candidate.module)]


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


def runs_stock_forward(module: nn.Module) -> bool:
    """Whether the module is what its family describes, and not a class that someone put in its place. Warns if not."""
    if author_of(module).__module__.startswith("transformers.models."):
        return True
    native.warn_of_fallback(f"{type(module).__name__} has a forward of its own, and is left as it is")
    return False


def _in_block(anatomy: Anatomy, block: nn.Module, adapted: Collection[nn.Module]) -> Iterator[Candidate]:
    """Whole branches where the family gives their formula, and single modules elsewhere."""
    in_whole_branches: set[nn.Module] = set()
    for branch in anatomy.branches(block):
        candidate = _whole_branch(block.get_submodule(branch.path), branch)
        if candidate is not None:
            in_whole_branches.update(candidate.module.modules())
            if runs_stock_forward(candidate.module):
                yield candidate

    for module in block.modules():
        if module in in_whole_branches and module not in adapted:
            continue
        if isinstance(module, OwnProduct):
            continue
        if isinstance(module, FusedLinear | PostponingLinear) or is_stock_linear(module):
            yield Candidate(module, FusedLinear)
        elif (kind := activation_kind(module)) is not None:
            yield Candidate(module, FusedActivation, {"kind": kind})
        elif uses_interface(module):
            yield Candidate(module, FusedAttentionFunction)


def _whole_branch(module: nn.Module, branch: Branch) -> Candidate | None:
    if isinstance(branch, Attention) and branch.core:
        attributes = {"parts": branch, "core": branch.core, "argument_names": argument_names(module)}
        return Candidate(module, FusedAttention, attributes)
    if isinstance(branch, Mlp) and branch.activation:
        return Candidate(module, FusedMlp, {"parts": branch})
    return None


def _norms(model: nn.Module) -> Iterator[Candidate]:
    for module in model.modules():
        formula = module.formula if isinstance(module, FusedNorm) else norm_formula(module)
        if formula is not None:
            yield Candidate(module, FusedNorm, {"formula": formula})
