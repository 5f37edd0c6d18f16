"""`sampling.sample` in PyTorch's operations, which is how a GPU samples.

Only the noise of a row with a generator takes a launch of its own. Masses are integers, so that their sums depend
neither on the order of a GPU's additions nor on the number of ranks.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

from oslo.distributed.vocabulary import VocabularySplit
from oslo.kernels.sampling_row import NONE_LEFT, NOT_FINITE, Draw, SamplingRow, Warping

_UNIT = 2.0**40  # the mass of the likeliest token
_DIGITS = 256
_COPIES = 32  # of a histogram, since a GPU's additions to one address take turns


def sample_reference(logits: Tensor, rows: Sequence[SamplingRow], split: VocabularySplit) -> list[Draw]:
    """logits: (rows, this rank's tokens)."""
    scores = adjusted(logits, rows, split.own)
    own_top, own_best = scores.max(-1, keepdim=True)
    top, tokens = _highest_bid(own_top, own_best + split.own.start, split=split)
    logprobs = torch.zeros_like(top)
    if any(row.warping.temperature or row.wants_logprob for row in rows):
        gaps = (top.float() - scores).abs_().nan_to_num_(torch.inf, torch.inf)  # a zero has no sign then
        temperatures = _column([row.warping.temperature or 1 for row in rows], np.float64, scores)
        weights = (gaps * temperatures.clamp(1e-30, 1e30).reciprocal().neg().float()).exp_()
        masses = _kept_masses(gaps, weights, rows, split)
        drawn, logprobs = _draw(masses, weights, rows, split)
        tokens = drawn.where(_column([row.warping.temperature > 0 for row in rows], np.bool_, scores), tokens)
    tokens = tokens.masked_fill(~top.isfinite(), NOT_FINITE).masked_fill(top == -torch.inf, NONE_LEFT)
    return [(int(token), logprob) for token, logprob in torch.cat([tokens, logprobs], 1).tolist()]


def adjusted(logits: Tensor, rows: Sequence[SamplingRow], tokens: range) -> Tensor:
    """logits: (rows, those tokens) -> a copy in fp32, with each row's bias, penalties and mask."""
    scores = logits.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    biases, repeats, answers = _Entries(scores, tokens), _Entries(scores, tokens), _Entries(scores, tokens)
    for index, row in enumerate(rows):
        if row.logit_bias:
            biases.add(index, list(row.logit_bias), list(row.logit_bias.values()))
        if row.repetition_penalty != 1:
            repeats.add(index, row.tokens, row.repetition_penalty)  # a token's entries all write the same value
        if row.presence_penalty or row.frequency_penalty:
            distinct, counts = np.unique(row.tokens[row.answer_start :], return_counts=True)
            answers.add(index, distinct, row.presence_penalty + row.frequency_penalty * counts)

    flat = scores.view(-1)
    if biases:
        flat.index_add_(0, *biases.on_device())
    if repeats:
        places, penalties = repeats.on_device()
        before = flat[places]
        flat[places] = torch.where(before < 0, before * penalties, before / penalties)
    if answers:
        flat.index_add_(0, *answers.on_device(), alpha=-1)
    if masks := {index: row.allowed for index, row in enumerate(rows) if row.allowed is not None}:
        masked = _uploaded(list(masks), np.int64, scores)
        own = [np.frombuffer(mask, np.uint8)[tokens.start : tokens.stop] for mask in masks.values()]
        scores[masked] = scores[masked].where(_uploaded(own, np.bool_, scores), -torch.inf)
    return scores


class _Entries:
    """Values for some places in scores of shape (rows, tokens), which go to the device all at once."""

    def __init__(self, scores: Tensor, tokens: range) -> None:
        self._scores = scores
        self._tokens = tokens
        self._places: list[np.ndarray] = []
        self._values: list[np.ndarray] = []

    def __bool__(self) -> bool:
        return bool(self._places)

    def add(self, row: int, tokens: ArrayLike, values: ArrayLike) -> None:
        """Leaves out the tokens of other ranks."""
        columns = np.asarray(tokens, np.int64) - self._tokens.start
        is_here = (columns >= 0) & (columns < len(self._tokens))
        self._places.append(row * len(self._tokens) + columns[is_here])
        self._values.append(np.broadcast_to(values, columns.shape)[is_here])

    def on_device(self) -> tuple[Tensor, Tensor]:
        places, values = np.concatenate(self._places), np.concatenate(self._values)
        return _uploaded(places, np.int64, self._scores), _uploaded(values, np.float32, self._scores)


def _uploaded(values: ArrayLike, dtype: DTypeLike, like: Tensor) -> Tensor:
    return torch.from_numpy(np.asarray(values, dtype)).to(like.device, non_blocking=True)


def _column(values: ArrayLike, dtype: DTypeLike, like: Tensor) -> Tensor:
    return _uploaded(values, dtype, like)[:, None]


def _highest_bid(bids: Tensor, *details: Tensor, split: VocabularySplit) -> tuple[Tensor, ...]:
    """Each is (rows, 1). Returns them in fp64, from the first rank with the row's highest bid, or with NaN."""
    offers = split.gather(torch.cat([part.double() for part in (bids, *details)], 1))  # (ranks, rows, parts)
    return offers.take_along_dim(offers[..., :1].argmax(0, keepdim=True), 0)[0].split(1, 1)


def _kept_masses(gaps: Tensor, weights: Tensor, rows: Sequence[SamplingRow], split: VocabularySplit) -> Tensor:
    """All are (rows, tokens). gaps: each score's distance below the top. weights: its probability over the top's."""
    masses = (weights * _UNIT).long()
    warpings = [row.warping if row.warping.temperature else Warping() for row in rows]
    counts = [warping.top_k if 0 < warping.top_k < split.size else 0 for warping in warpings]
    if any(counts):
        masses *= gaps <= _kth_gap(gaps, counts, split)
    if any(warping.top_p < 1 for warping in warpings):
        masses *= _is_in_top_p(gaps, masses, _column([one.top_p for one in warpings], np.float64, gaps), split)
    if any(warping.min_p for warping in warpings):
        masses *= weights >= _column([min(one.min_p, 1) for one in warpings], np.float32, gaps)
    return masses


def _kth_gap(gaps: Tensor, counts: list[int], split: VocabularySplit) -> Tensor:
    """(rows, 1). Infinite where the count is zero."""
    most = min(max(counts), max(map(len, split.ranges)))
    own = gaps.topk(min(most, gaps.shape[1]), largest=False, sorted=False).values
    pooled = split.gather(F.pad(own, (0, most - own.shape[1]), value=torch.inf)).transpose(0, 1).flatten(1)
    least = F.pad(pooled.topk(max(counts), largest=False).values, (1, 0), value=torch.inf)
    return least.gather(1, _column(counts, np.int64, gaps))


def _is_in_top_p(gaps: Tensor, masses: Tensor, top_p: Tensor, split: VocabularySplit) -> Tensor:
    """A radix selection: a gap's bits rise with it, and each round finds eight of those of the boundary.

    Of the tokens at the boundary it keeps the last ones, as a GPU's stable sort does for transformers.
    """
    bits = gaps.view(torch.int32)
    copies = torch.arange(gaps.shape[1], device=gaps.device) % _COPIES * _DIGITS
    boundary = torch.zeros_like(top_p, dtype=torch.int64)
    candidates = masses  # zero for a token whose bits so far are not the boundary's
    room = None  # the mass that is still to be taken from them
    for shift in (24, 16, 8, 0):
        digits = (bits >> shift) & (_DIGITS - 1)
        histograms = masses.new_zeros(len(masses), _COPIES * _DIGITS).scatter_add_(1, digits + copies, candidates)
        by_rank = split.gather(histograms.view(-1, _COPIES, _DIGITS).sum(1))  # (ranks, rows, digits)
        through = by_rank.sum(0).cumsum(1)
        if room is None:
            total = through[:, -1:]
            room = (top_p * total).ceil().long().clamp(min=1).minimum(total)
        digit = (through < room).sum(1, keepdim=True)
        room = room - F.pad(through, (1, 0)).gather(1, digit)
        candidates = candidates * (digits == digit)
        boundary |= digit << shift
    assert room is not None
    later = by_rank[split.rank :].sum(0).gather(1, digit) - candidates.cumsum(1)
    return (bits < boundary) | ((bits == boundary) & (later < room))


def _draw(
    masses: Tensor, weights: Tensor, rows: Sequence[SamplingRow], split: VocabularySplit
) -> tuple[Tensor, Tensor]:
    """Each row's token and its log-probability, (rows, 1) in fp64. For a greedy row only the latter counts."""
    through = masses.cumsum(1)
    totals = split.gather(through[:, -1:])  # (ranks, rows, 1)
    total = totals.sum(0)
    target = (_column([row.uniform for row in rows], np.float64, masses) * total).long().minimum(total - 1)
    target -= totals[: split.rank].sum(0)
    columns = torch.searchsorted(through, target, right=True).clamp_(max=masses.shape[1] - 1)
    bids = ((target >= 0) & (target < totals[split.rank])).float()

    # The largest of probability / exponential noise is a sample, and is how `torch.multinomial` takes one.
    if generators := {index: row.generator for index, row in enumerate(rows) if row.noise_source}:
        noise = weights.new_empty(len(generators), split.size)
        for row_noise, generator in zip(noise, generators.values(), strict=True):
            row_noise.exponential_(generator=generator)
        racing = _uploaded(list(generators), np.int64, masses)
        ratios = weights[racing] * (masses[racing] > 0) / noise[:, split.own.start : split.own.stop]
        bids[racing], columns[racing] = ratios.max(1, keepdim=True)

    _, tokens, chosen = _highest_bid(bids, columns + split.own.start, weights.gather(1, columns), split=split)
    is_greedy = _column([not row.warping.temperature for row in rows], np.bool_, masses)
    return tokens, (chosen.masked_fill(is_greedy, 1) * _UNIT / total).log()
