"""A language-model head that gives each target's log-probability, and other scores, without holding all the logits.

With `p = softmax(logits)` at one position:

    log_probs = log p[target]              entropy = -sum(p * log p)          log_sum_sq_probs = log sum(p ** 2)
    mean_logits = mean(logits)             is_top1 = argmax(logits) == target

The first two have gradients. In general the backward pass builds the logits again, which makes four matrix products.
Two common cases take their gradients in the forward pass, and only scale them later: a frozen head (two products), and
a loss that weights all targets equally (three).
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from oslo.compat.derivatives import first_order_only
from oslo.kernels.arguments import at_positions, wide_dtype, without_autocast
from oslo.kernels.chunked_head import (
    LOWEST_EXPONENT,
    ChunkedHead,
    HeadGradients,
    HeadInputs,
    LogitsChunk,
    Softmax,
    Vocabulary,
    prepare_head,
    row_blocks,
    soft_capped,
)


class TokenScores(NamedTuple):
    """Each has the shape of the targets, and is zero where they are ignored. What was not asked for is None."""

    log_probs: Tensor
    entropy: Tensor | None = None
    log_sum_sq_probs: Tensor | None = None
    mean_logits: Tensor | None = None
    is_top1: Tensor | None = None


def scores_of_logits(
    logits: Tensor, targets: Tensor, wanted: Collection[str] = (), ignore_index: int = -100
) -> TokenScores:
    """The scores in plain PyTorch. logits: (..., vocabulary); targets: (...)."""
    positions = (targets.flatten() != ignore_index).nonzero()[:, 0]
    kept = targets.flatten()[positions].long()
    logits = logits.flatten(0, -2)[positions].to(wide_dtype(logits))
    log_p = logits.log_softmax(-1)
    formulas = {
        "log_probs": lambda: -F.nll_loss(log_p, kept, reduction="none"),
        "entropy": lambda: -(log_p.exp() * log_p.clamp(min=LOWEST_EXPONENT)).sum(-1),
        "log_sum_sq_probs": lambda: (2 * log_p.detach()).logsumexp(-1),
        "mean_logits": lambda: logits.detach().mean(-1),
        "is_top1": lambda: logits.argmax(-1) == kept,
    }
    scores = {name: at_positions(formulas[name](), positions, targets.shape) for name in {"log_probs", *wanted}}
    return TokenScores(**scores)


def _local_extras(chunk: LogitsChunk, max_logit: Tensor, cap: float, wanted: Collection[str]) -> Tensor:
    """(chunk's rows, 3), over this rank's columns. With `d = logit - max_logit`, the three are `sum(d * exp(d))`,
    `sum(exp(2 * d))`, and 1 where the target is the first largest logit. Those that `wanted` does not need are zero.
    """
    extras = max_logit.new_zeros(len(max_logit), 3)
    for block in row_blocks(chunk.logits):
        logits = chunk.logits[block]
        if "is_top1" in wanted:
            extras[block, 2] = logits.max(-1).indices == chunk.target_columns[block]
        if "entropy" not in wanted and "log_sum_sq_probs" not in wanted:
            continue
        shifted = soft_capped(logits.to(extras.dtype), cap) - max_logit[block, None]
        exponentials = shifted.exp()
        if "entropy" in wanted:
            extras[block, 0] = shifted.clamp_(min=LOWEST_EXPONENT).mul_(exponentials).sum(-1)
        if "log_sum_sq_probs" in wanted:
            extras[block, 1] = exponentials.square_().sum(-1)
    return extras


def _pooled_scores(stats: Tensor, vocabulary_size: int) -> tuple[Softmax, TokenScores]:
    """stats: (ranks, rows, 7), each rank's `local_stats` followed by its `_local_extras`."""
    softmax = Softmax.pooled(stats[..., :4])
    maxima, exp_sums, _, _, weighted_sums, squared_sums, top1_flags = stats.unbind(-1)
    offsets = (maxima - softmax.max_logit).clamp(min=LOWEST_EXPONENT)
    log_exp_sum = softmax.exp_sum.log()
    weighted_sum = (offsets.exp() * (weighted_sums + offsets * exp_sums)).sum(0)
    squared_sum = ((2 * offsets).exp() * squared_sums).sum(0)
    first_largest_rank = maxima.argmax(0, keepdim=True)
    return softmax, TokenScores(
        log_probs=(softmax.target_logit - softmax.max_logit) - log_exp_sum,
        entropy=log_exp_sum - weighted_sum / softmax.exp_sum,
        log_sum_sq_probs=squared_sum.log() - 2 * log_exp_sum,
        mean_logits=softmax.logit_sum / vocabulary_size,
        is_top1=top1_flags.gather(0, first_largest_rank)[0] > 0,
    )


def _overwrite_with_both_gradients(chunk: LogitsChunk, cap: float, per_row: Sequence[Tensor]) -> None:
    """Turns the logits into `dlog_probs * (one_hot - p) - dentropy * p * (log p + entropy)`, times the cap's slope."""
    for block in row_blocks(chunk.logits):
        max_logit, exp_sum, entropy, dlog_probs, dentropy = (values[chunk.rows][block, None] for values in per_row)
        logits = soft_capped(chunk.logits[block].to(max_logit.dtype), cap)
        log_p = (logits - max_logit).sub_(exp_sum.log()).clamp_(min=LOWEST_EXPONENT)
        grad = -log_p.exp() * (dlog_probs + dentropy * (log_p + entropy))
        targets = chunk.target_columns[block, None]
        columns = targets.clamp(0, logits.shape[1] - 1)
        grad.scatter_add_(1, columns, dlog_probs * (columns == targets))
        if cap:
            grad *= 1 - (logits / cap).square()
        chunk.logits[block] = grad


class _HeadTokenScores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, head: ChunkedHead, wanted: Collection[str], is_early: bool, *tensors: Any) -> Any:
        inputs = HeadInputs(*tensors)
        early = HeadGradients(head, inputs, ctx.needs_input_grad[3:6]) if is_early else None
        parts = [inputs.hidden.new_empty(1, 0, 7, dtype=wide_dtype(inputs.hidden))] if not len(inputs.hidden) else []
        for chunk in head.chunks(inputs):
            stats = head.local_stats(chunk)
            extras = _local_extras(chunk, stats[:, 0], head.cap, wanted)
            parts.append(head.vocabulary.gather(torch.cat([stats, extras], dim=1)))
            if early is not None:
                max_logit, exp_sum, _, _ = Softmax.pooled(parts[-1][..., :4])
                head.overwrite_with_gradient(chunk, max_logit, exp_sum, torch.full_like(exp_sum, -1))
                early.add(chunk)
        softmax, scores = _pooled_scores(torch.cat(parts, dim=1), head.vocabulary.size)

        ctx.head = head
        ctx.early = early
        ctx.save_for_backward(softmax.max_logit, softmax.exp_sum, scores.entropy, *inputs)
        ctx.mark_non_differentiable(scores.log_sum_sq_probs, scores.mean_logits, scores.is_top1)
        ctx.set_materialize_grads(False)
        return tuple(scores)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dlog_probs: Tensor | None, dentropy: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        max_logit, exp_sum, entropy, *tensors = ctx.saved_tensors
        if dlog_probs is None:
            dlog_probs = torch.zeros_like(entropy)
        if dentropy is not None and not dentropy.any():
            dentropy = None  # autograd gives zeros to an unused output that has passed through another function
        grads = ctx.early.scaled(dlog_probs) if ctx.early is not None and dentropy is None else None
        ctx.early = None  # they are scaled in place, so a second backward pass must compute them again
        if grads is not None:
            return None, None, None, *grads, None

        head: ChunkedHead = ctx.head
        inputs = HeadInputs(*tensors)
        gradients = HeadGradients(head, inputs, ctx.needs_input_grad[3:6])
        with without_autocast(dlog_probs):
            for chunk in head.chunks(inputs):
                rows = chunk.rows
                if dentropy is None:
                    head.overwrite_with_gradient(chunk, max_logit[rows], exp_sum[rows], -dlog_probs[rows])
                else:
                    _overwrite_with_both_gradients(chunk, head.cap, (max_logit, exp_sum, entropy, dlog_probs, dentropy))
                gradients.add(chunk)
        return None, None, None, *gradients.tensors(), None


