"""Derives how a block joins its attention and its feed-forward branch, each of which is one step of its trace."""

import functools
import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from oslo.compat.linear import feature_counts
from oslo.fusion.base import CACHE_ARGUMENTS, BlockCall, Derived, argument_names, unknown_arguments
from oslo.fusion.derivation.mlp import mlp_reference, read_mlp
from oslo.fusion.derivation.stand_in import LENGTH, ROWS, StandIn, fixed_randn, layer_probe
from oslo.fusion.derivation.trace import Node, NoFormulaError, as_number, dropout_of, is_close, path_of, peel, require
from oslo.fusion.formula import (
    AttentionFormula,
    BlockFormula,
    MixtureFormula,
    MlpFormula,
    Residual,
    outer_layer,
    value_of,
)

Branch = AttentionFormula | MlpFormula | MixtureFormula

_HANDED_ON = ("attention_mask", "position_embeddings", "position_ids")
_OTHER_KEYWORD = "an_option_for_attention"


def derive_block(
    block: nn.Module, attention: AttentionFormula, others: Mapping[str, MlpFormula | MixtureFormula]
) -> tuple[Derived[BlockFormula], BlockCall]:
    """What a block computes, and how it calls its attention.

    Args:
        block: one transformer layer.
        attention: its attention's formula, with paths that start at the block.
        others: likewise the modules that may be its feed-forward branch, by path.
    """
    probe = _BlockProbe(block, attention, others)
    output = probe.run(is_training=True)
    trace = probe.copy.trace
    call = probe.observed_call(output)
    formula = _read(trace.node_of(_hidden_states(output)), {attention.path: attention, **others})

    for is_training in (True, False):
        actual = _hidden_states(probe.run(is_training))
        with probe.copy.start(is_training):
            expected = _reference(probe.copy, formula, probe.x)
        require(is_close(actual, expected), "it gives other numbers than the formula")
    for dtype in (torch.float16, torch.bfloat16):  # some clamp their sums there, or keep them in fp32
        probe.run(is_training=True, dtype=dtype)
        require([node.op for node in probe.copy.trace.nodes] == [node.op for node in trace.nodes], f"{dtype} differs")
    return Derived.of(block, formula, trace.called, probe.copy.read, unknown_arguments(block)), call


def _hidden_states(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple) else output


class _BlockProbe:
    """A block's stand-in. Its arguments but the hidden states are mere markers, which it can only hand on."""

    def __init__(
        self, block: nn.Module, attention: AttentionFormula, others: Mapping[str, MlpFormula | MixtureFormula]
    ) -> None:
        self._attention = attention
        self._attention_names = argument_names(block.get_submodule(attention.path))
        self._attention_calls: list[tuple[tuple[Any, ...], dict[str, Any]]] = []
        self._weights = object()
        self._cache = object()

        replaced: dict[str, Any] = {attention.path: self._call_attention}
        for path, formula in others.items():
            replaced[path] = functools.partial(self._call_feed_forward, formula)
        self.copy = StandIn(block, replaced)
        hidden_size, _ = feature_counts(block.get_submodule(attention.qkv[0]))
        self.x = fixed_randn("input", ROWS, LENGTH, hidden_size)

        parameters = inspect.signature(self.copy.module.forward).parameters.values()
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        _, *names = argument_names(block)
        self._markers = {name: object() for name in (*_HANDED_ON, _OTHER_KEYWORD) if takes_any or name in names}
        self._other_keywords = self._markers.keys() - names  # those that reach it in **kwargs
        cache_names = [name for name in (*names, *self._attention_names) if name in CACHE_ARGUMENTS]
        if cache_names and (takes_any or cache_names[0] in names):
            self._markers[cache_names[0]] = self._cache
        self._required = [one.name for one in parameters if one.name in names and one.default is one.empty]

    def run(self, is_training: bool, dtype: torch.dtype = torch.float32) -> Any:
        """What the block's own `forward` returns."""
        self._attention_calls.clear()
        x = self.x.to(dtype, copy=True)
        with self.copy.start(is_training) as trace:
            return self.copy.module(trace.add(x, "input"), **dict.fromkeys(self._required) | self._markers)

    def observed_call(self, output: Any) -> BlockCall:
        """How the latest run called attention. Raises unless that got the block's own arguments under their names."""
        require(len(self._attention_calls) == 1, "it does not call its attention once")
        args, kwargs = self._attention_calls[0]
        _, *others = (dict(zip(self._attention_names, args, strict=False)) | kwargs).items()
        given = {name: value for name, value in others if value is not None and value is not False}
        for name, value in given.items():
            is_same = value is (self._cache if name in CACHE_ARGUMENTS else self._markers.get(name))
            require(is_same or name == "use_cache", f"it gives attention a {name} of its own")
        require("attention_mask" in given, "it gives attention no mask")
        require(self._attention.rotary is None or "position_embeddings" in given, "it gives attention no angles")
        require(self._attention.cache_layer is None or self._cache in given.values(), "it gives attention no cache")

        is_picked = _OTHER_KEYWORD not in kwargs and self._other_keywords & given.keys()
        require(not is_picked, "it picks attention's arguments from its other keywords")

        rest = output[1:] if isinstance(output, tuple) else ()
        require(all(value is None or value is self._weights for value in rest), "it returns more than hidden states")
        return BlockCall(
            positional=self._attention_names[: len(args)],
            keywords=tuple(name for name in kwargs if name not in self._other_keywords),
            input_name=self._attention_names[0],
            hands_on_others=_OTHER_KEYWORD in kwargs,
            returns_weights=tuple(value is self._weights for value in rest) if isinstance(output, tuple) else None,
        )

    def _call_attention(self, *args: Any, **kwargs: Any) -> tuple[Tensor, object]:
        x = args[0] if args else kwargs[self._attention_names[0]]
        self._attention_calls.append((args, kwargs if args else {self._attention_names[0]: x} | kwargs))
        return self._step(self._attention.path, x), self._weights

    def _call_feed_forward(self, formula: MlpFormula | MixtureFormula, x: Tensor) -> Any:
        y = self._step(formula.path, x)
        return (y, object()) if isinstance(formula, MixtureFormula) and formula.returns_tuple else y

    def _step(self, path: str, x: Tensor) -> Tensor:
        return self.copy.trace.as_one_step("branch", path, functools.partial(layer_probe, path), x)


