"""A language-model head and its cross entropy in one operation, which never holds all the logits.

A mean or a sum takes its gradients in the forward pass, chunk by chunk, and so costs the same three matrix products as
the unfused loss. An unreduced loss costs a fourth, because its backward pass brings a weight for each row and has to
build the logits again.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from oslo.compat.derivatives import first_order_only
from oslo.kernels import selfcheck
from oslo.kernels.arguments import at_positions, wide_dtype, without_autocast
from oslo.kernels.chunked_head import ChunkedHead, HeadGradients, HeadInputs, Vocabulary, prepare_head, soft_capped


def head_cross_entropy_reference(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, soft_cap: float | None = None, **options: Any
) -> Tensor:
    """`head_cross_entropy` in plain PyTorch, with all the logits."""
    logits = soft_capped(F.linear(hidden, weight, bias), soft_cap)
    return F.cross_entropy(logits.to(wide_dtype(logits)), targets, **options)


def _losses_and_gradients(
    head: ChunkedHead, inputs: HeadInputs, label_smoothing: float, scales: Tensor | None, needed: Sequence[bool]
) -> tuple[Tensor, list[Tensor | None]]:
    """Each row's loss and, given `scales` (rows), the `needed` gradients of `(scales * losses).sum()`."""
    losses = inputs.hidden.new_empty(len(inputs.hidden), dtype=wide_dtype(inputs.hidden))
    gradients = HeadGradients(head, inputs, needed)
    for chunk in head.chunks(inputs):
        max_logit, exp_sum, target_logit, logit_sum = head.softmax(chunk)
        if label_smoothing:
            target_logit = target_logit.lerp(logit_sum / head.vocabulary.size, label_smoothing)
        losses[chunk.rows] = (max_logit - target_logit) + exp_sum.log()
        if scales is not None:
            head.overwrite_with_gradient(chunk, max_logit, exp_sum, scales[chunk.rows], label_smoothing)
            gradients.add(chunk)
    return losses, gradients.tensors()


class _HeadCrossEntropy(torch.autograd.Function):
    """`divisor` divides the sum of the rows' losses. Without one, they are returned as they are."""

    @staticmethod
    def forward(
        ctx: Any, head: ChunkedHead, label_smoothing: float, divisor: Tensor | None, is_early: bool, *tensors: Any
    ) -> Tensor:
        ctx.save_for_backward(*tensors)
        ctx.head = head
        ctx.label_smoothing = label_smoothing
        ctx.divisor = divisor
        inputs = HeadInputs(*tensors)
        needed = [is_early and is_needed for is_needed in ctx.needs_input_grad[4:7]]
        scales = None
        if divisor is not None and any(needed):
            scales = divisor.reciprocal().expand(len(inputs.hidden))
        losses, grads = _losses_and_gradients(head, inputs, label_smoothing, scales, needed)
        ctx.early_grads = None if scales is None else grads
        return losses if divisor is None else losses.sum() / divisor

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
        grads = ctx.early_grads
        ctx.early_grads = None  # they are scaled in place, so a second backward pass must compute them again
        if grads is None:
            inputs = HeadInputs(*ctx.saved_tensors)
            scales = dloss if ctx.divisor is None else (dloss / ctx.divisor).expand(len(inputs.hidden))
            with without_autocast(dloss):
                _, grads = _losses_and_gradients(
                    ctx.head, inputs, ctx.label_smoothing, scales, ctx.needs_input_grad[4:7]
                )
        elif not (dloss.is_cpu and dloss == 1):  # on a GPU, asking costs more than multiplying
            grads = [grad if grad is None else grad.mul_(dloss) for grad in grads]
        return None, None, None, None, *grads, None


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

    Args:
        hidden: (..., hidden_size). With a sharded vocabulary, its gradient is this rank's part, for the caller to sum.
        weight: (this rank's tokens, hidden_size).
        bias: (this rank's tokens).
        targets: (...), ids in the whole vocabulary.
        vocabulary: which tokens this rank has; by default all.
        reduction, ignore_index, label_smoothing: as in `F.cross_entropy`.
        soft_cap: if given, a logit counts as `soft_cap * tanh(logit / soft_cap)`.
        use_native: False runs PyTorch's operations on each chunk.

    Returns:
        A scalar or, without a reduction, a loss for each target; in fp32, unless `hidden` is wider.
    """
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}.")
    given = HeadInputs(hidden, weight, bias, targets)
    head, inputs, positions = prepare_head(given, vocabulary, ignore_index, soft_cap, use_native)
    divisor = None
    if reduction != "none":
        count = len(positions) if reduction == "mean" else 1
        divisor = inputs.hidden.new_full((), count, dtype=wide_dtype(inputs.hidden))
    is_early = divisor is not None and inputs.allows_early_gradients
    with without_autocast(hidden):
        loss = _HeadCrossEntropy.apply(head, label_smoothing, divisor, is_early, *inputs)
    return at_positions(loss, positions, targets.shape) if reduction == "none" else loss


@selfcheck.cases_for("cross_entropy")
def _self_check_cases(draw: selfcheck.KernelInputs, vocab_size: int) -> Iterator[selfcheck.KernelCase]:
    hidden, weight = draw.halves(9, 4), draw.halves(vocab_size, 4)
    for soft_cap in (None, 5.0):
        options = {"bias": None, "targets": draw.integers(vocab_size, 9), "label_smoothing": 0.1, "soft_cap": soft_cap}
        yield selfcheck.KernelCase(head_cross_entropy, head_cross_entropy_reference, [hidden, weight], options)
