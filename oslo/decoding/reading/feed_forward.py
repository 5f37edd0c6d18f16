"""Reads MLPs and mixtures of experts."""

import math

from torch import nn

from oslo.decoding import layout
from oslo.decoding.reading.layers import (
    DROPS_OUT,
    LayerReader,
    Unsupported,
    fused_module,
    is_row_parallel,
    norm_at,
    plain_tensor,
    read_activation,
    read_norm,
    refuse_dropout,
    required_tensor,
    tensor_at,
)
from oslo.families import formula as formulas
from oslo.families.derivation.gate import present_gate
from oslo.families.derivation.mixture import present_mixture
from oslo.families.derivation.router import present_router
from oslo.families.formula import member, value_of
from oslo.kernels.activation import Activation
from oslo.parallel.tensor.experts import ExpertParallel


def read_mlp(layers: LayerReader, block: nn.Module, formula: formulas.MlpFormula) -> layout.NativeMlp:
    if formula.path:
        fused_module(block, formula)
    refuse_dropout(block, formula.dropout, formula.output_dropout)
    *columns, down = layers.linears(block, [*formula.columns, formula.out])
    is_gated = formula.is_gated and not formula.takes_factor
    gating = layout.NativeGating(limit=value_of(block, formula.limit, math.inf)) if is_gated else None
    activation, inner_norm = read_activation(block, formula.activation), norm_at(block, formula.inner_norm)
    return layout.NativeMlp(columns, down, activation, gating, inner_norm, formula.takes_factor)


def is_divided(block: nn.Module, experts: str) -> bool:
    """Whether the stack at this path holds only a tensor rank's experts."""
    return isinstance(member(block, experts), ExpertParallel)


def read_mixture(layers: LayerReader, block: nn.Module, formula: formulas.MixtureFormula) -> layout.NativeMixture:
    experts = _experts(layers, member(block, formula.experts))
    formula = present_mixture(block, formula)
    if formula.router is None:
        raise Unsupported(f"{type(member(block, formula.path)).__name__} chooses experts in a way of its own")
    if member(block, formula.path).training:  # some routers then add noise
        raise Unsupported(DROPS_OUT)
    is_split = is_divided(block, formula.experts)
    if formula.shared is not None and is_row_parallel(block, formula.shared.out) != is_split:
        raise Unsupported("tensor ranks divide only some of the experts")
    to_latent, from_latent = (member(block, path) for path in formula.latent) if formula.latent else (None, None)
    return layout.NativeMixture(
        router=_router(layers, block, formula.router, formula.experts),
        experts=experts,
        shared=None if formula.shared is None else read_mlp(layers, block, formula.shared),
        shared_gate=None if formula.shared_gate is None else layers.linear(member(block, formula.shared_gate)),
        to_latent=None if to_latent is None else layers.linear(to_latent),
        from_latent=None if from_latent is None else layers.linear(from_latent),
        sums_latents=is_split and from_latent is not None,
    )


def read_experts_beside(
    layers: LayerReader, block: nn.Module, beside: formulas.ExpertsBeside
) -> layout.NativeExpertsBeside:
    module = member(block, beside.router)
    found = present_router(module)
    if found is None:
        raise Unsupported(f"{type(module).__name__} chooses experts in a way of its own")
    if module.training:
        raise Unsupported(DROPS_OUT)
    normed = formulas.under(found, beside.router)
    router = _router(layers, block, normed.router, beside.experts)
    router = router._replace(logit_scale=normed.factor, expert_scales=required_tensor(block, normed.expert_scales))
    return layout.NativeExpertsBeside(
        mixture=layout.NativeMixture(router, _experts(layers, member(block, beside.experts))),
        norm_of_body=read_norm(member(block, beside.norm_of_body)),
        router_norm=read_norm(member(block, normed.norm))._replace(weight=required_tensor(block, normed.gains)),
        norm_before=read_norm(member(block, beside.norm_before)),
        norm_after=read_norm(member(block, beside.norm_after)),
        is_partial=is_divided(block, beside.experts),
    )


def _router(layers: LayerReader, block: nn.Module, router: formulas.RouterFormula, experts: str) -> layout.NativeRouter:
    weight = required_tensor(block, router.weight)
    if not layers.is_only_its_weights(member(block, router.weight.rpartition(".")[0])):
        raise Unsupported("a router has an adapter, or is divided")
    return layout.NativeRouter(
        scores=layout.NativeLinear(weight, tensor_at(block, router.bias)),
        logit_scale=1.0,
        selection_bias=tensor_at(block, router.selection_bias),
        expert_scales=None,
        top_k=router.top_k,
        is_sigmoid=router.is_sigmoid,
        normalizes=router.normalizes,
        eps=router.eps,
        scale=router.scale,
        groups=router.groups.count,
        top_groups=router.groups.chosen,
        best_of_group=router.groups.best,
        first_expert=member(block, experts).local_experts.start if is_divided(block, experts) else 0,
    )


def _experts(layers: LayerReader, stack: nn.Module) -> list[layout.NativeMlp]:
    formula = getattr(stack, "formula", None)
    if not isinstance(formula, formulas.ExpertsFormula):
        raise Unsupported(f"{type(stack).__name__} has no kernel")

    def by_expert(weight_path: str, bias_path: str | None) -> list[layout.NativeLinear]:
        matrices = layers.matrices(plain_tensor(member(stack, weight_path)), formula.is_transposed)
        biases = tensor_at(stack, bias_path)
        own = [None] * len(matrices) if biases is None else biases.unbind()
        return [layout.NativeLinear(one.weight, bias, one.int8) for one, bias in zip(matrices, own, strict=True)]

    gating = layout.NativeGating() if formula.is_gated else None
    if formula.activation is not None:
        activation = read_activation(stack, formula.activation)
    elif gate := present_gate(stack):
        activation, gating = Activation.SILU, layout.NativeGating(*gate)
    else:
        raise Unsupported(f"{type(stack).__name__} has no kernel")
    pairs = zip(by_expert(formula.up, formula.up_bias), by_expert(formula.down, formula.down_bias), strict=True)
    return [layout.NativeMlp([up], down, activation, gating) for up, down in pairs]
