"""Derives the formula of a mixture of experts, and that of its stack of experts."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from oslo.compat.linear import feature_counts, is_linear
from oslo.compat.transformers_private import GATE_METHOD, has_default_gate
from oslo.families.answer import Mismatch, require
from oslo.families.assumptions import Derived
from oslo.families.derivation.recall import recall
from oslo.families.derivation.router import RouterStandIn, find_router, routed_tokens
from oslo.families.derivation.stand_in import StandIn, layer_probe, linear_probe
from oslo.families.derivation.trace import agrees
from oslo.families.formula import (
    ExpertsFormula,
    MixtureFormula,
    MlpFormula,
    base_layer,
    relative_to,
    under,
)
from oslo.kernels.activation import Activation
from oslo.kernels.experts import WidensWeights

_DECLARED = ("has_gate", "has_bias", "is_transposed", "has_post_expert_norm", "act_fn", GATE_METHOD)
_FUNCTIONS: dict[object, Activation] = {F.silu: Activation.SILU, F.relu: Activation.RELU}


def derive_experts(stack: nn.Module) -> Derived[ExpertsFormula]:
    """A stack's formula, from what it declares to transformers' grouped products."""
    require(not stack.has_post_expert_norm, "its experts end with a norm")
    up = "gate_up_proj" if stack.has_gate else "up_proj"
    biases = (f"{up}_bias", "down_proj_bias") if stack.has_bias else (None, None)
    names = stack.weight_names() if isinstance(stack, WidensWeights) else {name for name, _ in stack.named_parameters()}
    require(names == {up, "down_proj", *filter(None, biases)}, "its experts have other parameters than two layers'")
    activation: str | Activation | None = None
    if not stack.has_gate or has_default_gate(stack):
        activation = "act_fn" if isinstance(stack.act_fn, nn.Module) else _FUNCTIONS.get(stack.act_fn)
        require(activation is not None, "its experts' activation has no kernel")
    formula = ExpertsFormula(up, "down_proj", bool(stack.has_gate), bool(stack.is_transposed), activation, *biases)
    return Derived(formula, read=_DECLARED)


def derive_mixture(module: nn.Module, experts: str, mlps: Mapping[str, MlpFormula], hidden_size: int) -> MixtureFormula:
    """What a module that holds a stack of experts computes. Its own `forward` always runs, so little need be known.

    Args:
        module: takes one tensor.
        experts: the stack's path in it.
        mlps: the MLPs in it, by path.
        hidden_size: the width of its input.
    """
    routed: list[tuple[Tensor, Tensor, Tensor]] = []

    def call_experts(*args: Tensor, **kwargs: Tensor) -> Tensor:
        x, expert_ids, weights = (*args, *kwargs.values())
        routed.append((x, expert_ids, weights))
        return layer_probe(experts, x)

    def choices() -> tuple[Tensor, Tensor]:
        copy.module(x.clone())
        return routed[-1][1:]

    copy = RouterStandIn(module, {experts: call_experts, **{path: partial(layer_probe, path) for path in mlps}})
    x = routed_tokens(hidden_size)
    copy.start(is_training=False)
    output = copy.module(x.clone())
    formula = MixtureFormula(experts=experts, hidden_size=hidden_size, returns_tuple=isinstance(output, tuple))
    if len(routed) != 1:
        return formula
    tokens = x.flatten(0, 1)
    rest = (output[0] if formula.returns_tuple else output).reshape(tokens.shape)
    try:
        latent, from_experts = _around_experts(module, copy, experts, tokens, routed[0][0])
        found = replace(formula, router=find_router(module, copy, tokens, choices), latent=latent)
        return _with_shared(found, module, mlps, tokens, rest, from_experts)
    except Mismatch:
        return formula


def present_mixture(block: nn.Module, formula: MixtureFormula) -> MixtureFormula:
    """The formula of the block's mixture with the settings that it has now. Its layers may have adapters."""
    module = block.get_submodule(formula.path)
    known = relative_to(formula, formula.path)
    mlps = {} if known.shared is None else {known.shared.path: known.shared}
    found = recall(
        (known.experts, known.shared), module, lambda: derive_mixture(module, known.experts, mlps, known.hidden_size)
    )
    return replace(formula, router=None) if found.finding is None else under(found.finding, formula.path)


def _linear_layers(module: nn.Module) -> dict[str, tuple[int, int]]:
    """The widths of the input and the output of each among its children, by path."""
    layers = {path: base_layer(layer) for path, layer in module.named_children()}
    return {path: feature_counts(layer) for path, layer in layers.items() if is_linear(layer)}


def _around_experts(
    module: nn.Module, copy: StandIn, experts: str, x: Tensor, given: Tensor
) -> tuple[tuple[str, str] | None, Tensor]:
    """The layers before and after experts that were `given` another input than x, and what comes of the experts."""
    if given.shape == x.shape and agrees(given, x):
        return None, layer_probe(experts, x)
    widths, layers = (x.shape[-1], given.shape[-1]), _linear_layers(module)
    for before, after in itertools.permutations(layers, 2):
        if layers[before] == widths == layers[after][::-1] and agrees(given, copy.apply(before, x)):
            return (before, after), copy.apply(after, layer_probe(experts, given))
    raise Mismatch("its experts read other tokens")


def _with_shared(
    formula: MixtureFormula,
    module: nn.Module,
    mlps: Mapping[str, MlpFormula],
    x: Tensor,
    output: Tensor,
    routed: Tensor,
) -> MixtureFormula:
    """Adds the shared MLP that accounts for the rest of the output. All tensors are (tokens, hidden_size)."""
    if agrees(output, routed):
        return formula
    gates = [path for path, (_, outputs) in _linear_layers(module).items() if outputs == 1]
    for (path, mlp), gate in itertools.product(mlps.items(), [None, *gates]):
        factor = 1 if gate is None else linear_probe(gate, 1, x).sigmoid()
        if mlp.out is not None and agrees(output, routed + factor * layer_probe(path, x)):
            return replace(formula, shared=mlp, shared_gate=gate)
    raise Mismatch("it adds something else to its experts' output")
