"""Derives how a block joins its branches, each of which is one step of its trace."""

import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from oslo.compat.linear import feature_counts
from oslo.families.answer import require
from oslo.families.assumptions import CACHE_ARGUMENTS, Derived, argument_names, unknown_arguments
from oslo.families.block import Branch, MixerCall, WiredBranch, Wiring
from oslo.families.derivation.mixture import derive_mixture
from oslo.families.derivation.mlp import mlp_reference, read_mlp
from oslo.families.derivation.stand_in import LENGTH, ROWS, Probe, StandIn, fixed_randn, layer_probe
from oslo.families.derivation.trace import Node, agrees, as_number, dropout_of, path_of, peel
from oslo.families.feed_forward import Experts, FeedForward, Mixture
from oslo.families.formula import (
    Formula,
    MixerFormula,
    MixtureFormula,
    MlpFormula,
    Residual,
    outer_layer,
    relative_to,
    under,
    value_of,
)

_HANDED_ON = ("attention_mask", "position_embeddings", "position_ids")
_OTHER_KEYWORD = "an_option_for_attention"
_NORM_DTYPE = torch.float64  # of a stand-in's norms, so that a cast to it can be told from any other


def derive_block(block: nn.Module, branches: Sequence[Branch], hidden_size: int) -> Derived[Wiring]:
    """What a block computes.

    Args:
        block: one transformer layer.
        branches: its bodies, with their own formulas.
        hidden_size: the model's, for a block none of whose formulas shows its own.
    """
    known = [(branch, branch.derived.formula) for branch in branches if branch.derived is not None]
    steps = {branch.body.holder: under(one, branch.body.holder) for branch, one in known if isinstance(one, Formula)}
    if first_layers := [path for formula in steps.values() for path in formula.inputs]:
        hidden_size, _ = feature_counts(block.get_submodule(first_layers[0]))
    for branch in branches:
        if isinstance(branch.body, Mixture):
            steps[branch.body.path] = _mixture(block, branch, hidden_size)

    probe = _BlockProbe(block, steps, hidden_size)
    output = probe.run(is_training=True)
    trace = probe.copy.trace
    by_holder = {branch.body.holder: branch for branch in branches}
    wired = []
    for formula, residual in _Reader(trace.nodes, steps).stream(trace.node_of(_hidden_states(output))):
        branch = by_holder.get(formula.path) or Branch(FeedForward(path=""))
        call = probe.observed_call(formula) if isinstance(formula, MixerFormula) else None
        wired.append(
            WiredBranch(branch.body, branch.derived, branch.inner, formula=formula, residual=residual, call=call)
        )
    require(wired, "it adds nothing to its input")
    returns_weights = probe.returned_weights(output)

    for is_training in (True, False):
        actual = _hidden_states(probe.run(is_training))
        with probe.copy.start(is_training):
            expected = _reference(probe.copy, wired, probe.x)
        require(agrees(actual, expected), "it gives other numbers than the formula")
    for dtype in (torch.float16, torch.bfloat16):  # some clamp their sums there, or keep them in fp32
        probe.run(is_training=True, dtype=dtype)
        require([node.op for node in probe.copy.trace.nodes] == [node.op for node in trace.nodes], f"{dtype} differs")
    wiring = Wiring(tuple(wired), returns_weights)
    return Derived.of(block, wiring, trace.called, probe.copy.read, *unknown_arguments(block))


def _mixture(block: nn.Module, branch: Branch, hidden_size: int) -> MixtureFormula:
    path = branch.body.path
    inner = [(one.body, one.derived.formula) for one in branch.inner if one.derived is not None]
    stacks = [body.path.removeprefix(f"{path}.") for body, _ in inner if isinstance(body, Experts)]
    require(stacks, "its experts have no formula")
    mlps = [relative_to(under(one, body.holder), path) for body, one in inner if isinstance(one, MlpFormula)]
    return under(
        derive_mixture(block.get_submodule(path), stacks[0], {mlp.path: mlp for mlp in mlps}, hidden_size), path
    )