def _terms(node: Node) -> list[Node]:
    if node.op == "add" and len(node.inputs) == 2 and not node.numbers:
        return [term for operand in node.inputs for term in _terms(operand)]
    return [node]


def _read(output: Node, branches: Mapping[str, Branch]) -> BlockFormula:
    """The block whose hidden states end at this node."""
    last_norm, total = peel(output, "layer")
    terms = _terms(total)
    first_norm = next((term for term in terms if term.op == "layer" and term.inputs[0].op == "add"), None)
    if first_norm is not None:
        terms = [*_terms(first_norm.inputs[0]), *(term for term in terms if term is not first_norm)]
    found = [_read_branch(term, branches, first_norm) for term in terms if term.op != "input"]
    require(len(terms) == 3 and len(found) == 2, "it is not its input plus two branches")

    found.sort(key=lambda branch: not isinstance(branch[0], AttentionFormula))
    (attention, around_attention, _), (feed_forward, around_feed_forward, source) = found
    if not isinstance(attention, AttentionFormula) or isinstance(feed_forward, AttentionFormula):
        raise NoFormulaError("its branches are not attention and a feed-forward one")
    has_down = isinstance(feed_forward, MixtureFormula) or feed_forward.down is not None
    require(attention.out is not None and has_down, "a branch has no last layer")
    return BlockFormula(
        attention,
        replace(around_attention, norm_of_sum=path_of(first_norm)),
        feed_forward,
        replace(around_feed_forward, norm_of_sum=path_of(last_norm)),
        is_parallel=source.op == "input",
    )


def _read_branch(term: Node, branches: Mapping[str, Branch], first_norm: Node | None) -> tuple[Branch, Residual, Node]:
    """The branch that gives this term of the residual sum, what surrounds it, and the node that it reads."""
    product, node = peel(term, "mul")
    dropout, node = peel(node, "dropout")
    norm_after, node = peel(node, "layer")
    last_layer, inner = peel(node, "linear")
    body: Branch
    if inner.op == "branch":
        body = branches[inner.path]
        node = inner.inputs[0]
        if isinstance(body, AttentionFormula) and body.out is None:
            body = replace(body, out=path_of(last_layer))
        elif isinstance(body, MlpFormula) and body.down is None:
            body = replace(body, down=path_of(last_layer))
        else:
            require(last_layer is None, "a branch is followed by another linear layer")
    else:
        body, node = read_mlp(node)
        require("." not in body.columns[0], "its feed-forward module has no formula")

    norm_before = None
    if node is not first_norm:
        norm_before, node = peel(node, "layer")
    multiplier = None if product is None else as_number(product.numbers[0])
    return body, Residual(path_of(norm_before), path_of(norm_after), dropout_of(dropout), multiplier), node


def _reference(copy: StandIn, formula: BlockFormula, x: Tensor) -> Tensor:
    """The formula on a stand-in's layers."""

    def with_branch(body: Branch, around: Residual, source: Tensor, stream: Tensor) -> Tensor:
        y = copy.apply(around.norm_before, source)
        if isinstance(body, MlpFormula) and not body.path:
            y = mlp_reference(copy, body, y)
        else:
            y = layer_probe(body.path, y)
            y = copy.apply(outer_layer(body), y)
        y = copy.drop(around.dropout, copy.apply(around.norm_after, y))
        return copy.apply(around.norm_of_sum, stream + value_of(copy.module, around.multiplier, 1.0) * y)

    middle = with_branch(formula.attention, formula.around_attention, x, x)
    return with_branch(formula.feed_forward, formula.around_feed_forward, x if formula.is_parallel else middle, middle)
