"""The divergence of a student's next-token distribution from a teacher's, without holding all the logits of either.

With `p` the student's distribution at one position, `q` the teacher's, and `m = (1 - beta) * p + beta * q`:

    beta       divergence                                     its gradient for the student's logits
    0          KL(q || p)                                     p - q
    1          KL(p || q)                                     p * (log(p / q) - KL(p || q))
    between    beta * KL(q || m) + (1 - beta) * KL(p || m)    (1 - beta) * p * (log(p / m) - KL(p || m))

The last is the generalized Jensen-Shannon divergence of https://arxiv.org/abs/2306.13649. The first two have its form,
with `p` and `q` for `m`. Each chunk of rows gets both heads' logits once. The ranks that divide the vocabulary then
pool a few numbers for each row, twice: what defines the two softmaxes, and the sums above.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from oslo.compat.derivatives import first_order_only
from oslo.kernels import native, selfcheck
from oslo.kernels.arguments import at_positions, autocast_dtype, checked, wide_dtype, without_autocast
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
from oslo.kernels.weight_casts import cast_weight


class FrozenHead(NamedTuple):
    """A teacher's logits on this rank are `soft_capped(F.linear(hidden, weight, bias), soft_cap)`."""

    hidden: Tensor  # (rows, its hidden_size): a row for each position that is scored, in their order
    weight: Tensor  # (columns, its hidden_size), for the same tokens as the student's
    bias: Tensor | None = None
    soft_cap: float | None = None


class Divergences(NamedTuple):
    """A value for each position, which is zero where that is ignored."""

    divergence: Tensor
    entropy: Tensor  # the student's, without a gradient


def _weights(beta: float) -> tuple[float, float]:
    """Of KL(p || m) and of KL(q || m) in the divergence."""
    return (beta, 1 - beta) if beta in (0, 1) else (1 - beta, beta)


def _log_mixture(log_p: Tensor, log_q: Tensor, beta: float) -> Tensor:
    if beta in (0, 1):
        return log_q if beta else log_p
    return torch.logaddexp(log_p + math.log1p(-beta), log_q + math.log(beta))


def _sums(log_p: Tensor, log_q: Tensor, beta: float) -> Tensor:
    """(rows, columns) -> (rows, 3): those columns' terms of KL(p || m), of KL(q || m), and of the entropy of p."""
    log_m = _log_mixture(log_p, log_q, beta)
    p = log_p.exp()
    terms = (p * (log_p - log_m), log_q.exp() * (log_q - log_m), -p * log_p)
    return torch.stack([term.sum(-1) for term in terms], dim=-1)


def _from_sums(sums: Tensor, beta: float) -> Divergences:
    of_student, of_teacher, entropy = sums.unbind(-1)
    student_weight, teacher_weight = _weights(beta)
    return Divergences(student_weight * of_student + teacher_weight * of_teacher, entropy.detach().clone())


def divergences_of_logits(student: Tensor, teacher: Tensor, beta: float) -> Divergences:
    """In plain PyTorch, from whole logits: (rows, vocabulary) each."""
    log_p, log_q = (x.to(wide_dtype(x)).log_softmax(-1).clamp(min=LOWEST_EXPONENT) for x in (student, teacher))
    return _from_sums(_sums(log_p, log_q.detach(), beta), beta)


