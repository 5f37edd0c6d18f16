"""Derives the formula of a recurrent mixer.

A trace shows its layers and their widths, and its cache the shapes of its states. The formulas that fit those are then
tried against what the module gives that cache, and against its output.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache
from transformers.cache_utils import LinearAttentionLayer

from oslo.compat.linear import is_linear
from oslo.families.answer import Mismatch, require
from oslo.families.assumptions import CACHE_ARGUMENTS, Derived, argument_names
from oslo.families.derivation.stand_in import LENGTH, ROWS, Probe, StandIn, cache_layer, traced_input
from oslo.families.derivation.trace import NamedNumber, Node, Trace, agrees
from oslo.families.formula import Attribute, member
from oslo.mixers.recurrent.formula import Gate, GatedNorm, Observed, Recurrence, SectionSource
from oslo.mixers.recurrent.forward import RecurrentCall
from oslo.mixers.rows import Rows

_CHUNK_SIZE = "chunk_size"  # changes no result, and at its real value takes most of a derivation's time
_PROMPT = LENGTH - 4


def convolution_of(module: nn.Module) -> str | None:
    """The name of the module's one depthwise convolution, if it has that and linear layers, and takes a cache."""
    children = dict(module.named_children())
    found = [name for name, one in children.items() if isinstance(one, nn.Conv1d) and one.groups == one.in_channels]
    if len(found) != 1 or not any(map(is_linear, children.values())):
        return None
    return found[0] if {*CACHE_ARGUMENTS} & {*argument_names(module)} else None


class _OneLayer(list[Any]):
    """A cache's layers, of which any index gives the one. It notes that index."""

    def __getitem__(self, index: Any) -> Any:
        self.asked_for = index
        return super().__getitem__(0)


