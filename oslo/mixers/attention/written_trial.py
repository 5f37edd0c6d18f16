"""Finds which of a form's candidates an attention module computes, by running both on the module's stand-in."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from oslo.families.answer import Mismatch, ask, require
from oslo.families.assumptions import FURTHER_ARGUMENTS, Derived, argument_names, unknown_arguments
from oslo.families.derivation.stand_in import HIDDEN_INDEX, LENGTH, ROWS, StandIn, fixed_randn, traced_input
from oslo.families.derivation.trace import agrees
from oslo.fusion.base import Arguments
from oslo.kernels.attention_entry import AttentionResult
from oslo.kernels.attention_mask import AttentionMask
from oslo.kernels.attention_weights import attention_with_weights
from oslo.kernels.softmax import masked_softmax_reference
from oslo.mixers.attention.trial import CACHED, RecordingCache, far_positions
from oslo.mixers.attention.written import EARLIER_INDICES, FormulaCall, WrittenFormula
from oslo.nested import tensors_in

_Run = Callable[[Arguments], tuple[Any, ...]]
_DIFFERS = "its attention gives other numbers than the formula"


def derive_written(module: nn.Module, form: type[WrittenFormula]) -> Derived[WrittenFormula]:
    """What the module computes, with paths that start at it."""
    reason = _DIFFERS
    for candidate in form.candidates(module):
        answer = ask(_Trial(module, candidate).checked)
        if answer.finding is not None:
            return answer.finding
        reason = answer.reason if answer.kind == "no" else reason
    raise Mismatch(reason)


def _some_indices(name: str) -> Tensor:
    """(ROWS, LENGTH, 4): each query's own key, and three others or none."""
    drawn = fixed_randn(name, ROWS, LENGTH, LENGTH + 1).topk(3).indices - 1
    return torch.cat([drawn, torch.arange(LENGTH).expand(ROWS, -1)[..., None]], dim=-1)


class _Trial:
    """Compares all that a call leaves: its results, its arguments, and what its cache and its parts are given."""

    def __init__(self, module: nn.Module, formula: WrittenFormula) -> None:
        self._module = module
        self._formula = formula
        self._names = argument_names(module)
        self._given: list[object] = []
        results = dict(formula.trial_results(module))
        if formula.indexer is not None:
            results[formula.indexer] = _some_indices("own")
        self._copy = StandIn(module, {path: partial(self._part, path, result) for path, result in results.items()})

    def checked(self) -> Derived[WrittenFormula]:
        _, _, *third = self._observed(self._own, is_training=True, is_eager=True)[0]
        hands_on = any(result is not None for result in third)
        self._formula = replace(self._formula, returns_indices=bool(third), hands_on_indices=hands_on)
        called = self._copy.trace.called
        modes = [(True, True), (False, True)] + [(False, False)] * self._formula.runs_under_sdpa
        for is_training, is_eager in modes:
            _, theirs = self._observed(self._own, is_training, is_eager)
            _, ours = self._observed(partial(self._by_formula, is_eager), is_training, is_eager)
            require(len(ours) == len(theirs) and all(map(agrees, ours, theirs)), _DIFFERS)
        unknown = unknown_arguments(self._module, FURTHER_ARGUMENTS)
        return Derived.of(self._module, self._formula, called, self._copy.read, *unknown)

    def _observed(self, run: _Run, is_training: bool, is_eager: bool) -> tuple[tuple[Any, ...], list[Tensor]]:
        """A call's results, and the tensors to compare. In training it has a cache. Under SDPA it has no mask."""
        cache = RecordingCache() if is_training else None
        keys = LENGTH + CACHED if is_training and self._formula.cache_layer is not None else LENGTH
        mask = fixed_randn("mask", ROWS, 1, LENGTH, keys) if is_eager else None
        arguments = {self._names[0]: traced_input(self._module), "cache": cache, "position_ids": far_positions()}
        arguments |= self._formula.trial_arguments(self._module, mask)
        if EARLIER_INDICES in self._names:
            arguments[EARLIER_INDICES] = _some_indices("earlier")
        self._given = []
        with self._copy.start(is_training, "eager" if is_eager else "sdpa"):
            results = run(arguments)
        updates = [] if cache is None else cache.updates
        require(all(layer is HIDDEN_INDEX for _, _, layer in updates), "its attention caches under another index")
        return results, list(tensors_in((results[0], results[2:], arguments, updates, self._given)))

    def _own(self, arguments: Arguments) -> tuple[Any, ...]:
        return self._copy.module(**arguments)

    def _by_formula(self, is_eager: bool, arguments: Arguments) -> tuple[Any, ...]:
        call = FormulaCall(
            self._copy.module, self._formula, arguments, self._names, self._backend, is_eager, is_fused=False
        )
        return call.unfused_results()

    def _backend(
        self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask, scale: float, dropout_p: float
    ) -> AttentionResult:
        _, weights = attention_with_weights(q, k, v, scale, mask, softmax=masked_softmax_reference)
        weights = self._copy.drop(self._formula.dropout, weights)
        return (weights @ v.repeat_interleave(q.shape[1] // v.shape[1], dim=1)).transpose(1, 2), None

    def _part(self, path: str, result: object, *args: Any, **kwargs: Any) -> object:
        given = dict(zip(argument_names(self._module.get_submodule(path)), args, strict=False)) | kwargs
        self._given += [torch.tensor(given.get("cache") is None), *(given[name] for name in sorted(given))]
        return result