@torch.compiler.disable  # the number of scored rows depends on the labels
def head_token_scores(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    wanted: Collection[str] = (),
    *,
    vocabulary: Vocabulary | None = None,
    ignore_index: int = -100,
    soft_cap: float | None = None,
    expects_equal_weights: bool = False,
    use_native: bool = True,
) -> TokenScores:
    """Scores the targets under `softmax(F.linear(hidden, weight, bias).float())`.

    Args:
        hidden, weight, bias, targets, vocabulary, ignore_index, soft_cap, use_native: as in `head_cross_entropy`.
        wanted: the fields of `TokenScores` to compute besides `log_probs`.
        expects_equal_weights: the loss is likely to be a multiple of `log_probs.sum()`. If it is, that saves a matrix
            product. If it is not, that costs two, and the gradients are still right.

    Returns:
        The scores, in fp32 unless `hidden` is wider.
    """
    if unknown := set(wanted) - set(TokenScores._fields):
        raise ValueError(f"There is no score named {min(unknown)!r}. Choose from {', '.join(TokenScores._fields)}.")
    given = HeadInputs(hidden, weight, bias, targets)
    head, inputs, positions = prepare_head(given, vocabulary, ignore_index, soft_cap, use_native)
    is_early = inputs.takes_early_gradients(expects_equal_weights)
    with without_autocast(hidden):
        scores = TokenScores(*_HeadTokenScores.apply(head, wanted, is_early, *inputs))._asdict()
    names = dict.fromkeys(["log_probs", *wanted])
    return TokenScores(**{name: at_positions(scores[name], positions, targets.shape) for name in names})
