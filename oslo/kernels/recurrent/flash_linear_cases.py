"""The cases that check each call into flash-linear-attention before its first use."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from oslo.kernels import selfcheck
from oslo.kernels.recurrent.chunks import widened
from oslo.kernels.recurrent.delta_rule import delta_rule_reference
from oslo.kernels.recurrent.flash_linear import FlaOperation, delta_rule, gated_norm, selective_scan
from oslo.kernels.recurrent.gated_norm import gated_norm_reference
from oslo.kernels.recurrent.selective_scan import selective_scan_reference


def _both(
    call: Callable[..., Any], ours: Callable[..., object], reference: Callable[..., object]
) -> tuple[selfcheck.Operation, selfcheck.Operation]:
    return partial(call, ours), partial(call, reference)


def _packing(draw: selfcheck.KernelInputs, length: int) -> Tensor:
    """Two rows of documents. The first goes on from its state, and has a document of one token; the second does not."""
    starts = torch.zeros_like(draw.integers(2, 2, length), dtype=torch.bool)
    starts[0, 2:4] = starts[1, 0] = True
    return starts


def _delta_rule_cases(
    draw: selfcheck.KernelInputs, length: int, decay_shape: tuple[int, ...]
) -> Iterator[selfcheck.KernelCase]:
    def call(
        function: FlaOperation, q: Tensor, k: Tensor, v: Tensor, gate: Tensor, beta: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        log_decay = F.logsigmoid(widened(gate)) / 8
        return function(q, k, v, log_decay, 2 * beta.sigmoid(), starts=starts, state=widened(state), returns_state=True)

    starts = _packing(draw, length)
    tokens = [draw.activation(2, length, *shape) for shape in ((1, 64), (1, 64), (2, 32), decay_shape, (2,))]
    yield selfcheck.KernelCase(*_both(call, delta_rule, delta_rule_reference), [*tokens, draw.parameter(2, 2, 64, 32)])


selfcheck.cases_for("delta_rule")(partial(_delta_rule_cases, decay_shape=(2,)))
selfcheck.cases_for("kda")(partial(_delta_rule_cases, decay_shape=(2, 64)))


@selfcheck.cases_for("selective_scan")
def _scan_cases(draw: selfcheck.KernelInputs, length: int) -> Iterator[selfcheck.KernelCase]:
    def call(
        function: FlaOperation, x: Tensor, dt: Tensor, B: Tensor, C: Tensor, D: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        dt = F.softplus(widened(dt))
        return function(
            x, dt, dt.new_tensor([-0.05, -0.5]), B, C, D, starts=starts, state=widened(state), returns_state=True
        )

    starts = _packing(draw, length)
    tokens = [draw.activation(2, length, *shape) for shape in ((2, 32), (2,), (1, 64), (1, 64))]
    tensors = [*tokens, draw.parameter(2), draw.parameter(2, 2, 32, 64)]
    yield selfcheck.KernelCase(*_both(call, selective_scan, selective_scan_reference), tensors)


@selfcheck.cases_for("gated_norm")
def _norm_cases(draw: selfcheck.KernelInputs, features: int) -> Iterator[selfcheck.KernelCase]:
    for groups_in_weight, gates_first, activation in (
        (1, False, "silu"),
        (1, False, "sigmoid"),
        (2, True, "silu"),
        (2, False, "silu"),
    ):
        tensors = [
            draw.activation(5, 2 * features),
            draw.activation(5, 2 * features),
            draw.parameter(groups_in_weight * features),
        ]
        options = {"eps": 1e-5, "group_size": features, "gates_first": gates_first, "activation": activation}
        yield selfcheck.KernelCase(gated_norm, gated_norm_reference, tensors, options)