class _Trial(StandIn):
    """Looks into all but the linear layers, since the formula reads the convolution's and the norm's parameters."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.x = traced_input(module)
        self._cache_name = next(name for name in argument_names(module) if name in CACHE_ARGUMENTS)
        for part in self.module.modules():
            if isinstance(part, Probe):  # Mamba-2 offers these to mamba_ssm, which takes no tensor on the CPU
                vars(part).update(weight=torch.empty(0), bias=None)
        self._options = {_CHUNK_SIZE: 4}  # a delta net hands its keywords on to the function that has that argument
        if _CHUNK_SIZE in vars(self.module):
            vars(self.module).update(self._options)
            self._options = {}

    def is_layer(self, module: nn.Module) -> bool:
        return False

    def call(self, formula: Recurrence | None, x: Tensor, cache: Cache | None, mask: Tensor | None = None) -> Tensor:
        """By the formula, or without one by the module's own `forward`."""
        if formula is None:
            return self.module(x, attention_mask=mask, **{self._cache_name: cache}, **self._options)
        return RecurrentCall(self.module, formula, cache, Rows()).output(x, mask)

    def prompted(self, formula: Recurrence | None) -> tuple[Tensor, Any]:
        """The output for a prompt, and the cache that it leaves. One row will do, and real states are large."""
        self.start(is_training=False)
        cache = Cache(layers=_OneLayer([LinearAttentionLayer()]))
        return self.call(formula, self.x[:1, :_PROMPT], cache), cache

    def results(self, formula: Recurrence | None) -> list[Tensor]:
        """Of a prompt, several more tokens and one more; and of padded rows in training."""
        output, cache = self.prompted(formula)
        later = [self.call(formula, x, cache) for x in self.x[:1, _PROMPT:].split([3, 1], dim=1)]
        self.start(is_training=True)
        is_token = (torch.arange(LENGTH) >= torch.arange(ROWS)[:, None]) & (torch.arange(LENGTH) != LENGTH // 2)
        return [output, *later, *_states(cache), self.call(formula, self.x, None, is_token.long())]


def _states(cache: Any) -> list[Tensor]:
    """The convolution's, and then any recurrent one."""
    (layer,) = cache.layers
    return [state for state in (layer.conv_states[0], layer.recurrent_states[0]) if state is not None]


def derive_recurrence(module: nn.Module, kind: type[Recurrence]) -> Derived[Recurrence]:
    """What a whole module computes, if that is a recurrence of this kind. Its paths start at the module."""
    conv = convolution_of(module)
    require(conv, "it has no convolution")
    trial = _Trial(module)
    output, cache = trial.prompted(None)
    states = _states(cache)
    with trial.start(is_training=True) as trace:
        last = trace.node_of(trial.call(None, trace.add(trial.x.clone(), "input"), None))
    require(last.op == "linear" and not any(trace.with_op("dropout")), "it does not end with a linear layer")
    seen, sources = _observed(trial, trace, last, states)
    common: dict[str, Any] = {"out": last.path, "conv": conv, **_factors(trial, trace)}
    common["cache_layer"] = cache_layer(trial.module, cache.layers.asked_for)

    candidates = [replace(candidate, **common) for candidate in kind.candidates(seen)]
    require(candidates, "its states have other shapes")
    for placed in _placements(candidates[0], sources):
        if not _fills_window_alike(trial, replace(candidates[0], sources=placed), states[0]):
            continue
        for candidate in (replace(one, sources=placed) for one in candidates):
            if not _all_agree(_states(trial.prompted(candidate)[1]), states):
                continue
            for formula in _endings(candidate, trial.module, seen):
                if agrees(trial.prompted(formula)[0], output):
                    is_always_right = _all_agree(trial.results(formula), trial.results(None))
                    require(is_always_right, "it changes with its mode, its cache or its mask")
                    return Derived(formula, read=tuple(sorted(_assumed(trial.read, seen))))
    raise Mismatch("it gives other numbers than the formula")


def _all_agree(found: list[Tensor], expected: list[Tensor]) -> bool:
    return len(found) == len(expected) and all(map(agrees, found, expected))


def _observed(
    trial: _Trial, trace: Trace, last: Node, states: list[Tensor]
) -> tuple[Observed, dict[SectionSource, int]]:
    """Also returns the modules that give the sections, in the order of their calls, with the width of each."""
    module = trial.module
    layers = [node for node in trace.with_op("linear") if node is not last]
    inner = {node.path.partition(".")[0] for node in layers if "." in node.path}
    require(len(inner) <= 1, "it has layers inside several other modules")
    opaque = next(((path, tuple(member(module, path)(trial.x).shape[2:])) for path in inner), None)

    layers = [node for node in layers if "." not in node.path]
    first = {node.inputs[0]: node for node in layers if node.inputs[0] in layers}
    sources = {
        SectionSource(node.path, after=node.inputs[0].path if node.inputs[0] in first else None): node.shape[-1]
        for node in layers
        if node not in first
    }
    if opaque is not None:
        sources[SectionSource(opaque[0], is_opaque=True)] = torch.Size(opaque[1]).numel()

    clamps = [node.numbers for node in trace.with_op("clamp")]
    require([len(bounds) for bounds in clamps] in ([], [2]), "it has clamps of its own")
    bounds = (float(clamps[0][0]), float(clamps[0][1])) if clamps else None
    by_head = tuple(name for name, _ in module.named_parameters(recurse=False))
    state = tuple(states[1].shape[1:]) if len(states) > 1 else ()
    return Observed(states[0].shape[1], state, by_head, opaque, bounds), sources


def _factors(trial: _Trial, trace: Trace) -> dict[str, Any]:
    """The `input_scale` and the `scales` of a module that has them, as under muP."""
    products = [node for node in trace.with_op("mul") if node.inputs[0].op == "input" and node.numbers]
    scale = next((one.numbers[0] for one in products if isinstance(one.numbers[0], NamedNumber)), None)
    buffers = [name for name, _ in trial.module.named_buffers(recurse=False)]
    require(len(buffers) <= 1, "it has buffers of its own")
    return {
        "input_scale": Attribute(scale.path) if isinstance(scale, NamedNumber) else None,
        "scales": next(iter(buffers), None),
    }


def _placements(formula: Recurrence, sources: dict[SectionSource, int]) -> Iterator[tuple[SectionSource, ...]]:
    """Each way of dealing the sections to the sources that fills their widths."""
    sizes = [formula.count(section) * section.width for section in formula.sections]
    for order, is_grouped in itertools.product(itertools.permutations(range(len(sizes))), (False, True)):
        runs = _runs(order, sizes, list(sources.values()))
        if runs is None or (is_grouped and formula.groups == 1):
            continue
        placed = [
            replace(source, sections=run, is_grouped=is_grouped and len(run) > 1)
            for source, run in zip(sources, runs, strict=True)
        ]
        if all(len(one.sections) == 1 or (one.after is None and not one.is_opaque) for one in placed):
            yield tuple(placed)


def _runs(order: Sequence[int], sizes: list[int], widths: list[int]) -> list[tuple[int, ...]] | None:
    """The sections in this order, cut where each width is filled. None if a cut would fall inside one."""
    ends = list(itertools.accumulate((sizes[place] for place in order), initial=0))
    cuts = list(itertools.accumulate(widths, initial=0))
    if cuts[-1] != ends[-1] or not {*cuts} <= {*ends}:
        return None
    return [tuple(order[ends.index(start) : ends.index(stop)]) for start, stop in itertools.pairwise(cuts)]


def _fills_window_alike(trial: _Trial, formula: Recurrence, window: Tensor) -> bool:
    """Whether the formula convolves what the module does, judged by a prompt's last token. This is the cheap test."""
    *sections, _ = RecurrentCall(trial.module, formula, None, Rows()).sections(trial.x[:1, _PROMPT - 1 : _PROMPT])
    convolved = formula.to_mix(sections)[: formula.convolved]
    return agrees(torch.cat([part.flatten(1) for part in convolved], dim=1), window[..., -1])


def _endings(formula: Recurrence, module: nn.Module, seen: Observed) -> Iterator[Recurrence]:
    """The formula with each gate, and each form of the module's norm."""
    taken = (formula.conv, seen.opaque and seen.opaque[0])
    norms = [(path, one) for path, one in module.named_children() if path not in taken and list(one.parameters())]
    if not norms:
        yield from (replace(formula, gate=gate) for gate in Gate)
        return
    ((path, norm),) = norms
    eps = next((name for name in ("variance_epsilon", "eps") if name in vars(norm)), None)
    require(eps is not None and [name for name, _ in norm.named_parameters()] == ["weight"], "its norm is no RMSNorm")
    width = formula.sections[-1].width
    features = formula.heads * width
    sizes = [width] if len(member(norm, "weight")) == width else [features // formula.groups, features]
    for gate, gates_first, size in itertools.product((Gate.SILU, Gate.SIGMOID), (False, True), dict.fromkeys(sizes)):
        yield replace(formula, gate=gate, norm=GatedNorm(path, Attribute(f"{path}.{eps}"), size, gates_first))


def _assumed(read: set[str], seen: Observed) -> Iterator[str]:
    """What the formula takes for granted. An opaque module's own code runs, and reads its attributes afresh."""
    inside_opaque = () if seen.opaque is None else (f"{seen.opaque[0]}.",)
    return (path for path in read if path != _CHUNK_SIZE and not path.startswith(inside_opaque))
