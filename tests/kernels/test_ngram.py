import pytest
import torch
from transformers import NoRepeatNGramLogitsProcessor

from oslo.kernels.ngram import block_ngrams, block_ngrams_reference
from tests.kernels.harness import draw, integers, strided


@pytest.mark.parametrize("size", [1, 2, 3, 5])
@pytest.mark.parametrize("length", [0, 2, 5, 40, 700])
def test_blocking_matches_transformers(launches, length, size, dtype):
    tokens, scores = strided(integers(4, 6, length)), draw(6, 3, dtype=dtype)  # token 3 is outside the vocabulary
    expected = NoRepeatNGramLogitsProcessor(size)(tokens, scores)
    assert torch.equal(block_ngrams(tokens, scores, size), expected)
    assert torch.equal(block_ngrams_reference(tokens, scores, size), expected)
    assert scores.isfinite().all() and launches == {"ngram_block": 1}
