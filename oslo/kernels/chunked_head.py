"""A language-model head that builds its logits for a chunk of rows at a time, in one buffer.

A chunk's logits are reduced to a few numbers for each row, which the ranks that hold parts of the vocabulary pool. They
can then be overwritten by their gradient, and multiplied back into the gradients of the hidden states and the weights.

Shapes: `rows` counts the positions that have a target, and `columns` the tokens of this rank's part of the vocabulary.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from oslo.kernels import buffers, native
from oslo.kernels.arguments import autocast_dtype, checked, wide_dtype
from oslo.kernels.matmul import matmul, matmul_reference
from oslo.kernels.weight_casts import cast_weight
from oslo.transfer import upload

# Fewer rows would leave the products waiting for memory; more chunks would add collectives and rounding.
_MIN_CHUNK_ROWS = 256
_MAX_CHUNKS = 8
_ROW_ALIGNMENT = 32  # elements: an odd vocabulary must not cost the kernels their wide loads
# The logits that PyTorch's operations take at once. On a CPU their temporaries then stay in its cache.
_CPU_BLOCK_ELEMENTS = 1 << 18
_GPU_BLOCK_ELEMENTS = 1 << 26
LOWEST_EXPONENT = -1e4  # its exponential is zero, and unlike -inf it can be multiplied by that zero


@dataclass(frozen=True)
class Vocabulary:
    """The part of a vocabulary that a head computes."""

    size: int  # of the whole
    start: int = 0
    gather: Callable[[Tensor], Tensor] = lambda stats: stats[None]  # (...) on each rank -> (ranks, ...)


class HeadInputs(NamedTuple):
    hidden: Tensor  # (rows, hidden_size)
    weight: Tensor  # (columns, hidden_size)
    bias: Tensor | None  # (columns)
    targets: Tensor  # (rows): token ids in the whole vocabulary

    @property
    def allows_early_gradients(self) -> bool:
        """In the forward pass. fp16 gradients underflow without the loss scale, which only the backward pass knows."""
        return torch.is_grad_enabled() and self.hidden.dtype != torch.float16

    def takes_early_gradients(self, expects_equal_weights: bool) -> bool:
        """For a result with a value for each row. A frozen head's gradients can be scaled by any weights later."""
        is_trained = self.weight.requires_grad or (self.bias is not None and self.bias.requires_grad)
        return self.allows_early_gradients and (expects_equal_weights if is_trained else self.hidden.requires_grad)


class LogitsChunk(NamedTuple):
    rows: slice
    logits: Tensor  # (chunk's rows, columns), valid until the next chunk is built
    target_columns: Tensor  # (chunk's rows): out of range where another rank has the target


class Softmax(NamedTuple):
    """What defines each row's distribution over the whole vocabulary. Every field is (rows)."""

    max_logit: Tensor
    exp_sum: Tensor  # of exp(logit - max_logit)
    target_logit: Tensor
    logit_sum: Tensor

    @classmethod
    def pooled(cls, stats: Tensor) -> "Softmax":
        """Takes every rank's result of `ChunkedHead.local_stats`: (ranks, rows, 4)."""
        maxima, exp_sums, target_logits, logit_sums = stats.unbind(-1)
        max_logit = maxima.amax(0)
        exp_sum = (exp_sums * (maxima - max_logit).exp()).sum(0)
        return cls(max_logit, exp_sum, target_logits.sum(0), logit_sums.sum(0))


def soft_capped(logits: Tensor, cap: float | None) -> Tensor:
    """`cap * tanh(logits / cap)`, or the logits themselves if `cap` is zero or None."""
    return cap * torch.tanh(logits / cap) if cap else logits