def _hidden_states(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple) else output


class _BlockProbe:
    """A block's stand-in. Its arguments but the hidden states are mere markers, which it can only hand on."""

    def __init__(self, block: nn.Module, steps: Mapping[str, Formula], hidden_size: int) -> None:
        mixers = [path for path, formula in steps.items() if isinstance(formula, MixerFormula)]
        self._names = {path: argument_names(block.get_submodule(path)) for path in mixers}
        self._calls: list[tuple[str, tuple[Any, ...], dict[str, Any]]] = []
        self._weights = object()
        self._cache = object()
        self.copy = StandIn(block, {path: functools.partial(self._call, formula) for path, formula in steps.items()})
        for norm in self.copy.module.children():
            if isinstance(norm, Probe):
                vars(norm)["weight"] = torch.empty(0, dtype=_NORM_DTYPE)
        self.x = fixed_randn("input", ROWS, LENGTH, hidden_size)

        parameters = inspect.signature(self.copy.module.forward).parameters.values()
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        _, *names = argument_names(block)
        self._markers = {name: object() for name in (*_HANDED_ON, _OTHER_KEYWORD) if takes_any or name in names}
        self._other_keywords = self._markers.keys() - names  # those that reach it in **kwargs
        cache_names = [name for taken in (names, *self._names.values()) for name in taken if name in CACHE_ARGUMENTS]
        if cache_names and (takes_any or cache_names[0] in names):
            self._markers[cache_names[0]] = self._cache
        self._required = [one.name for one in parameters if one.name in names and one.default is one.empty]

    def run(self, is_training: bool, dtype: torch.dtype = torch.float32) -> Any:
        """What the block's own `forward` returns."""
        self._calls.clear()
        x = self.x.to(dtype, copy=True)
        with self.copy.start(is_training) as trace:
            return self.copy.module(trace.add(x, "input"), **dict.fromkeys(self._required) | self._markers)

    def observed_call(self, mixer: MixerFormula) -> MixerCall:
        """How the latest run called the mixer. Raises unless that got the block's own arguments under their names."""
        calls = [(args, kwargs) for path, args, kwargs in self._calls if path == mixer.path]
        require(len(calls) == 1, "it does not call its mixer once")
        args, kwargs = calls[0]
        names = self._names[mixer.path]
        handed = dict(zip(names, args, strict=False)) | kwargs
        given = {name: one for name, one in handed.items() if name != names[0] and one is not None and one is not False}
        for name, value in given.items():
            is_same = value is (self._cache if name in CACHE_ARGUMENTS else self._markers.get(name))
            require(is_same or name == "use_cache", f"it gives its mixer a {name} of its own")
        require("attention_mask" in given, "it gives its mixer no mask")
        require(not mixer.takes_angles or "position_embeddings" in given, "it gives its mixer no angles")
        require(mixer.cache_layer is None or self._cache in given.values(), "it gives its mixer no cache")

        is_picked = _OTHER_KEYWORD not in kwargs and self._other_keywords & given.keys()
        require(not is_picked, "it picks its mixer's arguments from its other keywords")
        keywords = tuple(name for name in kwargs if name not in self._other_keywords)
        return MixerCall(names[: len(args)], keywords, names[0], hands_on_others=_OTHER_KEYWORD in kwargs)

    def returned_weights(self, output: Any) -> tuple[bool, ...] | None:
        """As in `Wiring`."""
        if not isinstance(output, tuple):
            return None
        require(all(one is None or one is self._weights for one in output[1:]), "it returns more than hidden states")
        return tuple(value is self._weights for value in output[1:])

    def _call(self, formula: Formula, *args: Any, **kwargs: Any) -> Any:
        is_mixer = formula.path in self._names
        if is_mixer:
            self._calls.append((formula.path, args, kwargs))
            x = args[0] if args else kwargs[self._names[formula.path][0]]
        else:
            (x,) = (*args, *kwargs.values())
        y = self.copy.trace.as_one_step("branch", formula.path, functools.partial(layer_probe, formula.path), x)
        return (y, self._weights if is_mixer else object()) if formula.returns_tuple else y