@dataclass(frozen=True)
class _HeadPair:
    """The steps on a chunk of both heads' logits.

    Their `norms` are (chunk's rows, 4): the largest logit and the log of the sum of exp(logit - largest), over the
    whole vocabulary, for the student and then for the teacher.
    """

    student: ChunkedHead
    teacher: ChunkedHead
    beta: float
    is_native: bool

    def norms(self, student: LogitsChunk, teacher: LogitsChunk) -> Tensor:
        """Call it on every rank."""
        own = torch.cat([self.student.local_stats(student), self.teacher.local_stats(teacher)], dim=1)
        softmaxes = map(Softmax.pooled, self.student.vocabulary.gather(own).chunk(2, dim=-1))
        return torch.stack([value for one in softmaxes for value in (one.max_logit, one.exp_sum.log())], dim=1)

    def sums(self, student: Tensor, teacher: Tensor, norms: Tensor) -> Tensor:
        """`_sums` over the whole vocabulary. Call it on every rank."""
        sums = norms.new_empty(len(norms), 3)
        if self.is_native:
            native.launch("divergence_sums", (student, teacher, norms), (sums,), *self._settings)
        else:
            for block, _, log_p, log_q in self._log_probs(student, teacher, norms):
                sums[block] = _sums(log_p, log_q, self.beta)
        return self.student.vocabulary.gather(sums).sum(0)

    def overwrite_with_gradient(
        self, student: Tensor, teacher: Tensor, norms: Tensor, sums: Tensor, scales: Tensor
    ) -> None:
        """Turns the student's logits into the gradient of each row's `scale * divergence`."""
        student_weight, _ = _weights(self.beta)
        factors = torch.stack([sums[:, 0], scales * (student_weight or 1)], dim=1)
        if self.is_native:
            native.launch("divergence_gradient", (teacher, norms, factors), (student,), *self._settings)
            return
        for block, logits, log_p, log_q in self._log_probs(student, teacher, norms):
            mean, scale = factors[block].split(1, dim=1)
            if self.beta == 0:
                grad = log_p.exp() - log_q.exp()
            else:
                grad = log_p.exp() * (log_p - _log_mixture(log_p, log_q, self.beta) - mean)
            if cap := self.student.cap:
                scale = scale * (1 - (logits / cap).square())
            student[block] = grad.mul_(scale)

    @property
    def _settings(self) -> tuple[float, float, float]:
        return self.beta, self.student.cap, self.teacher.cap

    def _log_probs(
        self, student: Tensor, teacher: Tensor, norms: Tensor
    ) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
        """For each block of rows: its place, the student's capped logits, log p and log q."""
        for block in row_blocks(student):
            student_max, student_log_sum, teacher_max, teacher_log_sum = norms[block].split(1, dim=1)
            logits = soft_capped(student[block].to(norms.dtype), self.student.cap)
            teacher_logits = soft_capped(teacher[block].to(norms.dtype), self.teacher.cap)
            log_p = (logits - student_max).sub_(student_log_sum).clamp_(min=LOWEST_EXPONENT)
            log_q = (teacher_logits - teacher_max).sub_(teacher_log_sum).clamp_(min=LOWEST_EXPONENT)
            yield block, logits, log_p, log_q


