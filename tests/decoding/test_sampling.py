"""`generate` samples plain transformers' very tokens, and leaves torch's generator where that does."""

from unittest import mock

import pytest
import torch
import transformers

from oslo.distributed.vocabulary import VocabularySplit
from tests.decoding.support import fused, plain, prompts
from tests.support.compare import assert_same
from tests.support.kernels import Recorder
from tests.support.models import Layout

NATIVE = [
    {"temperature": 0.7, "top_k": 0, "top_p": 0.9},
    {"top_k": 7, "min_p": 0.1, "repetition_penalty": 1.4, "renormalize_logits": True},
    {"do_sample": False, "repetition_penalty": 0.5},
]
PARTLY_NATIVE = [
    {"typical_p": 0.6, "top_p": 0.9},
    {"repetition_penalty": 1.4, "suppress_tokens": list(range(20, 60)), "temperature": 0.5, "eos_token_id": [3, 4, 5]},
    {"logits_processor": [transformers.TopPLogitsWarper(0.01, min_tokens_to_keep=5)], "top_k": 0},
]


def sampled(model, settings):
    torch.manual_seed(0)
    tokens = [model.generate(**prompts(), max_new_tokens=9, **{"do_sample": True} | one) for one in settings]
    return *tokens, torch.get_rng_state()


def test_the_tokens_and_the_generator_are_those_of_transformers():
    model, expected = fused("llama"), sampled(plain("llama"), NATIVE + PARTLY_NATIVE)
    with Recorder() as kernels:
        assert_same([sampled(model, NATIVE + PARTLY_NATIVE)], expected)
    assert kernels.counts["sample"] > 45


def test_logits_that_are_not_finite_go_as_in_transformers():
    results = []
    for model in (plain("llama"), fused("llama")):
        model.get_output_embeddings().weight.data[9] = torch.nan
        results.append(sampled(model, NATIVE[2:]))
        with pytest.raises(RuntimeError, match="`nan`"):
            sampled(model, NATIVE[:1])
    assert_same(results[1:], results[0])


def on_tensor_ranks():
    model = fused("llama", Layout(2, 1))
    with mock.patch.object(VocabularySplit, "join", side_effect=AssertionError):
        native = sampled(model, NATIVE)
    return native, sampled(model, PARTLY_NATIVE)


def test_tensor_ranks_join_their_logits_only_for_other_processors(ranks):
    assert_same(
        ranks.run(2, on_tensor_ranks), (sampled(plain("llama"), NATIVE), sampled(plain("llama"), PARTLY_NATIVE))
    )
