"""The gated delta rule, with one decay for each head (Gated DeltaNet) or for each channel of its keys (KDA)."""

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

_EPS = 1e-6  # of the L2 norm
_WIDEST_FLA_KEY = 256
_CHUNK = 64
_CHUNK_BY_CHANNEL = 16  # each pair of a chunk's tokens then has a whole vector of decays


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    *,
    starts: Tensor | None = None,
    state: Tensor | None = None,
    returns_state: bool = False,
    is_native: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """Each head keeps a matrix S, and at each token, with its query q and key k scaled to unit length:

        S = exp(log_decay) * S
        S = S + outer(k, beta * (value - k @ S))
        output = q @ S / sqrt(key_dim)

    Args:
        query: (batch, length, key_heads, key_dim).
        key: the same. A key head serves `heads / key_heads` neighbouring heads.
        value: (batch, length, heads, value_dim).
        log_decay: at most 0, in fp32. (batch, length, heads), or (batch, length, heads, key_dim) for each row of S.
        beta: (batch, length, heads), from 0 to 2.
        starts: see the package's docstring, as for the other keywords.
        state: S in fp32, (batch, heads, key_dim, value_dim).

    Returns:
        The output, with the shape and dtype of `value`, and the last S or None.
    """
    check_tokens("key", key, 4, starts)
    check_tokens("value", value, 4, starts)
    batch, length, heads, value_dim = value.shape
    key_heads, key_dim = key.shape[2:]
    check_groups(heads, key_heads, "key heads")
    check_shape("key", key, (batch, length, key_heads, key_dim))
    check_shape("query", query, key.shape)
    check_shape("log_decay", log_decay, (batch, length, heads), (batch, length, heads, key_dim))
    check_shape("beta", beta, (batch, length, heads))
    check_shape("state", state, (batch, heads, key_dim, value_dim))
    returns_state = returns_state or state is not None

    backend = backend_for(
        "delta_rule" if log_decay.ndim == 3 else "kda", is_native, value, query, key, log_decay, beta, state
    )
    if backend is Backend.NATIVE:
        numbers = with_contiguous_rows(_by_channel(log_decay)), beta.float()[..., None]
        output, *states = apply(
            _DeltaRule, *in_one_dtype(query, key, value), *numbers, starts, as_state(state), returns_state
        )
        state = states[0] if states else None
    elif backend is Backend.FLA and _suits_fla(key_dim, value_dim):
        from oslo.kernels.recurrent import flash_linear

        output, state = flash_linear.delta_rule(
            query, key, value, log_decay, beta, starts=starts, state=state, returns_state=returns_state
        )
    else:
        with without_autocast(value):
            output, state = _in_chunks(query, key, value, log_decay, beta, starts, state)
    return output.to(value.dtype), state if returns_state else None


