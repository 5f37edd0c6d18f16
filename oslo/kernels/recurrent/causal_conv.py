"""The short causal convolution of each channel over the tokens, with its activation."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from oslo.compat.derivatives import first_order_only
from oslo.kernels import buffers, native, selfcheck
from oslo.kernels.arguments import add_partial_sums, apply, cpu_threads, with_contiguous_rows, without_autocast
from oslo.kernels.recurrent.backends import emulates_cuda, falls_back
from oslo.kernels.recurrent.checks import check_shape, check_tokens
from oslo.kernels.recurrent.chunks import widened

_MOST_TAPS_ON_CPU, _MOST_TAPS_ON_GPU = 8, 4  # of the native kernels
_MOST_CUDA_BLOCKS, _TOKENS_IN_BLOCK = 256, 16  # along the tokens, in the backward pass


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: Literal["silu"] | None,
    *,
    starts: Tensor | None = None,
    state: Tensor | None = None,
    returns_state: bool = False,
    is_native: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """`output[t] = activation(bias + sum(weight[:, -1 - back] * x[t - back] for back in range(taps)))`.

    Args:
        x: (batch, length, channels). Before a document's start it counts as zero.
        weight: (channels, taps).
        bias: (channels).
        activation: "silu" or None.
        starts: see the package's docstring, as for the other keywords.
        state: (batch, channels, taps), the inputs before `x`, oldest first, as transformers' cache keeps them.

    Returns:
        The output, with the shape and dtype of `x`, and the last `taps` inputs, in that dtype, or None.
    """
    check_tokens("x", x, 3, starts)
    batch, _, channels = x.shape
    taps = weight.shape[-1]
    check_shape("weight", weight, (channels, max(taps, 1)))
    check_shape("bias", bias, (channels,))
    check_shape("state", state, (batch, channels, taps))
    if activation not in ("silu", None):
        raise ValueError(f"activation must be 'silu' or None, not {activation!r}.")
    returns_state = returns_state or state is not None

    if is_native and x.numel() and native.supports("causal_conv", x, weight, bias) and _suits_native(x, taps, state):
        rows = [
            weight.float().t(),
            x.new_zeros(1, channels, dtype=torch.float32) if bias is None else bias.float()[None],
        ]
        earlier = None if state is None else state.mT.to(x.dtype).contiguous()
        output = apply(_Conv, with_contiguous_rows(x), torch.cat(rows).flatten(), starts, earlier, activation == "silu")
    else:
        output = _by_shifts(x, weight, bias, activation, starts, state)
    return output, _last_inputs(x, taps, starts, state) if returns_state else None


def causal_conv_reference(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: Literal["silu"] | None,
    *,
    starts: Tensor | None = None,
    state: Tensor | None = None,
    returns_state: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`causal_conv`, token by token."""
    returns_state = returns_state or state is not None
    window = widened(x.new_zeros(x.shape[0], *weight.shape) if state is None else state)
    outputs = []
    for t in range(x.shape[1]):
        if starts is not None:
            window = window.masked_fill(starts[:, t, None, None], 0)
        window = torch.cat([window[..., 1:], widened(x[:, t, :, None])], dim=-1)
        outputs.append((window * weight).sum(-1))
    return _finished(torch.stack(outputs, dim=1), bias, activation).to(x.dtype), window.to(
        x.dtype
    ) if returns_state else None


def _finished(total: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    total = total if bias is None else total + bias
    return F.silu(total) if activation else total


def _after(state: Tensor | None, x: Tensor, taps: int) -> Tensor:
    """(batch, taps + length, channels): the state, or zeros, and then `x`."""
    if state is None:
        return F.pad(x, (0, 0, taps, 0))
    with without_autocast(x):
        return torch.cat([state.mT.to(x.dtype), x], dim=1)


def _documents(starts: Tensor, taps: int) -> Tensor:
    """(batch, taps + length, 1): a number for the document of each row of `_after`."""
    return F.pad(starts.cumsum(1), (taps, 0))[..., None]


def _by_shifts(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, starts: Tensor | None, state: Tensor | None
) -> Tensor:
    length, taps = x.shape[1], weight.shape[1]
    inputs, weight = widened(_after(state, x, taps)), widened(weight)
    documents = None if starts is None else _documents(starts, taps)
    total = inputs[:, taps:] * weight[:, -1]
    for first in range(1, taps):
        term = inputs[:, first : first + length] * weight[:, first - 1]
        if documents is not None:
            term = term.masked_fill(documents[:, first : first + length] != documents[:, taps:], 0)
        total = total + term
    return _finished(total, bias, activation).to(x.dtype)


def _last_inputs(x: Tensor, taps: int, starts: Tensor | None, state: Tensor | None) -> Tensor:
    window = _after(state, x[:, -taps:], taps)[:, -taps:]
    if starts is not None:
        documents = _documents(starts[:, -taps:], taps)[:, -taps:]
        window = window.masked_fill(documents != documents[:, -1:], 0)
    return window.mT.contiguous()


def _suits_native(x: Tensor, taps: int, state: Tensor | None) -> bool:
    most_taps = _MOST_TAPS_ON_CPU if x.is_cpu and not emulates_cuda() else _MOST_TAPS_ON_GPU
    if falls_back(taps > most_taps, f"the convolution's kernel takes at most {most_taps} taps, not {taps}"):
        return False
    needs_dstate = state is not None and state.requires_grad and torch.is_grad_enabled()
    return not falls_back(needs_dstate, "the convolution's kernel has no gradient for its state")


class _Conv(torch.autograd.Function):
    """The native kernels. `parameters` is (taps + 1, channels), flattened: the weights and then the bias."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, parameters: Tensor, starts: Tensor | None, earlier: Tensor | None, has_silu: bool
    ) -> Tensor:
        output = buffers.empty(x)
        native.launch("causal_conv_forward", (x, parameters, starts, earlier), (output,), has_silu)
        ctx.save_for_backward(x, parameters, starts, earlier)
        ctx.has_silu = has_silu
        return output

    @staticmethod
    @first_order_only
    def backward(ctx: Any, doutput: Tensor) -> tuple[Tensor | None, ...]:
        x, parameters, _, _ = inputs = ctx.saved_tensors
        workers = cpu_threads() if x.is_cpu else min(x.shape[:2].numel() // _TOKENS_IN_BLOCK + 1, _MOST_CUDA_BLOCKS)
        dx = buffers.empty(x)
        sums = buffers.empty(parameters, (workers, len(parameters))) if ctx.needs_input_grad[1] else None
        native.launch("causal_conv_backward", (with_contiguous_rows(doutput), *inputs), (dx, sums), ctx.has_silu)
        return dx, add_partial_sums(sums), None, None, None


@selfcheck.cases_for("causal_conv")
def _self_check_cases(draw: selfcheck.KernelInputs, channels: int) -> Iterator[selfcheck.KernelCase]:
    def call(function: Callable[..., Any], x: Tensor, weight: Tensor, bias: Tensor, state: Tensor) -> Tensor:
        return function(x, weight, bias, "silu", starts=starts, state=state)[0]

    starts = draw.integers(6, 2, 37) == 0
    tensors = [draw.activation(2, 37, channels), draw.parameter(channels, 4), draw.parameter(channels)]
    tensors.append(draw.activation(2, channels, 4).detach())
    yield selfcheck.KernelCase(partial(call, causal_conv), partial(call, causal_conv_reference), tensors)
