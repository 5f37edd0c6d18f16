"""A language-model head and its cross entropy in one operation, which never holds all the logits.

Rows go through in chunks. Each chunk's logits are reduced to four numbers a row, which ranks that hold parts of the
vocabulary pool, and are then overwritten by their gradient and multiplied back at once. So a summed loss costs the
same three matrix products as the unfused one. An unreduced loss costs a fourth, because its backward pass brings a
weight for each row and has to build the logits again.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from oslo.compat.derivatives import first_order_only
from oslo.kernels import buffers, native
from oslo.kernels.arguments import autocast_dtype, checked, without_autocast
from oslo.kernels.matmul import matmul, matmul_reference

# Fewer rows would leave the products waiting for memory; more chunks would add collectives and rounding.
_MIN_CHUNK_ROWS = 256
_MAX_CHUNKS = 8
_ROW_ALIGNMENT = 32  # elements: an odd vocabulary must not cost the kernels their wide loads


@dataclass(frozen=True)
class Vocabulary:
    """The part of a vocabulary that a head computes."""

    size: int  # of the whole
    start: int = 0
    gather: Callable[[Tensor], Tensor] = lambda stats: stats[None]  # (...) on each rank -> (ranks, ...)


def _capped(logits: Tensor, cap: float) -> Tensor:
    return cap * torch.tanh(logits / cap) if cap else logits


def head_cross_entropy_reference(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, soft_cap: float | None = None, **options: Any
) -> Tensor:
    logits = _capped(F.linear(hidden, weight, bias), soft_cap or 0)
    return F.cross_entropy(logits.to(torch.promote_types(logits.dtype, torch.float32)), targets, **options)


def stats_reference(logits: Tensor, targets: Tensor, stats: Tensor, cap: float) -> None:
    """See `cross_entropy_stats` in csrc."""
    logits = _capped(logits.to(stats.dtype), cap)
    top = logits.amax(-1).clamp(min=torch.finfo(stats.dtype).min)
    columns = targets.clamp(0, logits.shape[1] - 1)
    chosen = torch.where(columns == targets, logits.gather(1, columns[:, None])[:, 0], 0)
    torch.stack([top, (logits - top[:, None]).exp_().sum(-1), chosen, logits.sum(-1)], dim=1, out=stats)


def gradient_reference(
    targets: Tensor, norms: Tensor, logits: Tensor, on_target: float, on_all: float, cap: float
) -> None:
    """See `cross_entropy_gradient` in csrc."""
    top, exponentials, scale = norms.split(1, dim=1)
    capped = _capped(logits.to(norms.dtype), cap)
    grad = (capped - top).exp_().div_(exponentials).sub_(on_all)
    columns = targets.clamp(0, logits.shape[1] - 1)
    grad.scatter_add_(1, columns[:, None], (columns == targets)[:, None].to(grad.dtype) * -on_target)
    logits.copy_(grad.mul_(scale * (1 - (capped / cap).square()) if cap else scale))


@dataclass(frozen=True)
class _Plan:
    vocabulary: Vocabulary
    smoothing: float
    cap: float
    is_native: bool

    def run(
        self, inputs: Sequence[Any], scales: Tensor | None, needed: Sequence[bool]
    ) -> tuple[Tensor, list[Tensor | None]]:
        """Each row's loss and, given `scales`, the `needed` gradients of the losses' sum under those weights."""
        hidden, weight, bias, targets = inputs
        rows, multiply = len(hidden), matmul if self.is_native else matmul_reference
        exact = torch.promote_types(hidden.dtype, torch.float32)
        losses = hidden.new_empty(rows, dtype=exact)
        dhidden = buffers.empty(hidden) if needed[0] else None
        dweight = (buffers.empty(weight) if rows else torch.zeros_like(weight)) if needed[1] else None
        dbias = torch.zeros_like(bias, dtype=exact) if needed[2] else None

        chunks = min(max(rows // _MIN_CHUNK_ROWS, 1), _MAX_CHUNKS)
        step = max(-(-rows // chunks), 1)
        buffer = buffers.empty(hidden, (min(step, rows), len(weight) + -len(weight) % _ROW_ALIGNMENT))
        for start in range(0, rows, step):
            part = slice(start, start + step)
            x, columns = hidden[part], targets[part] - self.vocabulary.start
            logits = multiply(x, weight, buffer[: len(x), : len(weight)], bias)
            losses[part], top, exponentials = self._losses(logits, columns, exact)
            if scales is None:
                continue
            self._overwrite_with_gradient(logits, columns, torch.stack([top, exponentials, scales[part]], dim=1))
            if dhidden is not None:
                multiply(logits, weight.t(), dhidden[part])
            if dweight is not None:
                multiply(logits.t(), x.t(), dweight, adds=start > 0)
            if dbias is not None:
                dbias += logits.sum(0, dtype=exact)
        return losses, [dhidden, dweight, dbias]

    def _losses(self, logits: Tensor, columns: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        stats = logits.new_empty(len(logits), 4, dtype=dtype)
        if self.is_native:
            native.launch("cross_entropy_stats", (logits, columns), (stats,), self.cap)
        else:
            stats_reference(logits, columns, stats, self.cap)
        tops, partial_sums, chosen, totals = self.vocabulary.gather(stats).unbind(-1)
        top = tops.amax(0)
        exponentials = (partial_sums * (tops - top).exp()).sum(0)
        expected = chosen.sum(0)
        if self.smoothing:
            expected = expected.lerp(totals.sum(0) / self.vocabulary.size, self.smoothing)
        return (top - expected) + exponentials.log(), top, exponentials

    def _overwrite_with_gradient(self, logits: Tensor, columns: Tensor, norms: Tensor) -> None:
        settings = (1 - self.smoothing, self.smoothing / self.vocabulary.size, self.cap)
        if self.is_native:
            native.launch("cross_entropy_gradient", (columns, norms), (logits,), *settings)
        else:
            gradient_reference(columns, norms, logits, *settings)


class _HeadCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: _Plan, divisor: Tensor | None, early: bool, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        ctx.plan, ctx.divisor = plan, divisor
        needed = [early and need for need in ctx.needs_input_grad[3:6]]
        scales = divisor.reciprocal().expand(len(inputs[0])) if divisor is not None and any(needed) else None
        losses, grads = plan.run(inputs, scales, needed)
        ctx.grads = None if scales is None else grads
        return losses if divisor is None else losses.sum() / divisor

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
        # Taken, not read: they are scaled in place, so a second backward pass computes them again.
        grads, ctx.grads = ctx.grads, None
        if grads is None:
            inputs = ctx.saved_tensors
            scales = dloss if ctx.divisor is None else (dloss / ctx.divisor).expand(len(inputs[0]))
            with without_autocast(dloss):
                _, grads = ctx.plan.run(inputs, scales, ctx.needs_input_grad[3:6])
        elif not (dloss.is_cpu and dloss == 1):  # on a GPU, asking costs more than multiplying
            grads = [grad if grad is None else grad.mul_(dloss) for grad in grads]
        return None, None, None, *grads, None


@torch.compiler.disable  # the number of scored rows depends on the labels
def head_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    *,
    vocabulary: Vocabulary | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    soft_cap: float | None = None,
    use_native: bool = True,
) -> Tensor:
    """`F.cross_entropy(F.linear(hidden, weight, bias).float(), targets, ...)`.

    hidden: (..., width); weight: (local vocabulary, width); bias: (local vocabulary); targets: (...), in the whole
    vocabulary. With a sharded vocabulary, the gradient of `hidden` is this rank's part, for the caller to sum.
    With `soft_cap`, a logit counts as `soft_cap * tanh(logit / soft_cap)`.
    """
    vocabulary = vocabulary or Vocabulary(len(weight))
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}.")
    if targets.numel() != hidden.shape[:-1].numel():
        raise ValueError(f"There are {targets.numel()} labels for {hidden.shape[:-1].numel()} positions.")
    if soft_cap is not None and not soft_cap > 0:
        raise ValueError(f"soft_cap must be positive, not {soft_cap}.")
    if targets.device != hidden.device:
        raise RuntimeError(f"The labels are on {targets.device}, but the hidden states are on {hidden.device}.")
    if targets.is_floating_point():
        raise TypeError(f"Labels must be integers, not {targets.dtype}.")

    # Ignored rows are dropped before the products: in instruction tuning they are most of the batch.
    scored = (targets.flatten() != ignore_index).nonzero()[:, 0]
    x, kept = hidden.reshape(-1, hidden.shape[-1]).index_select(0, scored), targets.flatten()[scored].long()
    if ((kept < 0) | (kept >= vocabulary.size)).any():
        raise IndexError(f"Labels must be {ignore_index}, or from 0 to {vocabulary.size - 1}.")

    if dtype := autocast_dtype(x):
        x, weight = x.to(dtype), weight.to(dtype)
    bias = checked("bias", bias, weight.shape[:1])
    is_native = use_native and native.supports("cross_entropy", x, weight)
    plan = _Plan(vocabulary, label_smoothing, soft_cap or 0.0, is_native)
    exact = torch.promote_types(x.dtype, torch.float32)
    divisor = None if reduction == "none" else x.new_full((), len(kept) if reduction == "mean" else 1, dtype=exact)
    # fp16 gradients underflow without the loss scale, which only the backward pass knows.
    early = torch.is_grad_enabled() and divisor is not None and x.dtype != torch.float16
    with without_autocast(hidden):
        loss = _HeadCrossEntropy.apply(plan, divisor, early, x, weight, bias, kept)
    if reduction == "none":
        return loss.new_zeros(targets.numel()).index_copy(0, scored, loss).view(targets.shape)
    return loss