class _HeadDivergence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pair: _HeadPair, is_early: bool, *tensors: Any) -> tuple[Tensor, Tensor]:
        inputs, teacher_inputs = HeadInputs(*tensors[:4]), HeadInputs(*tensors[4:])
        early = HeadGradients(pair.student, inputs, ctx.needs_input_grad[2:5]) if is_early else None
        norms = inputs.hidden.new_empty(len(inputs.hidden), 4, dtype=wide_dtype(inputs.hidden))
        sums = norms.new_empty(len(norms), 3)
        for student, teacher in zip(pair.student.chunks(inputs), pair.teacher.chunks(teacher_inputs), strict=True):
            rows = student.rows
            norms[rows] = pair.norms(student, teacher)
            sums[rows] = pair.sums(student.logits, teacher.logits, norms[rows])
            if early is not None:
                ones = norms.new_ones(len(student.logits))
                pair.overwrite_with_gradient(student.logits, teacher.logits, norms[rows], sums[rows], ones)
                early.add(student)

        ctx.pair = pair
        ctx.early = early
        ctx.save_for_backward(norms, sums, *tensors)
        divergence, entropy = _from_sums(sums, pair.beta)
        ctx.mark_non_differentiable(entropy)
        return divergence, entropy

    @staticmethod
    @first_order_only
    def backward(ctx: Any, scales: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        grads = None if ctx.early is None else ctx.early.scaled(scales)
        ctx.early = None  # they are scaled in place, so a second backward pass must compute them again
        if grads is None:
            pair: _HeadPair = ctx.pair
            norms, sums, *tensors = ctx.saved_tensors
            inputs, teacher_inputs = HeadInputs(*tensors[:4]), HeadInputs(*tensors[4:])
            gradients = HeadGradients(pair.student, inputs, ctx.needs_input_grad[2:5])
            with without_autocast(scales):
                chunks = zip(pair.student.chunks(inputs), pair.teacher.chunks(teacher_inputs), strict=True)
                for student, teacher in chunks:
                    rows = student.rows
                    pair.overwrite_with_gradient(student.logits, teacher.logits, norms[rows], sums[rows], scales[rows])
                    gradients.add(student)
            grads = gradients.tensors()
        return None, None, *grads, *[None] * 5


def _teacher_inputs(teacher: FrozenHead, student: HeadInputs) -> HeadInputs:
    """Checks the teacher's shapes against the student's, and follows autocast."""
    hidden, weight, bias, _ = teacher
    if hidden.shape != (len(student.hidden), weight.shape[1]) or len(weight) != len(student.weight):
        raise ValueError(
            f"The student scores {len(student.hidden)} positions over {len(student.weight)} tokens, but the teacher's "
            f"hidden states have the shape {tuple(hidden.shape)}, and its head {tuple(weight.shape)}."
        )
    dtype = autocast_dtype(hidden) or weight.dtype
    bias = checked("The teacher's bias", bias, weight.shape[:1])
    weight = cast_weight(weight.detach(), dtype)
    return HeadInputs(hidden.detach().to(dtype), weight, None if bias is None else bias.detach(), student.targets)


@torch.compiler.disable  # the number of scored rows depends on the labels
def head_divergences(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    teacher: FrozenHead,
    beta: float,
    *,
    vocabulary: Vocabulary | None = None,
    ignore_index: int = -100,
    soft_cap: float | None = None,
    expects_equal_weights: bool = False,
    use_native: bool = True,
) -> Divergences:
    """Compares `softmax(F.linear(hidden, weight, bias).float())` with the teacher's distribution.

    Args:
        hidden, weight, bias, vocabulary, ignore_index, soft_cap, use_native: as in `head_cross_entropy`.
        targets: only say which positions are ignored.
        beta: chooses the divergence, from 0 to 1.
        expects_equal_weights: the loss is likely to be a multiple of `divergence.sum()`. If it is, that saves the two
            products that build the logits again. If it is not, the gradients are still right.

    Returns:
        Tensors with the shape of `targets`, in fp32 unless `hidden` is wider.
    """
    if not 0 <= beta <= 1:
        raise ValueError(f"beta must be from 0 to 1, not {beta!r}.")
    given = HeadInputs(hidden, weight, bias, targets)
    head, inputs, positions = prepare_head(given, vocabulary, ignore_index, soft_cap, use_native)
    teacher_inputs = _teacher_inputs(teacher, inputs)
    is_teacher_native = use_native and native.supports("cross_entropy", teacher_inputs.hidden, teacher_inputs.weight)
    is_native = head.is_native and is_teacher_native and native.supports("divergence", inputs.hidden, inputs.weight)
    teacher_head = ChunkedHead(head.vocabulary, teacher.soft_cap or 0.0, is_teacher_native)
    pair = _HeadPair(head, teacher_head, beta, is_native)
    with without_autocast(hidden):
        values = _HeadDivergence.apply(
            pair, inputs.takes_early_gradients(expects_equal_weights), *inputs, *teacher_inputs
        )
    return Divergences(*(at_positions(one, positions, targets.shape) for one in values))


@selfcheck.cases_for("divergence")
def _self_check_cases(draw: selfcheck.KernelInputs, vocab_size: int) -> Iterator[selfcheck.KernelCase]:
    hidden, weight, teacher_hidden, teacher_weight = (draw.halves(rows, 4) for rows in (9, vocab_size) * 2)
    teacher = FrozenHead(teacher_hidden.detach(), teacher_weight.detach())
    targets = draw.integers(vocab_size, 9)

    def fused(hidden: Tensor, weight: Tensor, beta: float, soft_cap: float | None) -> Tensor:
        return head_divergences(hidden, weight, None, targets, teacher, beta, soft_cap=soft_cap).divergence

    def reference(hidden: Tensor, weight: Tensor, beta: float, soft_cap: float | None) -> Tensor:
        teacher_logits = F.linear(teacher.hidden.double(), teacher.weight.double())
        return divergences_of_logits(soft_capped(F.linear(hidden, weight), soft_cap), teacher_logits, beta).divergence

    for beta, soft_cap in ((0.0, None), (0.3, 5.0), (1.0, None)):
        yield selfcheck.KernelCase(fused, reference, [hidden, weight], {"beta": beta, "soft_cap": soft_cap})
