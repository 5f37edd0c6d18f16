"""Derives the formula of an attention module.

Its layers, norms and numbers are read off the trace. The order of a packed layer's heads and the form of RoPE are
found by trying each against the keys and values that the module gives its cache.
"""

import inspect
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from oslo.compat.transformers_private import attention_implementation
from oslo.families.answer import Mismatch, require
from oslo.families.assumptions import CACHE_ARGUMENTS, Derived, argument_names, unknown_arguments
from oslo.families.derivation.stand_in import LENGTH, ROWS, StandIn, cache_layer, traced_input
from oslo.families.derivation.trace import NamedNumber, Node, Trace, agrees, as_number, dropout_of, path_of, peel
from oslo.families.description import Packed
from oslo.families.formula import Number
from oslo.kernels.attention_interface import unrouted_config
from oslo.mixers.attention.formula import Angles, AttentionFormula, NormInput, PositionScale, QkNorm, Rotary
from oslo.mixers.attention.fused import window_of
from oslo.mixers.attention.trial import AttentionCall, RecordingCache, tables_for

_HEAD_DIM_NAMES = ("head_dim", "head_size", "attention_head_size", "key_value_proj_dim")
_SHAPE_ERRORS = (RuntimeError, IndexError, ValueError, TypeError)  # what tables that do not fit raise


def derive_attention(module: nn.Module) -> Derived[AttentionFormula]:
    """What an attention module computes, with paths that start at it."""
    require("attention_mask" in argument_names(module), "its attention takes no attention_mask")
    copy = StandIn(module)
    has_cache = any(name in CACHE_ARGUMENTS for name in argument_names(module))
    call = AttentionCall(copy, traced_input(module), None, has_cache)

    failure: Exception = Mismatch("its attention does not run on a mask, a KV cache and RoPE's tables alone")
    for angles in (Angles.IN_HALVES, Angles.IN_PAIRS, Angles.ONCE):
        for pairs in _likely_pairs(module):
            call.tables = tables_for(angles, pairs)
            try:
                output, trace, cache = call.run()
            except _SHAPE_ERRORS:
                continue
            try:
                formula = _matching(call, _read(copy, output, trace, cache), angles, cache, output[0])
            except Mismatch as error:
                failure = error
                break  # a module that takes this width must be right at it
            formula = _checked_in_other_calls(module, call, formula)
            return Derived.of(module, formula, trace.called, copy.read, *unknown_arguments(module))
    raise failure


def head_dim_of(attention: nn.Module) -> int | None:
    """The size of a head, if the module keeps it under a usual name."""
    for name in _HEAD_DIM_NAMES:
        if value := getattr(attention, name, None):
            return value if isinstance(value, int) else None
    return None


