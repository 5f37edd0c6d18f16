"""Derives how a block joins its branches, each of which is one step of its trace."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from oslo.compat.linear import feature_counts
from oslo.families.answer import Mismatch, ask, require
from oslo.families.assumptions import (
    CACHE_ARGUMENTS,
    FACTOR_ARGUMENT,
    FURTHER_ARGUMENTS,
    Derived,
    argument_names,
    unknown_arguments,
)
from oslo.families.block import Branch, MixerCall, WiredBranch, Wiring
from oslo.families.derivation import surroundings
from oslo.families.derivation.mixture import derive_mixture
from oslo.families.derivation.mlp import mlp_reference, read_mlp
from oslo.families.derivation.stand_in import LENGTH, ROWS, Probe, StandIn, fixed_randn, layer_probe
from oslo.families.derivation.trace import Node, agrees, as_number, dropout_of, path_of, peel
from oslo.families.feed_forward import Experts, FeedForward, Mixture
from oslo.families.formula import (
    Connection,
    Formula,
    MixerFormula,
    MixtureFormula,
    MlpFormula,
    Residual,
    Streams,
    member,
    outer_layer,
    relative_to,
    under,
    value_of,
)
from oslo.families.streams import read_streams, with_experts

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

    if not (connections := surroundings.connections_in(block, steps, hidden_size)):
        return _derive(block, branches, _BlockProbe(block, branches, steps, hidden_size))
    for streams in Streams:
        probe = _BlockProbe(block, branches, steps, hidden_size, [Connection(path, streams) for path in connections])
        if found := ask(_derive, block, branches, probe).finding:
            return found
    raise Mismatch("it joins its residual streams in another way")


def _derive(block: nn.Module, branches: Sequence[Branch], probe: "_BlockProbe") -> Derived[Wiring]:
    output = probe.run(is_training=True)
    trace = probe.copy.trace
    by_holder = {branch.body.holder: branch for branch in branches}
    output_scale, last = _without_scale(trace.node_of(_hidden_states(output)))
    reader = _Reader(trace.nodes, probe.steps)
    wired = []
    for formula, residual in reader.connected(probe.connections) if probe.connections else reader.stream(last):
        branch = by_holder.get(formula.path) or Branch(FeedForward(path=""))
        call = probe.observed_call(formula)
        wired.append(
            WiredBranch(branch.body, branch.derived, branch.inner, formula=formula, residual=residual, call=call)
        )
    require(wired, "it adds nothing to its input")
    wiring = Wiring(tuple(wired), probe.also_returned(output), output_scale)

    for is_training in (True, False):
        actual = _hidden_states(probe.run(is_training))
        with probe.copy.start(is_training):
            expected = _reference(probe, wiring)
        require(agrees(actual, expected), "it gives other numbers than the formula")
    if absent := probe.markers.keys() & set(FURTHER_ARGUMENTS):
        actual = _hidden_states(probe.run(is_training=False, absent=absent))
        require(agrees(actual, expected), "it computes something else without some of its arguments")
    for dtype in (torch.float16, torch.bfloat16):  # some clamp their sums there, or keep them in fp32
        probe.run(is_training=True, dtype=dtype)
        require([node.op for node in probe.copy.trace.nodes] == [node.op for node in trace.nodes], f"{dtype} differs")
    return Derived.of(block, wiring, trace.called, probe.copy.read, *unknown_arguments(block, probe.markers))


def _without_scale(output: Node) -> tuple[str | None, Node]:
    """The buffer by which the block multiplies its output, if it does, and what it multiplies."""
    if output.op == "mul" and len(output.inputs) == 2 and output.inputs[1].op == "buffer":
        return output.inputs[1].path, output.inputs[0]
    return None, output


def _mixture(block: nn.Module, branch: Branch, hidden_size: int) -> MixtureFormula:
    path = branch.body.path
    inner = [(one.body, one.derived.formula) for one in branch.inner if one.derived is not None]
    stacks = [body.path.removeprefix(f"{path}.") for body, _ in inner if isinstance(body, Experts)]
    require(stacks, "its experts have no formula")
    if "input_ids" in argument_names(block.get_submodule(path)):  # it may route by them, as no `RouterFormula` does
        return under(MixtureFormula(experts=stacks[0], hidden_size=hidden_size), path)
    mlps = [relative_to(under(one, body.holder), path) for body, one in inner if isinstance(one, MlpFormula)]
    return under(
        derive_mixture(block.get_submodule(path), stacks[0], {mlp.path: mlp for mlp in mlps}, hidden_size), path
    )


def _hidden_states(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple) else output


class _BlockProbe:
    """A block's stand-in. Its arguments but the hidden states are mere markers, which it can only hand on."""

    def __init__(
        self,
        block: nn.Module,
        branches: Sequence[Branch],
        steps: Mapping[str, Formula],
        hidden_size: int,
        connections: Sequence[Connection] = (),
    ) -> None:
        self.steps = steps
        self.connections = connections
        self._names = {path: argument_names(block.get_submodule(path)) for path in steps}
        self._calls: list[tuple[str, tuple[Any, ...], dict[str, Any]]] = []
        self._results = (object(), object())  # of a mixer: its weights, and its choice of keys
        self._cache = object()
        replaced = {path: functools.partial(self._call, formula) for path, formula in steps.items()}
        for path, (op, compute) in surroundings.probes(block, branches, connections).items():
            replaced[path] = functools.partial(self._one_step, op, path, compute)
        self.copy = StandIn(block, replaced)
        for norm in self.copy.module.children():
            if isinstance(norm, Probe):
                vars(norm)["weight"] = torch.empty(0, dtype=_NORM_DTYPE)
        self.x = fixed_randn("input", ROWS, LENGTH, *surroundings.shape_of_token(connections, hidden_size))
        self.factor = fixed_randn("factor", ROWS, LENGTH, 1)

        parameters = inspect.signature(self.copy.module.forward).parameters.values()
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        _, *names = argument_names(block)
        self.markers = {name: object() for name in (*_HANDED_ON, _OTHER_KEYWORD) if takes_any or name in names}
        self.markers |= {name: object() for name in FURTHER_ARGUMENTS if name in names}
        if FACTOR_ARGUMENT in names:
            self.markers[FACTOR_ARGUMENT] = self.factor
        self._other_keywords = self.markers.keys() - names  # those that reach it in **kwargs
        cache_names = [name for taken in (names, *self._names.values()) for name in taken if name in CACHE_ARGUMENTS]
        if cache_names and (takes_any or cache_names[0] in names):
            self.markers[cache_names[0]] = self._cache
        self._required = [one.name for one in parameters if one.name in names and one.default is one.empty]

    def run(self, is_training: bool, dtype: torch.dtype = torch.float32, absent: Iterable[str] = ()) -> Any:
        """What the block's own `forward` returns."""
        self._calls.clear()
        x = self.x.to(dtype, copy=True)
        arguments = dict.fromkeys(self._required) | self.markers | dict.fromkeys(absent)
        with self.copy.start(is_training) as trace:
            trace.add(self.factor, "argument")
            return self.copy.module(trace.add(x, "input"), **arguments)

    def observed_call(self, mixer: Formula) -> MixerCall | None:
        """How the latest run called a branch's module. Raises unless that got the block's own arguments."""
        calls = [(args, kwargs) for path, args, kwargs in self._calls if path == mixer.path]
        if not isinstance(mixer, MixerFormula) and all(len(args) + len(kwargs) == 1 for args, kwargs in calls):
            return None
        require(not isinstance(mixer, MlpFormula), "it gives its MLP more than the hidden states")
        require(len(calls) == 1, "it does not call its mixer once")
        args, kwargs = calls[0]
        names = self._names[mixer.path]
        handed = dict(zip(names, args, strict=False)) | kwargs
        given = {name: one for name, one in handed.items() if name != names[0] and one is not None and one is not False}
        renamed = []
        for name, value in given.items():
            if (
                value is not (self._cache if name in CACHE_ARGUMENTS else self.markers.get(name))
                and name != "use_cache"
            ):
                sources = [source for source in FURTHER_ARGUMENTS if self.markers.get(source) is value]
                require(sources, f"it gives its mixer a {name} of its own")
                renamed.append((name, sources[0]))
        if isinstance(mixer, MixerFormula):
            require(not mixer.takes_mask or "attention_mask" in given, "it gives its mixer no mask")
            require(not mixer.takes_angles or "position_embeddings" in given, "it gives its mixer no angles")
            require(mixer.cache_layer is None or self._cache in given.values(), "it gives its mixer no cache")

        is_picked = _OTHER_KEYWORD not in kwargs and self._other_keywords & given.keys()
        require(not is_picked, "it picks its mixer's arguments from its other keywords")
        keywords = tuple(name for name in kwargs if name not in self._other_keywords)
        return MixerCall(names[: len(args)], keywords, names[0], _OTHER_KEYWORD in kwargs, tuple(renamed))

    def also_returned(self, output: Any) -> tuple[int | None, ...] | None:
        """As in `Wiring`."""
        if not isinstance(output, tuple):
            return None
        places = {id(None): None} | {id(result): place for place, result in enumerate(self._results, start=1)}
        require(all(id(value) in places for value in output[1:]), "it returns more than hidden states")
        return tuple(places[id(value)] for value in output[1:])

    def _call(self, formula: Formula, *args: Any, **kwargs: Any) -> Any:
        self._calls.append((formula.path, args, kwargs))
        x = args[0] if args else kwargs[self._names[formula.path][0]]
        y = self.copy.trace.as_one_step("branch", formula.path, functools.partial(layer_probe, formula.path), x)
        if not formula.returns_tuple:
            return y
        return (
            (y, *self._results[: 1 + formula.returns_indices]) if isinstance(formula, MixerFormula) else (y, object())
        )

    def _one_step(self, op: str, path: str, compute: Callable[..., Any], *inputs: Tensor) -> Any:
        return self.copy.trace.as_one_step(op, path, compute, *inputs)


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

    def connected(self, connections: Sequence[Connection]) -> list[tuple[Formula, Residual]]:
        """The branches of a block with several streams, by what each reads. The check shows how they are added."""
        by_path = {connection.path: connection for connection in connections}
        branches = []
        for node in (node for node in self._nodes if node.op == "branch"):
            norm_before, source = peel(node.inputs[0], "layer")
            connection = by_path[source.path] if source.op == "connection" else None
            branches.append((self._steps[node.path], Residual(path_of(norm_before), connection=connection)))
        return branches

    def _branch(self, term: Node) -> tuple[Formula, Residual, Node]:
        """The branch that gives this term of the sum, what surrounds it, and the node that it reads."""
        dropout, node = peel(term, "dropout")
        norm_after, node = peel(node, "layer")
        experts, node = surroundings.read_experts(node)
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
        return formula, replace(residual, experts=experts), node.inputs[0] if casts_input else node


