"""Derives what a stack of experts computes between its layers, if it has a method of its own for that."""

import itertools
import math

import torch
from torch import Tensor, nn

from oslo.compat.transformers_private import apply_own_gate
from oslo.families.answer import Mismatch
from oslo.families.derivation.recall import recall
from oslo.families.derivation.stand_in import fixed_randn, numbers_in
from oslo.families.formula import OwnGate

_WIDTH = 32


def present_gate(stack: nn.Module) -> OwnGate | None:
    """The gate's formula with the settings that the stack has now, or None if it has another form."""
    return recall(OwnGate, stack, lambda: _derive(stack)).finding


def _derive(stack: nn.Module) -> OwnGate:
    numbers = numbers_in(stack)
    sizes = torch.tensor([0.1, 1, 10, *(4 * abs(number) for number in numbers)], dtype=torch.float64)  # past any limit
    x = fixed_randn("gate and up", len(sizes), 2 * _WIDTH) * sizes[:, None]
    actual = apply_own_gate(stack, x.clone())
    for fields in itertools.product((False, True), (math.inf, *numbers), (0.0, 1.0), (1.0, *numbers)):
        gate = OwnGate(*fields)
        if gate.sharpness and torch.allclose(actual.double(), _reference(gate, x), rtol=1e-5, atol=1e-7):
            return gate
    raise Mismatch("its gate has another form")


def _reference(formula: OwnGate, x: Tensor) -> Tensor:
    gate, up = (x[:, ::2], x[:, 1::2]) if formula.is_interleaved else x.chunk(2, dim=-1)
    gate = gate.clamp(max=formula.limit)
    return gate * torch.sigmoid(formula.sharpness * gate) * (up.clamp(-formula.limit, formula.limit) + formula.offset)