def delta_rule_reference(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    *,
    starts: Tensor | None = None,
    state: Tensor | None = None,
    returns_state: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`delta_rule`, token by token."""
    returns_state = returns_state or state is not None
    batch, length, heads, value_dim = value.shape
    key_heads, key_dim = key.shape[2:]
    q, k = (_unit(x).repeat_interleave(heads // key_heads, dim=2)[..., None] for x in (query, key))
    decay = forgetting_at(starts, _by_channel(log_decay)).exp()[..., None]
    state = k.new_zeros(batch, heads, key_dim, value_dim) if state is None else state
    outputs = []
    for t in range(length):
        state = decay[:, t] * state
        error = value[:, t] - (k[:, t] * state).sum(-2)
        state = state + k[:, t] * (beta[:, t, :, None] * error).unsqueeze(-2)
        outputs.append((q[:, t] * state).sum(-2) * key_dim**-0.5)
    return torch.stack(outputs, dim=1).to(value.dtype), state if returns_state else None


def _suits_fla(key_dim: int, value_dim: int) -> bool:
    is_beyond = key_dim > _WIDEST_FLA_KEY or key_dim % 2 == 1 or value_dim % 2 == 1
    return not falls_back(is_beyond, f"flash-linear-attention takes no heads of {key_dim} by {value_dim}")


def _unit(x: Tensor) -> Tensor:
    x = widened(x)
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + _EPS)


def _by_channel(log_decay: Tensor) -> Tensor:
    return widened(log_decay if log_decay.ndim == 4 else log_decay[..., None])


def _in_chunks(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    starts: Tensor | None,
    state: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """What a chunk's tokens write to S solves a triangular system, so only the chunks are taken in turn."""
    length, key_heads, key_dim = key.shape[1:]
    size = min(length, _CHUNK if log_decay.ndim == 3 else _CHUNK_BY_CHANNEL)
    dtype = torch.promote_types(value.dtype, torch.float32)
    log_decay = forgetting_at(starts, _by_channel(log_decay))
    tokens = _unit(query) * key_dim**-0.5, _unit(key), value, log_decay, beta[..., None]
    q, k, v, log_decay, beta = (to_chunks(x.to(dtype), size, key_heads) for x in tokens)
    decays = decays_of(log_decay)

    if log_decay.shape[-1] == 1:
        scores, overlaps = (x @ k.mT * decays.between[..., 0] for x in (q, k))
    else:
        scores, overlaps = ((decays.between * k.unsqueeze(-3)) @ torch.stack([q, k], dim=-1)).unbind(-1)
    targets = beta * torch.cat([k * decays.entering, v], dim=-1)
    solved = torch.linalg.solve_triangular(beta * overlaps, targets, upper=False, unitriangular=True)

    state = v.new_zeros(*v.shape[1:4], key_dim, v.shape[-1]) if state is None else state.unflatten(1, (key_heads, -1))
    state = state.to(dtype)
    chunks = (
        solved[..., :key_dim],
        solved[..., key_dim:],
        q * decays.entering,
        k * decays.leaving,
        scores,
        decays.across,
    )
    outputs = []
    for erasing, writing, entering_queries, leaving_keys, weights, across in zip(
        *map(torch.unbind, chunks), strict=True
    ):
        updates = writing - erasing @ state
        outputs.append(entering_queries @ state + weights @ updates)
        state = across * state + leaving_keys.mT @ updates
    return from_chunks(torch.stack(outputs), length), state.flatten(1, 2)


class _DeltaRule(torch.autograd.Function):
    """The native kernels, which keep only their inputs."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        log_decay: Tensor,
        beta: Tensor,
        starts: Tensor | None,
        state: Tensor | None,
        returns_state: bool,
    ) -> tuple[Tensor, ...]:
        batch, _, heads, value_dim = value.shape
        output = buffers.empty(value)
        last_state = buffers.empty(beta, (batch, heads, key.shape[3], value_dim)) if returns_state else None
        inputs = query, key, value, log_decay, beta, starts, state
        native.launch("delta_rule_forward", inputs, (output, last_state), parts_in_group(value, key))
        ctx.save_for_backward(*inputs)
        return (output,) if last_state is None else (output, last_state)  # torch.compile takes no None here

    @staticmethod
    @first_order_only
    def backward(ctx: Any, doutput: Tensor, dlast_state: Tensor | None = None) -> tuple[Tensor | None, ...]:
        _, key, value, log_decay, beta, _, state = inputs = ctx.saved_tensors
        parts = parts_in_group(value, key)
        dquery, dkey = (new_gradient_by_part(key, parts) for _ in range(2))
        others = [buffers.empty(x) for x in (value, log_decay, beta)]
        dstate = None if state is None else buffers.empty(state)
        inputs = with_contiguous_rows(doutput), as_state(dlast_state), *inputs
        native.launch("delta_rule_backward", inputs, (dquery, dkey, *others, dstate), parts)
        return add_parts(dquery, parts), add_parts(dkey, parts), *others, None, dstate, None
