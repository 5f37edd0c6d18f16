"""Reads a block's branches, and the head."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import nn

from oslo.compat.mixins import original_classes
from oslo.decoding import layout
from oslo.decoding.reading import attention, feed_forward
from oslo.decoding.reading.layers import (
    LayerReader,
    Unsupported,
    is_row_parallel,
    norm_at,
    read_norm,
    refuse_dropout,
    tensor_at,
)
from oslo.decoding.reading.recurrence import RULES, read_recurrence
from oslo.decoding.settings import DecodingSettings
from oslo.decoding.uses import KeyUse, StateUse
from oslo.families.block import Mixer, WiredBranch
from oslo.families.formula import Formula, MixtureFormula, MlpFormula, Residual, base_layer, member, value_of
from oslo.fusion.block import FusedBlock
from oslo.mixers.attention.formula import AttentionFormula, Rotary
from oslo.mixers.attention.written import WrittenFormula
from oslo.mixers.latent_attention import LatentFormula
from oslo.mixers.normed_attention import NormedFormula
from oslo.mixers.recurrent.formula import Recurrence
from oslo.parallel.tensor.layers import VocabParallel

_MIXERS = (AttentionFormula, NormedFormula, LatentFormula, *RULES)


def classes_inside(module: nn.Module, prefix: str = "") -> dict[str, type]:
    """The class that each module inside had before oslo's passes, by its path. peft's wrappers do not count."""
    found = {}
    for name, child in module.named_children():
        layer = base_layer(child)
        found[prefix + name] = original_classes(type(layer))[0]
        found |= classes_inside(layer, f"{prefix}{name}.")
    return found


def branches_of(block: nn.Module) -> Sequence[WiredBranch]:
    if not isinstance(block, FusedBlock):
        raise Unsupported(f"{type(block).__name__} is not fused whole")
    return block.formula.branches


def beyond_the_step(block: FusedBlock) -> str | None:
    """What in the block's formula the native step has no form for, whatever the weights and the call."""
    for branch in block.formula.branches:
        formula, is_mixer = branch.formula, isinstance(branch.body, Mixer)
        if is_mixer and type(formula) not in _MIXERS:
            return "one of its mixers has no kernel for one token"
        chooses_keys = isinstance(formula, WrittenFormula) and (formula.indexer is not None or formula.takes_indices)
        if chooses_keys or getattr(formula, "position_scale", None) is not None:
            return "its attention has no kernel for one token"
        if branch.residual.connection is not None:
            return "its blocks do more than add up their branches"
        if branch.call is not None and (branch.call.renamed or not is_mixer):
            return "its blocks have further inputs"
    return None


def attentions_of(block: nn.Module) -> list[AttentionFormula | WrittenFormula]:
    """The branches that take the mask of attention."""
    formulas = [branch.formula for branch in branches_of(block)]
    return [formula for formula in formulas if isinstance(formula, AttentionFormula | WrittenFormula)]


def has_recurrence(block: nn.Module) -> bool:
    return any(isinstance(branch.formula, Recurrence) for branch in branches_of(block))


def takes_factor(block: nn.Module) -> bool:
    """Whether an MLP multiplies by the block's argument `per_layer_input`."""
    return any(isinstance(one.formula, MlpFormula) and one.formula.takes_factor for one in branches_of(block))


def rotary_of(block: nn.Module) -> Rotary | None:
    """How the block reads the tables in `position_embeddings`, or None if it does not."""
    return next((formula.rotary for formula in attentions_of(block) if formula.rotary is not None), None)


class HeadParts(NamedTuple):
    """`logits = softcap * tanh(scale * layer(norm(x)) / softcap)`."""

    norm: nn.Module | None
    layer: nn.Module
    scale: float
    softcap: float  # 0 for none


class BlockReader:
    """Reads the blocks of one step in turn. Raises `Unsupported` for a part that would have to be called.

    Attributes:
        key_uses: of the attention branches that it has read.
        state_uses: of the recurrences.
    """

    def __init__(self, settings: DecodingSettings) -> None:
        self.layers = LayerReader(settings)
        self.key_uses: list[KeyUse] = []
        self.state_uses: list[StateUse] = []
        self._blocks = 0

    def block(self, block: nn.Module) -> layout.NativeBlock:
        if isinstance(block, FusedBlock) and (reason := beyond_the_step(block)):
            raise Unsupported(reason)
        branches = [self._branch(block, branch.formula, branch.residual) for branch in branches_of(block)]
        self._blocks += 1
        return layout.NativeBlock(branches, tensor_at(block, member(block, "formula").output_scale))

    def head(self, parts: HeadParts) -> layout.NativeHead:
        norm, layer, scale, softcap = parts
        base = base_layer(layer)
        is_partial = isinstance(base, VocabParallel)
        first_token = base.tokens.start if is_partial else 0
        last_norm = None if norm is None else read_norm(norm)
        return layout.NativeHead(last_norm, self.layers.linear(layer), scale, softcap, first_token, is_partial)

    def _branch(self, block: nn.Module, formula: Formula, around: Residual) -> layout.NativeBranch:
        refuse_dropout(block, around.dropout)
        beside = around.experts
        if isinstance(formula, MixtureFormula):
            is_partial = feed_forward.is_divided(block, formula.experts)
        else:
            is_partial = is_row_parallel(block, formula.out)
        return layout.NativeBranch(
            body=self._body(block, formula),
            norm_before=norm_at(block, around.norm_before),
            norm_after=norm_at(block, around.norm_after),
            norm_of_sum=norm_at(block, around.norm_of_sum),
            multiplier=value_of(block, around.multiplier, 1.0),
            is_partial=is_partial,
            is_parallel=around.is_parallel,
            beside=None if beside is None else feed_forward.read_experts_beside(self.layers, block, beside),
        )

    def _body(self, block: nn.Module, formula: Formula) -> layout.NativeBody:
        body: layout.NativeBody
        match formula:
            case MlpFormula():
                return feed_forward.read_mlp(self.layers, block, formula)
            case MixtureFormula():
                return feed_forward.read_mixture(self.layers, block, formula)
            case Recurrence():
                body, states = read_recurrence(self.layers, block, formula)
                self.state_uses.append(states._replace(block=self._blocks))
                return body
            case AttentionFormula():
                body, keys = attention.read_attention(self.layers, block, formula)
            case NormedFormula():
                body, keys = attention.read_normed_attention(self.layers, block, formula)
            case LatentFormula():
                body, keys = attention.read_latent_attention(self.layers, block, formula)
            case _:
                raise Unsupported.without_kernel(member(block, formula.path))
        self.key_uses.append(keys._replace(block=self._blocks))
        return body
