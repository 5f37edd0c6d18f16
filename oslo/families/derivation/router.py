"""Derives how a router chooses experts, by trying each formula that its tensors and settings could make."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oslo.compat.linear import feature_counts, is_linear
from oslo.families.answer import Mismatch, ask, require
from oslo.families.derivation.recall import recall
from oslo.families.derivation.stand_in import LENGTH, ROWS, StandIn, fixed_randn, numbers_in
from oslo.families.derivation.trace import agrees
from oslo.families.formula import ExpertGroups, NormedRouter, RouterFormula, base_layer, joined, member

Routing = Callable[[], tuple[Tensor, Tensor]]  # runs a stand-in, and gives its experts and weights: (tokens, top_k)

_SCALES = (1.0, 0.1, 10.0)  # of the tokens: near ties and wide gaps between the experts' scores both occur
_LARGER_EPS = 1e-6
# A factor and a term for a selection bias. With a small one the tokens choose different groups, and with a negative one
# it shows whether the other groups rank at 0 or below all.
_BIASES = ((0.03, 0.0), (0.03, -4.0))


class RouterStandIn(StandIn):
    """Looks into the router, which multiplies by its weight itself."""

    def is_layer(self, module: nn.Module) -> bool:
        return False

    def logits(self, path: str, x: Tensor) -> Tensor:
        """The router's logits, whether it is a linear layer or not."""
        owner = member(self.module, path.rpartition(".")[0])
        return F.linear(x, owner.weight, getattr(owner, "bias", None)) if hasattr(owner, "weight") else owner(x)


def routed_tokens(hidden_size: int) -> Tensor:
    """(ROWS, LENGTH, hidden_size)."""
    return fixed_randn("input", ROWS, LENGTH, hidden_size) * torch.tensor(_SCALES).view(ROWS, 1, 1)


def find_router(module: nn.Module, copy: RouterStandIn, x: Tensor, choices: Routing) -> RouterFormula:
    """The router that makes the stand-in's choices for x: (tokens, hidden_size)."""
    expert_ids, weights = choices()
    require(expert_ids.ndim == 2 and expert_ids.shape == weights.shape, "it routes in another shape")
    routers = list(_routers(module, copy, x.shape[-1], top_k=weights.shape[-1]))
    for router in [*routers, *(replace(one, eps=_LARGER_EPS) for one in routers if one.normalizes)]:
        scale = _scale_of(router, copy, x, expert_ids, weights)
        if scale is not None and _holds_for_other_biases(router, copy, x, choices):
            return replace(router, scale=_exact(scale, module))
    raise Mismatch("its router has another form")


def _scale_of(
    router: RouterFormula, copy: RouterStandIn, x: Tensor, expert_ids: Tensor, weights: Tensor
) -> float | None:
    """The factor with which the router gives these weights. None if there is none, or if it chooses otherwise."""
    logits = copy.logits(router.weight, x)
    if logits.shape[-1] <= expert_ids.max():
        return None
    scores = logits.sigmoid() if router.is_sigmoid else logits.softmax(-1)
    ranking = scores + (member(copy.module, router.selection_bias).flatten() if router.selection_bias else 0)
    best = _within_groups(ranking, router.groups).topk(router.top_k).values
    if not agrees(ranking.gather(-1, expert_ids).sum(-1), best.sum(-1)):
        return None
    chosen = scores.gather(-1, expert_ids)
    if router.normalizes:
        chosen = chosen / (chosen.sum(-1, keepdim=True) + router.eps)
    scale = float(f"{weights.float().sum() / chosen.sum():.6g}")
    return scale if agrees(weights.float(), scale * chosen) else None


def _within_groups(ranking: Tensor, groups: ExpertGroups) -> Tensor:
    by_group = ranking.unflatten(-1, (groups.count, -1))
    dropped = by_group.topk(groups.best).values.sum(-1).topk(groups.count - groups.chosen, largest=False).indices
    return by_group.scatter(1, dropped[..., None].expand(-1, -1, by_group.shape[-1]), -torch.inf).flatten(1)


