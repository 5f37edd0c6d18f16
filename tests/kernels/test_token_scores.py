from functools import partial
from unittest import mock

import pytest
import torch

from oslo.distributed.collectives import all_gather, sum_gradients
from oslo.distributed.layout import Layout
from oslo.distributed.shard import split_evenly
from oslo.kernels import buffers, chunked_head, native
from oslo.kernels.chunked_head import Vocabulary, soft_capped
from oslo.kernels.token_scores import TokenScores, head_token_scores, scores_of_logits
from tests.kernels.harness import assert_matches, results
from tests.kernels.test_cross_entropy import inputs
from tests.support.kernels import Recorder

ALL = TokenScores._fields


def reference(hidden, weight, bias, targets, wanted=(), ignore_index=-100, soft_cap=None):
    logits = soft_capped(torch.nn.functional.linear(hidden, weight, bias), soft_cap)
    return scores_of_logits(logits, targets, wanted, ignore_index)


def log_probs_of(function, **options):
    return lambda *arguments: function(*arguments, ALL, **options).log_probs


def with_entropy(function, **options):
    return lambda *arguments: function(*arguments, ALL, **options)[:2]


def summed(function, **options):
    return lambda *arguments: function(*arguments, **options).log_probs.sum()


@pytest.mark.parametrize(("rows", "tokens"), [(40, 101), (900, 1051)], ids=["one chunk", "chunks"])
@pytest.mark.parametrize("soft_cap", [None, 2.0])
@pytest.mark.parametrize("outputs", [log_probs_of, with_entropy])
def test_the_scores_and_their_gradients_match_torch(launches, outputs, soft_cap, rows, tokens, dtype):
    ours, plain = (outputs(function, soft_cap=soft_cap) for function in (head_token_scores, reference))
    assert_matches(ours, plain, *inputs(rows, tokens, dtype))
    assert launches["cross_entropy_stats"]
    assert bool(launches["cross_entropy_gradient"]) == (outputs is log_probs_of)


@pytest.mark.parametrize("use_native", [True, False])
def test_the_scores_without_gradients_match_torch(launches, use_native):
    hidden, weight, bias, targets = inputs(900, 1051)
    targets[1::3] = torch.addmm(bias, hidden, weight.t()).argmax(-1)[1::3]
    scores = head_token_scores(hidden, weight, bias, targets, ALL, use_native=use_native)
    torch.testing.assert_close(scores, reference(hidden, weight, bias, targets, ALL), rtol=1e-5, atol=1e-5)
    assert 300 <= scores.is_top1.sum() < 600
    assert bool(launches) == use_native


@pytest.mark.parametrize(
    ("is_head_trained", "loss", "expects_equal_weights", "products"),
    [(False, log_probs_of, False, 2), (True, summed, True, 3), (True, summed, False, 4), (True, log_probs_of, True, 6)],
)
def test_gradients_come_from_the_forward_pass_where_they_can(is_head_trained, loss, expects_equal_weights, products):
    hidden, weight, bias, targets = inputs()

    def run(function, **options):
        if is_head_trained:
            return results(loss(function, **options), (hidden, weight, bias, targets))
        return results(lambda x: loss(function, **options)(x, weight, bias, targets), [hidden])

    with mock.patch.object(chunked_head, "matmul", wraps=chunked_head.matmul) as matmul:
        found = run(head_token_scores, expects_equal_weights=expects_equal_weights)
    torch.testing.assert_close(found, run(reference), rtol=1e-5, atol=1e-5)
    assert matmul.call_count == products


def test_a_second_backward_pass_gives_the_same_gradients():
    hidden, weight, _, targets = inputs()
    loss = 3 * summed(head_token_scores, expects_equal_weights=True)(hidden, weight.requires_grad_(), None, targets)
    first, second = (torch.autograd.grad(loss, weight, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("expects_equal_weights", [True, False])
def test_with_no_targets_the_scores_and_the_gradients_are_zero(expects_equal_weights):
    ours = log_probs_of(head_token_scores, expects_equal_weights=expects_equal_weights)
    assert not any(result.any() for result in results(ours, (*inputs()[:3], torch.full((40,), -100))))


def test_a_banned_token_adds_nothing_to_the_entropy():
    hidden, weight, bias, targets = inputs()
    bias[7] = -torch.inf
    targets[targets == 7] = 8
    assert_matches(with_entropy(head_token_scores), with_entropy(reference), hidden, weight, bias, targets)


@pytest.mark.parametrize("outputs", [log_probs_of, with_entropy])
def test_the_logits_are_never_held_whole(outputs):
    arguments = inputs(rows=4096, tokens=1024, ignored=1)
    with torch.profiler.profile(profile_memory=True) as profile, mock.patch.object(buffers, "_IS_USABLE", False):
        results(outputs(head_token_scores), arguments)
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) <= 4096 * 1024 * 4 / 8


def test_an_unknown_score_is_refused():
    with pytest.raises(ValueError, match="no score named 'perplexity'"):
        head_token_scores(*inputs(), ["perplexity"])


def on_a_third_of_the_vocabulary():
    axis = Layout(tensor_parallel_size=3).mesh().tensor
    tokens = split_evenly(101, 3)[axis.rank]

    def sharded(hidden, weight, bias, targets, wanted=(), **options):
        weight, bias = (sum_gradients(whole, axis)[tokens.start : tokens.stop] for whole in (weight, bias))
        vocabulary = Vocabulary(101, tokens.start, partial(all_gather, axis=axis))
        hidden = sum_gradients(hidden, axis)
        return head_token_scores(hidden, weight, bias, targets, wanted, vocabulary=vocabulary, **options)

    # Three tokens tie for the largest logit, on one rank and across two. Only the first is the top one.
    hidden, weight, bias, targets = inputs()
    tied = torch.tensor([40, 41, 90])
    weight[tied] = 0
    bias[tied] = 20
    targets[:3] = tied
    with Recorder(native.library("cpu")) as kernels:
        for outputs in (log_probs_of, with_entropy):
            assert_matches(outputs(sharded), outputs(reference), *inputs())
        assert_matches(summed(sharded, expects_equal_weights=True), summed(reference), *inputs())
        scores = sharded(hidden, weight, bias, targets, ALL)
    torch.testing.assert_close(scores, reference(hidden, weight, bias, targets, ALL), rtol=1e-5, atol=1e-5)
    return scores.is_top1[:3].tolist(), set(kernels.counts) - {"matmul"}


def test_a_sharded_vocabulary_matches_torch(ranks):
    expected = [True, False, False], {"cross_entropy_stats", "cross_entropy_gradient"}
    assert ranks.run(3, on_a_third_of_the_vocabulary) == [expected] * 3
