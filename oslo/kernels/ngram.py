"""N-gram blocking for generation."""

import torch
from torch import Tensor

from oslo.kernels import native
from oslo.kernels.arguments import by_rows


def block_ngrams_reference(tokens: Tensor, scores: Tensor, size: int) -> Tensor:
    starts = tokens.shape[1] + 1 - size
    blocked = scores.clone()
    if starts > 0:
        following = tokens[:, size - 1 :]
        repeats = (following >= 0) & (following < scores.shape[1])
        for offset in range(size - 1):
            repeats &= tokens[:, offset : offset + starts] == tokens[:, starts + offset, None]
        blocked[repeats.nonzero()[:, 0], following[repeats]] = -torch.inf
    return blocked


def block_ngrams(tokens: Tensor, scores: Tensor, size: int) -> Tensor:
    """A copy of the scores, with -inf for each token that would repeat `size` tokens in a row.

    tokens: (rows, length); scores: (rows, vocabulary).
    """
    if size < 1:
        raise ValueError(f"An n-gram has at least one token, not {size}.")
    if tokens.ndim != 2 or scores.ndim != 2 or len(tokens) != len(scores):
        raise ValueError(f"Tokens of {tuple(tokens.shape)} do not go with scores of {tuple(scores.shape)}.")
    tokens = tokens.to(scores.device, torch.int64)
    if not native.supports("ngram", scores):
        return block_ngrams_reference(tokens, scores, size)
    blocked = scores.detach().clone(memory_format=torch.contiguous_format)
    native.launch("ngram_block", (by_rows(tokens),), (blocked,), size)
    return blocked