def _is_stream(node: Node) -> bool:
    if node.op == "layer" and node.inputs[0].op == "add":
        return any(_is_stream(term) for term, _ in _terms(node.inputs[0]))
    return node.op == "input"


def _terms(node: Node, product: Node | None = None) -> Iterator[tuple[Node, Node | None]]:
    """The terms of a sum, each with the step that multiplies it by a number, if one does."""
    if node.op == "add" and len(node.inputs) == 2 and not node.numbers:
        for operand in node.inputs:
            yield from _terms(operand, product)
    elif product is None and node.op == "mul" and len(node.inputs) == 1:
        yield from _terms(node.inputs[0], node)
    else:
        yield node, product


def _reference(probe: _BlockProbe, wiring: Wiring) -> Tensor:
    """The formula on a stand-in's layers."""
    copy = probe.copy
    stream = source = probe.x
    for branch in wiring.branches:
        formula, around = branch.formula, branch.residual
        source = source if around.is_parallel else stream
        if around.connection is not None:
            source, write = read_streams(copy.module, around.connection, stream)
            stream = write(layer_probe(formula.path, copy.apply(around.norm_before, source)))
            continue
        y = copy.apply(around.norm_before, source)
        if isinstance(formula, MlpFormula) and not formula.path:
            y = mlp_reference(copy, formula, y, probe.factor)
        else:
            y = copy.apply(outer_layer(formula), layer_probe(formula.path, y))
        if around.experts is not None:
            y = with_experts(copy.module, around.experts, source, y)
        y = copy.drop(around.dropout, copy.apply(around.norm_after, y))
        stream = copy.apply(around.norm_of_sum, stream + value_of(copy.module, around.multiplier, 1.0) * y)
    return stream if wiring.output_scale is None else stream * member(copy.module, wiring.output_scale)
