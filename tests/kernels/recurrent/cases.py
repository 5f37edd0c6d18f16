"""Inputs for the recurrent operations, as views of wider tensors, and one way to call them all."""

import importlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

from oslo.kernels.recurrent.causal_conv import causal_conv, causal_conv_reference
from oslo.kernels.recurrent.delta_rule import delta_rule, delta_rule_reference
from oslo.kernels.recurrent.selective_scan import selective_scan, selective_scan_reference
from tests.kernels.harness import draw


@dataclass
class Case:
    operation: Callable
    reference: Callable
    arguments: list
    state: torch.Tensor

    @property
    def name(self):
        return self.operation.__name__

    def tokens(self, where):
        """The same case for a slice of its tokens."""
        return replace(self, arguments=[x[:, where] if getattr(x, "ndim", 0) >= 3 else x for x in self.arguments])

    def with_state(self, function, **keywords):
        """`function` as one of the arguments and then the state."""
        return lambda *inputs: function(*inputs[:-1], state=inputs[-1], **keywords)


def theirs(model, name):
    """transformers' own PyTorch code, whichever packages are installed."""
    return inspect.unwrap(getattr(importlib.import_module(f"transformers.models.{model}.modeling_{model}"), name))


def without_state(function, **keywords):
    return lambda *inputs: function(*inputs, **keywords)[0]


def projected(*shape, dtype, seed):
    """A view into the middle of a wider projection."""
    features = torch.Size(shape[2:]).numel()
    return draw(*shape[:2], features + 5, dtype=dtype, seed=seed)[..., 3:-2].unflatten(-1, shape[2:])


def delta(length, dtype=torch.float32, *, batch=2, heads=(2, 4), dims=(20, 37), by_channel=False, strength=0.2):
    query, key = (projected(batch, length, heads[0], dims[0], dtype=dtype, seed=seed) for seed in (1, 2))
    value = projected(batch, length, heads[1], dims[1], dtype=dtype, seed=3)
    log_decay = -strength * F.softplus(2 * draw(batch, length, heads[1], *dims[:1] if by_channel else (), seed=4))
    beta = 2 * draw(batch, length, heads[1], dtype=dtype, seed=5).sigmoid()
    state = draw(batch, heads[1], *dims, seed=6)
    return Case(delta_rule, delta_rule_reference, [query, key, value, log_decay, beta], state)


def kda(length, dtype=torch.float32, **sizes):
    return delta(length, dtype, by_channel=True, **sizes)


def scan(length, dtype=torch.float32, *, batch=2, heads=(2, 6), dims=(37, 20), strength=0.2):
    x = projected(batch, length, heads[1], dims[1], dtype=dtype, seed=1)
    B, C = (projected(batch, length, heads[0], dims[0], dtype=dtype, seed=seed) for seed in (2, 3))
    dt = F.softplus(2 * draw(batch, length, heads[1], seed=4))
    A, D = -strength * draw(heads[1], seed=5).exp(), draw(heads[1], dtype=dtype, seed=6)
    state = draw(batch, heads[1], dims[1], dims[0], seed=7)
    return Case(selective_scan, selective_scan_reference, [x, dt, A, B, C, D], state)


def conv(length, dtype=torch.float32, *, batch=2, channels=37, taps=4, has_bias=True, activation="silu"):
    x, weight = projected(batch, length, channels, dtype=dtype, seed=1), draw(channels, taps, dtype=dtype, seed=2)
    bias = draw(channels, dtype=dtype, seed=3) if has_bias else None
    state = draw(batch, channels, taps, dtype=dtype, seed=4)
    return Case(causal_conv, causal_conv_reference, [x, weight, bias, activation], state)


def starts_of(length):
    """Two rows. The first has documents of one token, and starts at the edges of chunks; the second starts late."""
    starts = torch.zeros(2, length, dtype=torch.bool)
    starts[0, [t for t in (0, 1, 2, 5, 31, 32, 64, 66, length - 1) if t < length]] = True
    starts[1, length * 2 // 3] = True
    return starts