def _likely_pairs(module: nn.Module) -> list[int]:
    """How many pairs RoPE may turn. A part of a head comes first: a module that takes any width has to show it."""
    head_dim = head_dim_of(module) or 2
    sizes = [value for value in vars(module).values() if type(value) is int and 2 <= value < head_dim]
    partial = [max(2, head_dim // 4)] if head_dim > 4 else []
    return list(dict.fromkeys([*partial, head_dim // 2, *(size // 2 for size in sizes)]))


def _read(copy: StandIn, output: Any, trace: Trace, cache: RecordingCache) -> AttentionFormula:
    """All of the formula but its packing and the form of its RoPE."""
    require(isinstance(output, tuple) and len(output) == 2, "its attention does not return an output and weights")
    require(len(cache.updates) <= 1, "its attention updates the cache twice")
    softmaxes = list(trace.with_op("softmax"))
    require(len(softmaxes) == 1 and len(softmaxes[0].shape) == 4, "its attention is not one softmax over heads")
    (softmax,) = softmaxes
    in_scores = softmax.history()

    output_dropout, node = peel(trace.node_of(output[0]), "dropout")
    out, node = peel(node, "linear")
    inner_norm, attended = peel(node, "layer")
    in_gate = {earlier for node in trace.with_op("sigmoid") for earlier in node.history()} - in_scores
    layers = [node for node in trace.with_op("linear") if node is not out]
    require(
        all(node.inputs[0].op == "input" for node in layers), "its queries, keys or values come from several layers"
    )
    gate = next((node for node in layers if node in in_gate), None) if len(layers) in (2, 4) else None
    in_keys = trace.node_of(cache.updates[0][0]).history() if cache.updates else set()
    qkv = sorted(
        (node for node in layers if node is not gate), key=lambda node: (node not in in_scores, node in in_keys)
    )
    require(len(qkv) in (1, 3), "its attention has other layers than for queries, keys and values")

    heads = softmax.shape[1]
    head_dim = math.prod(attended.shape) // (ROWS * LENGTH * heads)
    # Some models apply their sinks by a sigmoid too, which has one value for a head.
    gates_each_feature = any(math.prod(node.shape) == math.prod(attended.shape) for node in trace.with_op("sigmoid"))
    has_gate_in_queries = gate is None and len(qkv) == 3 and gates_each_feature
    query_width = heads * head_dim * (2 if has_gate_in_queries else 1)
    kv_heads, rest = divmod(sum(node.shape[-1] for node in qkv) - query_width, 2 * head_dim)
    require(kv_heads > 0 and not rest and not heads % kv_heads, "its queries, keys and values differ in head size")

    clamp = next(trace.with_op("clamp"), None)
    position_scale = PositionScale.of(copy.module)
    steps = [node for node in trace.nodes if node in in_scores]
    if position_scale is not None:  # whose own steps read no hidden states
        steps = [node for node in steps if any(earlier.op == "linear" for earlier in node.history())]
    scale, query_scale, softcap = _score_factors(steps)
    dropouts = [node for node in trace.with_op("dropout") if node is not output_dropout]
    parameters = [node for node in attended.history() if node.op == "parameter"]
    require(len(dropouts) <= 1, "its attention has more dropouts than the formula")
    require([tuple(node.shape) for node in parameters] in ([], [(heads,)]), "its attention has parameters of its own")
    has_rotary = any(node.path == "position_embeddings" for node in in_scores)
    return AttentionFormula(
        returns_tuple=True,
        qkv=tuple(node.path for node in qkv),
        out=path_of(out),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        scale=scale,
        cache_layer=cache_layer(copy.module, cache.updates[0][2]) if cache.updates else None,
        clip=None if clamp is None else as_number(max(clamp.numbers)),
        query_scale=query_scale,
        position_scale=position_scale,
        qk_norm=_qk_norm([node for node in trace.with_op("layer") if node in in_scores], in_keys),
        rotary=Rotary(Angles.IN_HALVES) if has_rotary else None,
        softcap=softcap,
        sinks=parameters[0].path if parameters else None,
        own_window=_own_window(copy.module),
        dropout=dropout_of(dropouts[0]) if dropouts else None,
        gate=path_of(gate),
        has_gate_in_queries=has_gate_in_queries,
        inner_norm=path_of(inner_norm),
        output_dropout=dropout_of(output_dropout),
    )


def _score_factors(steps: list[Node]) -> tuple[Number, Number | None, Number | None]:
    """The scale, the query scale and the soft cap, from the steps that lead to the softmax."""
    scalings = [node for node in steps if node.op in ("mul", "div") and node.numbers]
    softcap = None
    if tanh := next((node for node in steps if node.op == "tanh"), None):
        require(tanh.inputs[0] in scalings, "its scores are capped in another way")
        softcap = as_number(tanh.inputs[0].numbers[0])
        scalings = [node for node in scalings if steps.index(node) < steps.index(tanh.inputs[0])]

    factors: list[Number] = []
    constant = 1.0
    for node in scalings:
        number = node.numbers[0]
        if node.op == "mul" and isinstance(number, NamedNumber):
            factors.append(as_number(number))
        else:
            constant *= number if node.op == "mul" else 1 / number
    if constant != 1.0 or not factors:
        factors.append(constant)
    require(len(factors) <= 2, "its scores have more than two factors")
    return factors[0], factors[1] if len(factors) == 2 else None, softcap


def _qk_norm(norms: list[Node], in_keys: set[Node]) -> QkNorm | None:
    if not norms:
        return None
    require(len(norms) == 2, "its queries and keys do not have one norm each")
    query, key = sorted(norms, key=lambda node: node in in_keys)
    if len(query.shape) == 3:
        layout = NormInput.ALL_HEADS
    else:
        layout = NormInput.TOKEN_MAJOR if query.shape[1] == LENGTH else NormInput.HEAD_MAJOR
    is_after_rotary = any(node.path == "position_embeddings" for node in query.history())
    return QkNorm(query.path, key.path, layout, is_after_rotary)


def _own_window(module: nn.Module) -> int | None:
    """The window of the causal rule that the module keeps as a buffer, if it does."""
    buffers = [buffer for buffer in module.buffers(recurse=False) if not buffer.is_floating_point()]
    if not buffers:
        return None
    window = window_of(buffers[0])
    require(window is not None, "its attention has a buffer that is no causal rule")
    return window


def _matching(
    call: AttentionCall, outline: AttentionFormula, angles: Angles, cache: RecordingCache, output: Tensor
) -> AttentionFormula:
    """The outline with the packing and the RoPE that give the module's own keys, values and output."""

    def fills_cache_alike(formula: AttentionFormula, index: int) -> bool:
        with call.copy.start(call.is_training):
            _, *keys_and_values = call.heads(formula)
        return all(agrees((k, v)[index], keys_and_values[index]) for k, v, _ in cache.updates)

    if outline.rotary is not None and call.tables is not None:
        pairs = call.tables[0].shape[-1] // (1 if angles is Angles.ONCE else 2)
        require(2 * pairs <= outline.head_dim, "its RoPE has another form")
    for packing in _packings(outline):
        if not fills_cache_alike(replace(outline, qkv=packing, rotary=None), index=1):
            continue
        for rotary in _rotaries(angles) if outline.rotary else [None]:
            formula = replace(outline, qkv=packing, rotary=rotary)
            if fills_cache_alike(formula, index=0) and agrees(output, call.by_formula(formula)):
                return formula
    raise Mismatch("its attention gives other numbers than the formula")


def _packings(formula: AttentionFormula) -> Iterator[Packed | tuple[str, ...]]:
    if len(formula.inputs) == 3:
        yield formula.qkv
        return
    divisors = [parts for parts in range(1, formula.kv_heads + 1) if formula.kv_heads % parts == 0]
    for order in itertools.permutations("qkv"):
        yield from (Packed(formula.inputs[0], "".join(order), parts) for parts in divisors)


def _rotaries(angles: Angles) -> Iterator[Rotary]:
    for is_reversed, has_sin_first, is_interleaved in itertools.product((False, True), repeat=3):
        yield Rotary(angles, is_interleaved, has_sin_first, is_reversed)


def _checked_in_other_calls(module: nn.Module, call: AttentionCall, formula: AttentionFormula) -> AttentionFormula:
    """Checks the formula in evaluation without a cache, and under SDPA. Notes whether RoPE's tables may be absent."""
    call = replace(call, is_training=False, has_cache=False)
    require(agrees(call.run()[0][0], call.by_formula(formula)), "its attention changes with its mode")
    if "config" in vars(module) and not _holds_under_sdpa(call, formula):
        require(attention_implementation(unrouted_config(module)) != "sdpa", "its attention changes with its mode")
        formula = replace(formula, is_only_eager=True)

    if formula.rotary is None or "position_embeddings" not in inspect.signature(call.copy.module.forward).parameters:
        return formula
    call = replace(call, tables=None)
    try:
        is_optional = agrees(call.run()[0][0], call.by_formula(formula))
    except _SHAPE_ERRORS:
        is_optional = False
    return replace(formula, rotary=replace(formula.rotary, is_optional=is_optional))


def _holds_under_sdpa(call: AttentionCall, formula: AttentionFormula) -> bool:
    call = replace(call, implementation="sdpa")
    try:
        return agrees(call.run()[0][0], call.by_formula(formula))
    except Exception:  # a module that was not written for SDPA may fail in any way
        return False
