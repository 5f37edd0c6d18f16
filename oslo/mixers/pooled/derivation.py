"""Finds an indexer's or a compressor's formula: the candidate that gives its stand-in's own result on padded rows."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oslo.families.answer import Mismatch
from oslo.families.assumptions import Derived, argument_names
from oslo.families.derivation.stand_in import ROWS, Probe, StandIn, fixed_randn
from oslo.mixers.attention.formula import Angles
from oslo.mixers.attention.trial import tables_for
from oslo.mixers.pooled.compressor import Compressor, EntryIndexer
from oslo.mixers.pooled.formula import Pooling
from oslo.mixers.pooled.groups import TokenGroups
from oslo.mixers.pooled.indexers import LightningIndexer, MeanIndexer
from oslo.mixers.rows import Rows

_FORMS: tuple[type[Pooling], ...] = (LightningIndexer, MeanIndexer, Compressor, EntryIndexer)
_GROUPS = 9  # in a row of a module that chooses, with room for two of them. Any other needs only a few
_LATENT = 8  # features


def _candidates(module: nn.Module) -> list[Pooling]:
    layers = {name for name, _ in (*module.named_children(), *module.named_parameters(recurse=False))}
    return [candidate for form in _FORMS for candidate in form.candidates(layers, module)]


def derive_pooling(module: nn.Module, hidden_size: int) -> Derived[Pooling]:
    """What the module computes, with paths that start at it."""
    for formula in _candidates(module):
        ropes = [path for path, _ in module.named_modules() if path.endswith("rotary_emb")]
        copy = StandIn(module, {path: partial(_rope_probe, path) for path in ropes})
        chooses = _lower_budgets(module, copy)
        for layer in copy.module.modules():
            if isinstance(layer, Probe):
                vars(layer)["weight"] = torch.empty(0)  # whose dtype some read

        size = formula.size_in(module)
        length = size * (_GROUPS if chooses else 2) + 3
        is_token = torch.ones(ROWS, length, dtype=torch.bool)
        is_token[1, :2] = is_token[2, 3] = is_token[2, -2:] = False
        pairs = getattr(module, "qk_rope_head_dim", 4) // 2
        offered = {
            "hidden_states": fixed_randn("input", ROWS, length, hidden_size),
            **dict.fromkeys(("q_resid", "q_residual"), fixed_randn("latent", ROWS, length, _LATENT)),
            "position_embeddings": tables_for(Angles.IN_HALVES, pairs, length),
            "position_ids": 7 + torch.arange(length).repeat(ROWS, 1),
            "attention_mask": F.pad(is_token.cumsum(1), (1, 0)),
        }
        arguments = {name: offered[name] for name in argument_names(module) if name in offered}
        rows = Rows(is_token=is_token)
        expected = copy.module(**arguments)
        if formula.matches(
            formula.over_rows(copy.module, arguments, rows), expected, TokenGroups(rows, is_token, size)
        ):
            return Derived.of(module, formula, (), copy.read)
    raise Mismatch("it pools or chooses its keys in another way")


def _lower_budgets(module: nn.Module, copy: StandIn) -> bool:
    """Makes each indexer in the stand-in choose among a few tokens. Says whether there is any."""
    indexers = [(path, part, one) for path, part in module.named_modules() for one in _candidates(part)]
    for path, part, formula in indexers:
        if formula.budget is not None:
            counts_tokens = not isinstance(formula, EntryIndexer)
            vars(copy.module.get_submodule(path))[formula.budget.path] = 2 * (
                formula.size_in(part) if counts_tokens else 1
            )
    return any(formula.budget is not None for _, _, formula in indexers)


def _rope_probe(path: str, like: Tensor, position_ids: Tensor, layer_type: str) -> tuple[Tensor, Tensor]:
    phases = (position_ids[..., None] * fixed_randn(f"{path} {layer_type}", 2)).repeat_interleave(2, dim=-1)
    return phases.cos(), phases.sin()
