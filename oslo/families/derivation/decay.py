"""Derives the formula of a module that computes a recurrence's decay for each channel, as KDA's does."""

import itertools

import torch.nn.functional as F
from torch import nn

from oslo.compat.linear import feature_counts, is_linear
from oslo.families.answer import Mismatch, require
from oslo.families.derivation.recall import recall
from oslo.families.derivation.stand_in import LENGTH, ROWS, StandIn, fixed_randn, numbers_in
from oslo.families.derivation.trace import agrees
from oslo.families.formula import DecayFormula, base_layer, member


def present_decay(module: nn.Module) -> DecayFormula | None:
    """The module's formula with the settings that it has now, or None if it has another form."""
    return recall(DecayFormula, module, lambda: _derive(module)).finding


def _derive(module: nn.Module) -> DecayFormula:
    layers = tuple(name for name, layer in module.named_children() if is_linear(base_layer(layer)))
    require(len(layers) in (1, 2), "its decay has other layers")
    copy = StandIn(module)
    copy.start(is_training=False)
    hidden_size, _ = feature_counts(base_layer(member(module, layers[0])))
    a = x = 3 * fixed_randn("input", ROWS, LENGTH, hidden_size)
    actual = copy.module(x.clone())
    for layer in layers:
        a = copy.apply(layer, a)

    for (log_rate, rates), (bias, biases) in itertools.permutations(copy.module.named_parameters(), 2):
        if (rates.numel(), biases.shape) != (actual.shape[2], a.shape[2:]):
            continue
        rate, shifted = rates.reshape(-1, 1).exp(), (a + biases).view(actual.shape)
        for lowest in (0.0, *numbers_in(module)):
            if agrees(actual, lowest * (rate * shifted).sigmoid() if lowest else -rate * F.softplus(shifted)):
                return DecayFormula(log_rate, bias, layers, lowest)
    raise Mismatch("its decay has another form")
