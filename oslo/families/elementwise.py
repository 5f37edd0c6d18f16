"""Observes whether an MLP computes each of its features alone, as tensor ranks need in order to divide them."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from oslo.families.derivation.stand_in import LENGTH, Probe, fixed_randn
from oslo.families.harness import stand_in
from oslo.families.layers import in_features, out_features

_NUDGE = 100.0  # enough to move a mean over the widest MLP


def keeps_features_apart(module: nn.Module, columns: tuple[str, ...], row: str) -> bool:
    """Whether the other features reach the last layer as they did, when the first layers' first feature changes.

    They do not where a norm, a mean or a top-k over the features comes in between.
    """
    before, after = (_input_of_row(module, columns, row, nudge) for nudge in (0.0, _NUDGE))
    return torch.allclose(before[..., 1:], after[..., 1:], rtol=0, atol=0, equal_nan=True)


def _input_of_row(module: nn.Module, columns: tuple[str, ...], row: str, nudge: float) -> Tensor:
    """From a copy of the module with its own activations, whose first layers give fixed numbers."""
    seen = []

    def column(path: str, x: Tensor) -> Tensor:
        y = fixed_randn(path, *x.shape[:-1], out_features(module, path))
        y[..., 0] += nudge
        return y

    def last(x: Tensor) -> Tensor:
        seen.append(x)
        return x.new_zeros(*x.shape[:-1], out_features(module, row))

    def furnish(path: str, original: nn.Module, copy: nn.Module) -> None:
        for name, tensor in (*original.named_parameters(recurse=False), *original.named_buffers(recurse=False)):
            copy.register_buffer(name, torch.ones(tensor.shape, dtype=tensor.dtype))

    probes: dict[str, Callable[[Tensor], Tensor]] = {path: partial(column, path) for path in columns} | {row: last}
    copy = stand_in(module, lambda path, _: Probe(probes[path]) if path in probes else None, furnish)
    copy.eval()(fixed_randn("input", 1, LENGTH, in_features(module, columns[0])))
    return seen[0]
