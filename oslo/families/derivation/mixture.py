"""Derives the formula of a mixture of experts, and that of its stack of experts."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oslo.compat.linear import feature_counts, is_linear
from oslo.compat.transformers_private import GATE_METHOD, has_default_gate
from oslo.families.answer import Mismatch, require
from oslo.families.assumptions import Derived
from oslo.families.derivation.recall import recall
from oslo.families.derivation.stand_in import LENGTH, ROWS, StandIn, fixed_randn, layer_probe, linear_probe
from oslo.families.derivation.trace import agrees
from oslo.families.formula import (
    ExpertsFormula,
    MixtureFormula,
    MlpFormula,
    RouterFormula,
    base_layer,
    joined,
    member,
    relative_to,
    under,
)
from oslo.kernels.activation import Activation
from oslo.kernels.experts import WidensWeights

_DECLARED = ("has_gate", "has_bias", "is_transposed", "has_post_expert_norm", "act_fn", GATE_METHOD)
_FUNCTIONS: dict[object, Activation] = {F.silu: Activation.SILU, F.relu: Activation.RELU}
_SCALES = (1.0, 0.1, 10.0)  # of the tokens: near ties and wide gaps between the experts' scores both occur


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


class _MixtureStandIn(StandIn):
    """Looks into the router, which multiplies by its weight itself."""

    def is_layer(self, module: nn.Module) -> bool:
        return False

    def logits(self, path: str, x: Tensor) -> Tensor:
        """The router's logits, whether it is a linear layer or not."""
        owner = member(self.module, path.rpartition(".")[0])
        return F.linear(x, owner.weight, getattr(owner, "bias", None)) if hasattr(owner, "weight") else owner(x)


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
        routed.append((expert_ids, weights, layer_probe(experts, x)))
        return routed[-1][2].clone()

    copy = _MixtureStandIn(module, {experts: call_experts, **{path: partial(layer_probe, path) for path in mlps}})
    x = fixed_randn("input", ROWS, LENGTH, hidden_size) * torch.tensor(_SCALES).view(ROWS, 1, 1)
    copy.start(is_training=False)
    output = copy.module(x.clone())
    formula = MixtureFormula(experts=experts, returns_tuple=isinstance(output, tuple))
    if len(routed) != 1:
        return formula
    expert_ids, weights, from_experts = routed[0]
    tokens = x.flatten(0, 1)
    rest = (output[0] if formula.returns_tuple else output).reshape(tokens.shape)
    try:
        router = _router(module, copy, tokens, expert_ids, weights.float())
        return _with_shared(replace(formula, router=router), module, mlps, tokens, rest, from_experts)
    except Mismatch:
        return formula


def present_mixture(block: nn.Module, formula: MixtureFormula, hidden_size: int) -> MixtureFormula:
    """The formula of the block's mixture with the settings that it has now. Its layers may have adapters."""
    module = block.get_submodule(formula.path)
    known = relative_to(formula, formula.path)
    mlps = {} if known.shared is None else {known.shared.path: known.shared}
    found = recall(
        (known.experts, known.shared), module, lambda: derive_mixture(module, known.experts, mlps, hidden_size)
    )
    return replace(formula, router=None) if found.finding is None else under(found.finding, formula.path)


def _router(module: nn.Module, copy: _MixtureStandIn, x: Tensor, expert_ids: Tensor, weights: Tensor) -> RouterFormula:
    """The router that gives these choices and weights, both (tokens, top_k)."""
    require(expert_ids.ndim == 2 and expert_ids.shape == weights.shape, "it routes in another shape")
    expert_ids, order = expert_ids.sort(-1)
    weights = weights.gather(-1, order)
    for router in _routers(module, copy, x.shape[-1], top_k=weights.shape[-1]):
        logits = copy.logits(router.weight, x)
        scores = logits.sigmoid() if router.is_sigmoid else logits.softmax(-1)
        selection_bias = member(copy.module, router.selection_bias).flatten() if router.selection_bias else 0
        if logits.shape[-1] < router.top_k or logits.shape[-1] <= expert_ids.max():
            continue
        ranking = scores + selection_bias
        chosen = scores.gather(-1, expert_ids)
        if not agrees(ranking.gather(-1, expert_ids).sum(-1), ranking.topk(router.top_k).values.sum(-1)):
            continue
        if router.normalizes:
            chosen = chosen / chosen.sum(-1, keepdim=True)
        scale = float(f"{weights.sum() / chosen.sum():.6g}")
        if agrees(weights, scale * chosen):
            return replace(router, scale=_exact(scale, module))
    raise Mismatch("its router has another form")


def _exact(scale: float, module: nn.Module) -> float:
    """The number that a measured scale stands for."""
    numbers = [value for part in module.modules() for value in vars(part).values() if type(value) in (int, float)]
    exact = next((number for number in (1, *numbers) if abs(number - scale) <= 1e-4 * abs(scale)), None)
    require(exact is not None, "its routing weights have a factor that is no attribute")
    return float(exact or 0)


def _routers(module: nn.Module, copy: StandIn, hidden_size: int, top_k: int) -> Iterator[RouterFormula]:
    """Each router that the module's tensors could make."""
    settings = {name: value for part in module.modules() for name, value in vars(part).items() if type(value) is int}
    has_groups = any("group" in name and value > 1 for name, value in settings.items())
    require(not has_groups, "it chooses among groups of experts")  # which a few tokens need not show
    tensors = dict(itertools.chain(copy.module.named_parameters(), copy.module.named_buffers()))
    for path, owner in module.named_modules():
        weight = dict(owner.named_parameters(recurse=False)).get("weight")
        is_seen = joined(path, "weight") in tensors or (is_linear(owner) and path in dict(copy.module.named_modules()))
        if not path or not is_seen or weight is None or weight.shape[1:] != (hidden_size,):
            continue
        bias = joined(path, "bias") if getattr(owner, "bias", None) is not None else None
        by_expert = [name for name, tensor in tensors.items() if tensor.numel() == len(weight) and name != bias]
        for selection_bias, is_sigmoid, normalizes in itertools.product(
            [*by_expert, None], (False, True), (True, False)
        ):
            yield RouterFormula(joined(path, "weight"), top_k, is_sigmoid, normalizes, 1.0, bias, selection_bias)


def _with_shared(
    formula: MixtureFormula,
    module: nn.Module,
    mlps: Mapping[str, MlpFormula],
    x: Tensor,
    output: Tensor,
    routed: Tensor,
) -> MixtureFormula:
    """Adds the shared MLP that accounts for the rest of the output. All tensors are (tokens, hidden_size)."""
    require(routed.shape == output.shape, "its experts read other tokens")
    if agrees(output, routed):
        return formula
    layers = {path: base_layer(layer) for path, layer in module.named_children()}
    gates = [path for path, layer in layers.items() if is_linear(layer) and feature_counts(layer)[1] == 1]
    for (path, mlp), gate in itertools.product(mlps.items(), [None, *gates]):
        factor = 1 if gate is None else linear_probe(gate, 1, x).sigmoid()
        if mlp.out is not None and agrees(output, routed + factor * layer_probe(path, x)):
            return replace(formula, shared=mlp, shared_gate=gate)
    raise Mismatch("it adds something else to its experts' output")