def _holds_for_other_biases(router: RouterFormula, copy: RouterStandIn, x: Tensor, choices: Routing) -> bool:
    if router.selection_bias is None or router.groups == ExpertGroups():
        return True
    bias = member(copy.module, router.selection_bias).detach()
    first = bias.clone()
    for factor, term in _BIASES:
        bias.copy_(first * factor + term)
        holds = _scale_of(router, copy, x, *choices()) is not None
        bias.copy_(first)
        if not holds:
            return False
    return True


def _exact(scale: float, module: nn.Module) -> float:
    """The number that a measured scale stands for."""
    exact = next((number for number in (1, *numbers_in(module)) if abs(number - scale) <= 1e-4 * abs(scale)), None)
    require(exact is not None, "its routing weights have a factor that is no attribute")
    return float(exact or 0)


def _routers(module: nn.Module, copy: StandIn, hidden_size: int, top_k: int) -> Iterator[RouterFormula]:
    """Each router that the module's tensors could make."""
    tensors = dict(itertools.chain(copy.module.named_parameters(), copy.module.named_buffers()))
    for path, owner in module.named_modules():
        weight = dict(owner.named_parameters(recurse=False)).get("weight")
        is_seen = joined(path, "weight") in tensors or (is_linear(owner) and path in dict(copy.module.named_modules()))
        if not path or not is_seen or weight is None or weight.shape[1:] != (hidden_size,):
            continue
        bias = joined(path, "bias") if getattr(owner, "bias", None) is not None else None
        by_expert = [name for name, tensor in tensors.items() if tensor.numel() == len(weight) and name != bias]
        for groups, selection_bias, is_sigmoid, normalizes in itertools.product(
            _groups(module, len(weight), top_k), [*by_expert, None], (False, True), (True, False)
        ):
            yield RouterFormula(
                joined(path, "weight"), top_k, is_sigmoid, normalizes, 1.0, bias, selection_bias, groups
            )


def _groups(module: nn.Module, experts: int, top_k: int) -> list[ExpertGroups]:
    """Those that the module's settings could make. No others are tried, since a few tokens need not show groups."""
    settings = [setting for part in module.modules() for setting in vars(part).items()]
    named = [value for name, value in settings if "group" in name and type(value) is int and value > 0]
    numbers = sorted(set(named))
    if max(named, default=1) == 1 or len(named) > len(numbers) == 1:  # one group, or all are chosen
        return [ExpertGroups()] if top_k <= experts else []
    return [
        ExpertGroups(count, chosen, best)
        for (chosen, count), best in itertools.product(itertools.combinations(numbers, 2), (2, 1))
        if not experts % count and best <= experts // count and top_k <= chosen * experts // count
    ]


def present_router(module: nn.Module) -> NormedRouter | None:
    """The formula of a router that a block calls itself, with its present settings. None if it has another form."""
    return recall(NormedRouter, module, lambda: _derive_normed(module)).finding


def _derive_normed(module: nn.Module) -> NormedRouter:
    """The module returns its scores, the weights and the experts."""
    children = {path: base_layer(child) for path, child in module.named_children()}
    (layer,) = (child for child in children.values() if is_linear(child))
    (norm,) = (path for path, child in children.items() if child is not layer)
    require(not list(children[norm].parameters()) and layer.bias is None, "its router has other parameters")
    copy = RouterStandIn(module)
    copy.start(is_training=False)
    x = routed_tokens(feature_counts(layer)[0]).flatten(0, 1)
    _, weights, expert_ids = copy.module(x.clone())

    def with_parts(gains: str, expert_scales: str, factor: float) -> NormedRouter:
        normed = copy.apply(norm, x) * member(copy.module, gains) * factor
        unscaled = weights / member(copy.module, expert_scales)[expert_ids]
        router = find_router(module, copy, normed, lambda: (expert_ids, unscaled))
        return NormedRouter(router, norm, gains, factor, expert_scales)

    parameters = {name: len(parameter) for name, parameter in copy.module.named_parameters()}
    for (gains, expert_scales), factor in itertools.product(itertools.permutations(parameters, 2), numbers_in(module)):
        has_sizes = (parameters[gains], parameters[expert_scales]) == feature_counts(layer)
        if has_sizes and (found := ask(with_parts, gains, expert_scales, factor).finding):
            return found
    raise Mismatch("its router has another form")
