"""Mamba-2's selective scan."""

from typing import Any

import torch
from torch import Tensor

from oslo.compat.derivatives import first_order_only
from oslo.kernels import buffers, native
from oslo.kernels.arguments import apply, with_contiguous_rows, without_autocast
from oslo.kernels.recurrent.backends import (
    Backend,
    add_parts,
    as_state,
    backend_for,
    falls_back,
    in_one_dtype,
    new_gradient_by_part,
    parts_in_group,
)
from oslo.kernels.recurrent.checks import check_groups, check_shape, check_tokens
from oslo.kernels.recurrent.chunks import decays_of, forgetting_at, from_chunks, to_chunks, widened

_CHUNK = 64


def selective_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    *,
    starts: Tensor | None = None,
    state: Tensor | None = None,
    returns_state: bool = False,
    is_native: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """Each head keeps a matrix S, and at each token:

        S = exp(dt * A) * S + outer(dt * x, B)
        output = S @ C + D * x

    Args:
        x: (batch, length, heads, head_dim).
        dt: (batch, length, heads) in fp32: the time steps, after their softplus and clamp.
        A: (heads) in fp32, negative.
        B: (batch, length, groups, state_dim). A group serves `heads / groups` neighbouring heads.
        C: the same.
        D: (heads).
        starts: see the package's docstring, as for the other keywords.
        state: S in fp32, (batch, heads, head_dim, state_dim).

    Returns:
        The output, with the shape and dtype of `x`, and the last S or None.
    """
    check_tokens("x", x, 4, starts)
    check_tokens("B", B, 4, starts)
    batch, length, heads, head_dim = x.shape
    groups, state_dim = B.shape[2:]
    check_groups(heads, groups, "groups of B and C")
    check_shape("dt", dt, (batch, length, heads))
    check_shape("A", A, (heads,))
    check_shape("B", B, (batch, length, groups, state_dim))
    check_shape("C", C, B.shape)
    check_shape("D", D, (heads,))
    check_shape("state", state, (batch, heads, head_dim, state_dim))
    returns_state = returns_state or state is not None

    backend = backend_for("selective_scan", is_native, x, dt, A, B, C, D, state)
    if backend is Backend.NATIVE:
        values, B, C = in_one_dtype(x, B, C)
        dt = dt.float()
        numbers, skip = (dt[..., None], (dt * A)[..., None]), None if D is None else D.float().contiguous()
        output, *states = apply(_Scan, values, *numbers, B, C, skip, starts, as_state(state), returns_state)
        state = states[0] if states else None
    elif backend is Backend.FLA and _suits_fla(head_dim, state_dim):
        from oslo.kernels.recurrent import flash_linear

        output, state = flash_linear.selective_scan(
            x, dt, A, B, C, D, starts=starts, state=state, returns_state=returns_state
        )
    else:
        with without_autocast(x):
            output, state = _in_chunks(x, dt, A, B, C, D, starts, state)
    return output.to(x.dtype), state if returns_state else None


def selective_scan_reference(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    *,
    starts: Tensor | None = None,
    state: Tensor | None = None,
    returns_state: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`selective_scan`, token by token."""
    returns_state = returns_state or state is not None
    batch, length, heads, head_dim = x.shape
    groups, state_dim = B.shape[2:]
    B, C = (widened(vectors).repeat_interleave(heads // groups, dim=2).unsqueeze(-2) for vectors in (B, C))
    wide, dt = widened(x), widened(dt)
    decay = forgetting_at(starts, (dt * A)[..., None]).exp()[..., None]
    state = wide.new_zeros(batch, heads, head_dim, state_dim) if state is None else state
    outputs = []
    for t in range(length):
        state = decay[:, t] * state + (dt[:, t, :, None] * wide[:, t])[..., None] * B[:, t]
        outputs.append((state * C[:, t]).sum(-1))
    output = torch.stack(outputs, dim=1)
    if D is not None:
        output = output + D[:, None] * wide
    return output.to(x.dtype), state if returns_state else None


def _suits_fla(head_dim: int, state_dim: int) -> bool:
    is_odd = head_dim % 2 == 1 or state_dim % 2 == 1
    return not falls_back(is_odd, f"flash-linear-attention takes no heads of {head_dim} by {state_dim}")


def _in_chunks(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    starts: Tensor | None,
    state: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Within a chunk the scan is attention without a softmax, so only the chunks are taken in turn."""
    length, groups = B.shape[1:3]
    wide, dt = widened(x), widened(dt)
    tokens = dt[..., None] * wide, forgetting_at(starts, (dt * A)[..., None]), B, C
    values, log_decay, B, C = (to_chunks(tensor.to(wide.dtype), min(length, _CHUNK), groups) for tensor in tokens)
    decays = decays_of(log_decay)

    written = (values * decays.leaving).mT @ B
    states = [torch.zeros_like(written[0]) if state is None else state.to(wide.dtype).unflatten(1, (groups, -1))]
    for across, update in zip(decays.across.unbind(), written.unbind(), strict=True):
        states.append(across * states[-1] + update)

    from_earlier_chunks = C @ torch.stack(states[:-1]).mT * decays.entering
    output = from_chunks(from_earlier_chunks + (C @ B.mT * decays.between[..., 0]) @ values, length)
    if D is not None:
        output = output + D[:, None] * wide
    return output, states[-1].flatten(1, 2)


class _Scan(torch.autograd.Function):
    """The native kernels, which keep only their inputs."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        dt: Tensor,
        log_decay: Tensor,
        B: Tensor,
        C: Tensor,
        D: Tensor | None,
        starts: Tensor | None,
        state: Tensor | None,
        returns_state: bool,
    ) -> tuple[Tensor, ...]:
        batch, _, heads, head_dim = x.shape
        output = buffers.empty(x)
        last_state = buffers.empty(dt, (batch, heads, head_dim, B.shape[3])) if returns_state else None
        inputs = x, dt, log_decay, B, C, D, starts, state
        native.launch("selective_scan_forward", inputs, (output, last_state), parts_in_group(x, B))
        ctx.save_for_backward(*inputs)
        return (output,) if last_state is None else (output, last_state)  # torch.compile takes no None here

    @staticmethod
    @first_order_only
    def backward(ctx: Any, doutput: Tensor, dlast_state: Tensor | None = None) -> tuple[Tensor | None, ...]:
        x, dt, log_decay, B, _, D, _, state = inputs = ctx.saved_tensors
        parts = parts_in_group(x, B)
        by_head = [buffers.empty(tensor) for tensor in (x, dt, log_decay)]
        dB, dC = (new_gradient_by_part(B, parts) for _ in range(2))
        dD = dt.new_empty(x.shape[0], x.shape[2])
        dstate = None if state is None else buffers.empty(state)
        inputs = with_contiguous_rows(doutput), as_state(dlast_state), *inputs
        native.launch("selective_scan_backward", inputs, (*by_head, dB, dC, dD, dstate), parts)
        return (
            *by_head,
            add_parts(dB, parts),
            add_parts(dC, parts),
            None if D is None else dD.sum(0),
            None,
            dstate,
            None,
        )
