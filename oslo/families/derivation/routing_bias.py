"""Finds the bias by which a mixture balances its experts without a loss.

It is a tensor with a number for each expert that decides which experts a token goes to, and has no part in their
weights, so that it gets no gradient.
"""

import itertools
from functools import partial
from typing import NoReturn

import torch
from torch import Tensor, nn

from oslo.compat.linear import feature_counts, is_linear
from oslo.families.answer import Answer, Mismatch
from oslo.families.derivation.recall import recall
from oslo.families.derivation.stand_in import LENGTH, ROWS, Probe, fixed_randn, linear_probe
from oslo.families.formula import joined, member
from oslo.families.harness import stand_in

_DECISIVE = 1e4  # far above any router's score


class _Routed(Exception):
    """Ends a stand-in's call where it calls its experts. Its arguments are their ids and their routing weights."""


def routing_bias(mixture: nn.Module, stack: str, experts: int, hidden_size: int) -> Answer[str | None]:
    """The path of the bias in a whole mixture, or None if it has none.

    Args:
        stack: the path of its stack of experts.
        experts: how many that holds. A router that also knows others hides their loads, and counts as having none.
    """
    tensors = itertools.chain(mixture.named_parameters(), mixture.named_buffers())
    by_expert = (path for path, tensor in tensors if tensor.is_floating_point() and tensor.numel() == experts)
    candidates = [path for path in by_expert if not path.startswith(f"{stack}.")]
    if not candidates:
        return Answer("yes")

    def derive() -> str | None:
        copy = stand_in(mixture, partial(_substitute, stack, experts), _furnish).eval()
        x = fixed_randn("input", ROWS, LENGTH, hidden_size)
        held = dict(copy.named_buffers())
        return next((path for path in candidates if path in held and _only_chooses(copy, path, x)), None)

    return recall((routing_bias, stack), mixture, derive)


def _substitute(stack: str, experts: int, path: str, module: nn.Module) -> nn.Module | None:
    """A router keeps its layer, since it may read the weight itself."""
    if path == stack:
        return Probe(_stop)
    if is_linear(module) and (width := feature_counts(module)[1]) != experts:
        return Probe(partial(linear_probe, path, width))
    return None


def _stop(*args: Tensor, **kwargs: Tensor) -> NoReturn:
    raise _Routed(*(*args, *kwargs.values())[1:])


def _furnish(path: str, module: nn.Module, copy: nn.Module) -> None:
    if getattr(module, "bias", False) is None and "bias" not in vars(copy):
        copy.register_buffer("bias", None)
    for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
        values = fixed_randn(joined(path, name), *tensor.shape) * tensor.shape[-1:].numel() ** -0.5
        copy.register_buffer(name, values if tensor.is_floating_point() else torch.zeros_like(values).to(tensor.dtype))


def _only_chooses(mixture: nn.Module, path: str, x: Tensor) -> bool:
    """Whether raising the tensor's first or last number sends every token to that expert, and passes no gradient."""
    owner, _, name = path.rpartition(".")
    before = member(mixture, path)
    try:
        for expert in (0, before.numel() - 1):
            raised = torch.zeros_like(before)
            raised.view(-1)[expert] = _DECISIVE
            setattr(mixture.get_submodule(owner), name, raised.requires_grad_())
            expert_ids, weights = _routing(mixture, x)
            if weights.requires_grad or not (expert_ids == expert).any(-1).all():
                return False
    finally:
        setattr(mixture.get_submodule(owner), name, before)
    return True


def _routing(mixture: nn.Module, x: Tensor) -> tuple[Tensor, ...]:
    try:
        with torch.enable_grad():
            mixture(x.clone())
    except _Routed as routed:
        return routed.args
    raise Mismatch("it does not call its experts")
