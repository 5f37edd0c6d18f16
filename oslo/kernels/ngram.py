"""N-gram blocking for generation: transformers' `no_repeat_ngram_size`."""

from collections.abc import Iterator

import torch
from torch import Tensor

from oslo.kernels import native, selfcheck
from oslo.kernels.arguments import as_rows


def block_ngrams(tokens: Tensor, scores: Tensor, size: int) -> Tensor:
    """Bans each next token that would complete an n-gram which its row already has.

    Args:
        tokens: (rows, length), the sequences so far.
        scores: (rows, vocab_size), of the next token.
        size: the number of tokens in an n-gram.

    Returns:
        A copy of `scores`, with -inf for the banned tokens.
    """
    if size < 1:
        raise ValueError(f"An n-gram has at least one token, not {size}.")
    if tokens.ndim != 2 or scores.ndim != 2 or len(tokens) != len(scores):
        raise ValueError(f"Tokens of {tuple(tokens.shape)} do not go with scores of {tuple(scores.shape)}.")
    tokens = tokens.to(scores.device, torch.int64)
    if not native.supports("ngram", scores):
        return block_ngrams_reference(tokens, scores, size)
    blocked = scores.detach().clone(memory_format=torch.contiguous_format)
    native.launch("ngram_block", (as_rows(tokens),), (blocked,), size)
    return blocked


def block_ngrams_reference(tokens: Tensor, scores: Tensor, size: int) -> Tensor:
    """`block_ngrams` in PyTorch's operations."""
    ngrams = tokens.shape[1] + 1 - size  # in each row
    blocked = scores.clone()
    if ngrams <= 0:
        return blocked

    # An n-gram's last token is banned if its other tokens equal those at the end of the row.
    last_tokens = tokens[:, size - 1 :]  # (rows, ngrams)
    is_banned = (last_tokens >= 0) & (last_tokens < scores.shape[1])
    for offset in range(size - 1):
        is_banned &= tokens[:, offset : offset + ngrams] == tokens[:, ngrams + offset, None]
    rows = is_banned.nonzero()[:, 0]
    blocked[rows, last_tokens[is_banned]] = -torch.inf
    return blocked


@selfcheck.cases_for("ngram")
def _self_check_cases(draw: selfcheck.KernelInputs, length: int) -> Iterator[selfcheck.KernelCase]:
    tokens = draw.integers(5, 3, length)
    scores = draw.activation(3, 4).detach()
    yield selfcheck.KernelCase(block_ngrams, block_ngrams_reference, [tokens, scores], {"size": 3})