def row_blocks(logits: Tensor) -> Iterator[slice]:
    """The rows of a chunk that PyTorch's operations are to take at once."""
    elements = _CPU_BLOCK_ELEMENTS if logits.is_cpu else _GPU_BLOCK_ELEMENTS
    block_rows = max(elements // logits.shape[1], 1)
    return (slice(start, start + block_rows) for start in range(0, len(logits), block_rows))


def stats_reference(logits: Tensor, targets: Tensor, stats: Tensor, cap: float) -> None:
    """The PyTorch form of `cross_entropy_stats` in csrc/common/kernels.h."""
    logits = soft_capped(logits.to(stats.dtype), cap)
    max_logit = logits.amax(-1).clamp(min=torch.finfo(stats.dtype).min)
    exp_sum = (logits - max_logit[:, None]).exp_().sum(-1)
    columns = targets.clamp(0, logits.shape[1] - 1)
    target_logit = torch.where(columns == targets, logits.gather(1, columns[:, None])[:, 0], 0)
    torch.stack([max_logit, exp_sum, target_logit, logits.sum(-1)], dim=1, out=stats)


def gradient_reference(
    targets: Tensor, norms: Tensor, logits: Tensor, on_target: float, on_all: float, cap: float
) -> None:
    """The PyTorch form of `cross_entropy_gradient` in csrc/common/kernels.h."""
    max_logit, exp_sum, scale = norms.split(1, dim=1)
    capped = soft_capped(logits.to(norms.dtype), cap)
    grad = (capped - max_logit).exp_().div_(exp_sum).sub_(on_all)
    columns = targets.clamp(0, logits.shape[1] - 1)
    has_target = (columns == targets).to(grad.dtype)
    grad.scatter_add_(1, columns[:, None], has_target[:, None] * -on_target)
    if cap:
        scale = scale * (1 - (capped / cap).square())
    logits.copy_(grad.mul_(scale))


@dataclass(frozen=True)
class ChunkedHead:
    """The steps that the fused losses take on each chunk."""

    vocabulary: Vocabulary
    cap: float  # zero for no soft cap
    is_native: bool

    @property
    def multiply(self) -> Callable[..., Tensor]:
        return matmul if self.is_native else matmul_reference

    def chunks(self, inputs: HeadInputs) -> Iterator[LogitsChunk]:
        hidden, weight, bias, targets = inputs
        rows = len(hidden)
        columns = len(weight)
        chunk_count = min(max(rows // _MIN_CHUNK_ROWS, 1), _MAX_CHUNKS)
        chunk_rows = max(-(-rows // chunk_count), 1)
        buffer = buffers.empty(hidden, (min(chunk_rows, rows), columns + -columns % _ROW_ALIGNMENT))
        for start in range(0, rows, chunk_rows):
            part = slice(start, min(start + chunk_rows, rows))
            logits = self.multiply(hidden[part], weight, buffer[: part.stop - start, :columns], bias)
            yield LogitsChunk(part, logits, targets[part] - self.vocabulary.start)

    def local_stats(self, chunk: LogitsChunk) -> Tensor:
        """(chunk's rows, 4): the fields of `Softmax`, over this rank's columns alone."""
        stats = chunk.logits.new_empty(len(chunk.logits), 4, dtype=wide_dtype(chunk.logits))
        if self.is_native:
            native.launch("cross_entropy_stats", (chunk.logits, chunk.target_columns), (stats,), self.cap)
        else:
            for rows in row_blocks(chunk.logits):
                stats_reference(chunk.logits[rows], chunk.target_columns[rows], stats[rows], self.cap)
        return stats

    def softmax(self, chunk: LogitsChunk) -> Softmax:
        """Over the whole vocabulary. Call it on every rank."""
        return Softmax.pooled(self.vocabulary.gather(self.local_stats(chunk)))

    def overwrite_with_gradient(
        self, chunk: LogitsChunk, max_logit: Tensor, exp_sum: Tensor, scales: Tensor, label_smoothing: float = 0.0
    ) -> None:
        """Turns each row's logits into the gradient of `scale * cross entropy`. The tensors are (chunk's rows)."""
        norms = torch.stack([max_logit, exp_sum, scales], dim=1)
        settings = (1 - label_smoothing, label_smoothing / self.vocabulary.size, self.cap)
        if self.is_native:
            native.launch("cross_entropy_gradient", (chunk.target_columns, norms), (chunk.logits,), *settings)
        else:
            for rows in row_blocks(chunk.logits):
                gradient_reference(chunk.target_columns[rows], norms[rows], chunk.logits[rows], *settings)


class HeadGradients:
    """Adds up the gradients of the hidden states, the weight and the bias. Those that are not `needed` stay None."""

    def __init__(self, head: ChunkedHead, inputs: HeadInputs, needed: Sequence[bool]) -> None:
        self._head = head
        self._inputs = inputs
        needs_hidden, needs_weight, needs_bias = needed
        self.hidden = buffers.empty(inputs.hidden) if needs_hidden else None
        self.weight = buffers.empty(inputs.weight) if needs_weight else None
        self.bias = None
        if needs_bias and inputs.bias is not None:
            self.bias = torch.zeros_like(inputs.bias, dtype=wide_dtype(inputs.hidden))
        if self.weight is not None and not len(inputs.hidden):
            self.weight.zero_()  # no chunk will write it

    def add(self, chunk: LogitsChunk) -> None:
        """Takes the chunks in order, each with its logits overwritten by their gradient."""
        if self.hidden is not None:
            self._head.multiply(chunk.logits, self._inputs.weight.t(), self.hidden[chunk.rows])
        if self.weight is not None:
            hidden = self._inputs.hidden[chunk.rows]
            self._head.multiply(chunk.logits.t(), hidden.t(), self.weight, adds=chunk.rows.start > 0)
        if self.bias is not None:
            self.bias += chunk.logits.sum(0, dtype=self.bias.dtype)

    def tensors(self) -> list[Tensor | None]:
        return [self.hidden, self.weight, self.bias]

    def scaled(self, weights: Tensor) -> list[Tensor | None] | None:
        """From the gradients of a sum over the rows to those under the rows' `weights`. None if that cannot be done."""
        shared = [grad for grad in (self.weight, self.bias) if grad is not None]
        if shared and len(weights):
            if not (weights == weights[0]).all():
                return None
            for grad in shared:
                grad.mul_(weights[0])
        if self.hidden is not None:
            self.hidden.mul_(weights[:, None])
        return self.tensors()


def prepare_head(
    given: HeadInputs, vocabulary: Vocabulary | None, ignore_index: int, soft_cap: float | None, use_native: bool
) -> tuple[ChunkedHead, HeadInputs, Tensor]:
    """Checks a fused loss's arguments, follows autocast, and drops the ignored positions.

    Args:
        given: the hidden states and the targets may have any leading dimensions. Targets that are not on the host
            cost one wait for the device.

    Returns:
        The head, its inputs, and the index of each of their rows among the flattened positions.
    """
    hidden, weight, bias, targets = given
    vocabulary = vocabulary or Vocabulary(len(weight))
    if targets.numel() != hidden.shape[:-1].numel():
        raise ValueError(f"There are {targets.numel()} labels for {hidden.shape[:-1].numel()} positions.")
    if soft_cap is not None and not soft_cap > 0:
        raise ValueError(f"soft_cap must be positive, not {soft_cap}.")
    if not targets.is_cpu and targets.device != hidden.device:
        raise RuntimeError(f"The labels are on {targets.device}, but the hidden states are on {hidden.device}.")
    if targets.is_floating_point():
        raise TypeError(f"Labels must be integers, not {targets.dtype}.")

    # Ignored positions are dropped before the products: in instruction tuning they are most of the batch.
    targets = targets.cpu().flatten().long()
    positions = (targets != ignore_index).nonzero()[:, 0]
    targets = targets[positions]
    if ((targets < 0) | (targets >= vocabulary.size)).any():
        raise IndexError(f"Labels must be {ignore_index}, or from 0 to {vocabulary.size - 1}.")
    positions, targets = upload(torch.stack([positions, targets]), hidden.device)
    hidden = hidden.reshape(-1, hidden.shape[-1]).index_select(0, positions)

    if dtype := autocast_dtype(hidden):
        hidden = hidden.to(dtype)
        weight = cast_weight(weight, dtype)
    bias = checked("bias", bias, weight.shape[:1])
    is_native = use_native and native.supports("cross_entropy", hidden, weight)
    return ChunkedHead(vocabulary, soft_cap or 0.0, is_native), HeadInputs(hidden, weight, bias, targets), positions