class _Reader:
    """Reads the branches off a trace. `steps` are the formulas of the modules that it did not look into."""

    def __init__(self, nodes: list[Node], steps: Mapping[str, Formula]) -> None:
        self._nodes = nodes
        self._steps = steps

    def stream(self, node: Node) -> list[tuple[Formula, Residual]]:
        """The branches that lead to the residual stream at this node, in their order."""
        if node.op == "input":
            return []
        norm_of_sum, total = peel(node, "layer")
        terms = list(_terms(total))
        earlier = [term for term, product in terms if _is_stream(term) and product is None]
        require(len(earlier) == 1 and len(terms) > 1, "it is not its input plus some branches")
        added = sorted((one for one in terms if one[0] is not earlier[0]), key=lambda one: self._nodes.index(one[0]))

        branches = self.stream(earlier[0])
        last_source = None
        for term, product in added:
            formula, residual, source = self._branch(term)
            multiplier = None if product is None else as_number(product.numbers[0])
            residual = replace(residual, multiplier=multiplier, is_parallel=source is last_source)
            if term is added[-1][0]:
                residual = replace(residual, norm_of_sum=path_of(norm_of_sum))
            branches.append((formula, residual))
            last_source = source
        return branches

    def _branch(self, term: Node) -> tuple[Formula, Residual, Node]:
        """The branch that gives this term of the sum, what surrounds it, and the node that it reads."""
        dropout, node = peel(term, "dropout")
        norm_after, node = peel(node, "layer")
        last_layer, inner = peel(node, "linear")
        formula: Formula
        if inner.op == "branch":
            formula = self._steps[inner.path]
            node = inner.inputs[0]
            if formula.out is None and not isinstance(formula, MixtureFormula):
                require(last_layer, "a branch has no last layer")
                formula = replace(formula, out=path_of(last_layer))
            else:
                require(last_layer is None, "a branch is followed by another linear layer")
        else:
            formula, node = read_mlp(node)
            require("." not in formula.columns[0] and formula.out, "its feed-forward module has no formula")

        # A sum's norm is the stream itself if it is added to later, and then the branch's own if it is not.
        is_norm_of_sum = _is_stream(node) and any(one.op == "add" and node in one.inputs for one in self._nodes)
        norm_before, node = (None, node) if is_norm_of_sum else peel(node, "layer")
        casts_input = norm_before is not None and node.op == "to" and node.dtype == _NORM_DTYPE
        residual = Residual(path_of(norm_before), path_of(norm_after), dropout_of(dropout), casts_input=casts_input)
        return formula, residual, node.inputs[0] if casts_input else node


def _is_stream(node: Node) -> bool:
    return node.op == "input" or (node.op == "layer" and node.inputs[0].op == "add")


def _terms(node: Node, product: Node | None = None) -> Iterator[tuple[Node, Node | None]]:
    """The terms of a sum, each with the step that multiplies it by a number, if one does."""
    if node.op == "add" and len(node.inputs) == 2 and not node.numbers:
        for operand in node.inputs:
            yield from _terms(operand, product)
    elif product is None and node.op == "mul" and len(node.inputs) == 1:
        yield from _terms(node.inputs[0], node)
    else:
        yield node, product


def _reference(copy: StandIn, branches: Sequence[WiredBranch], stream: Tensor) -> Tensor:
    """The formula on a stand-in's layers."""
    source = stream
    for branch in branches:
        formula, around = branch.formula, branch.residual
        source = source if around.is_parallel else stream
        y = copy.apply(around.norm_before, source)
        if isinstance(formula, MlpFormula) and not formula.path:
            y = mlp_reference(copy, formula, y)
        else:
            y = copy.apply(outer_layer(formula), layer_probe(formula.path, y))
        y = copy.drop(around.dropout, copy.apply(around.norm_after, y))
        stream = copy.apply(around.norm_of_sum, stream + value_of(copy.module, around.multiplier, 1.0) * y)
    return stream
