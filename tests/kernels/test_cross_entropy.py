from functools import partial
from unittest import mock

import pytest
import torch

from oslo.distributed.collectives import all_gather, sum_gradients
from oslo.distributed.layout import Layout
from oslo.distributed.shard import split_evenly
from oslo.kernels import buffers, native
from oslo.kernels.chunked_head import Vocabulary
from oslo.kernels.cross_entropy import head_cross_entropy
from oslo.kernels.cross_entropy import head_cross_entropy_reference as reference
from tests.kernels.harness import assert_matches, draw, integers, results, strided
from tests.support.kernels import Recorder


def inputs(rows=40, tokens=101, dtype=torch.float32, ignored=-100):
    targets = integers(tokens, rows)
    targets[::3], targets[1:3] = ignored, torch.tensor([0, tokens - 1])
    weight = draw(tokens, 24, dtype=dtype, seed=1, scale=0.5)
    return strided(draw(rows, 24, dtype=dtype)), weight, draw(tokens, dtype=dtype, seed=2), targets


@pytest.mark.parametrize(("rows", "tokens"), [(40, 101), (900, 1051)], ids=["one chunk", "chunks"])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("label_smoothing", [0.0, 0.1])
def test_the_loss_matches_torch(launches, label_smoothing, reduction, rows, tokens, dtype):
    options = {"reduction": reduction, "label_smoothing": label_smoothing}
    assert_matches(partial(head_cross_entropy, **options), partial(reference, **options), *inputs(rows, tokens, dtype))
    assert {"cross_entropy_stats", "cross_entropy_gradient"} <= set(launches)


@pytest.mark.parametrize("soft_cap", [2.0, 50.0])
@pytest.mark.parametrize("use_native", [True, False])
def test_a_soft_cap_matches_torch(launches, use_native, soft_cap, dtype):
    options = {"soft_cap": soft_cap, "label_smoothing": 0.1}
    ours = partial(head_cross_entropy, use_native=use_native, **options)
    assert_matches(ours, partial(reference, **options), *inputs(tokens=4700, dtype=dtype))
    assert bool(launches) == use_native


def test_the_unfused_form_matches_torch_without_a_kernel(launches):
    options = {"label_smoothing": 0.1, "ignore_index": 7}
    ours = partial(head_cross_entropy, use_native=False, **options)
    assert_matches(ours, partial(reference, **options), *inputs(ignored=7))
    assert not launches


def test_an_unreduced_loss_takes_a_weight_for_each_token(launches):
    weights = torch.arange(40) % 3

    def weighted(function):
        return lambda *arguments: (function(*arguments, reduction="none") * weights).sum()

    assert_matches(weighted(head_cross_entropy), weighted(reference), *inputs(ignored=5))
    assert launches["cross_entropy_gradient"]


def test_a_second_backward_pass_gives_the_same_gradients(launches):
    hidden, weight, _, targets = inputs()
    loss = 3 * head_cross_entropy(hidden, weight.requires_grad_(), None, targets)
    torch.testing.assert_close(*(torch.autograd.grad(loss, weight, retain_graph=True) for _ in range(2)))
    assert launches["cross_entropy_gradient"] == 2


def test_with_no_targets_the_mean_is_nan_and_the_gradients_are_zero_as_in_torch():
    arguments = (*inputs()[:3], torch.full((40,), -100))
    torch.testing.assert_close(results(head_cross_entropy, arguments), results(reference, arguments), equal_nan=True)


def test_the_logits_are_never_held_whole():
    hidden, weight, _, targets = inputs(rows=6144, tokens=2048, ignored=1)
    with torch.profiler.profile(profile_memory=True) as profile, mock.patch.object(buffers, "_IS_USABLE", False):
        head_cross_entropy(hidden.requires_grad_(), weight.requires_grad_(), None, targets).backward()
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) <= 6144 * 2048 * 4 / 8


@pytest.mark.parametrize(
    ("targets", "error", "message"),
    [
        (torch.full((40,), 101), IndexError, "from 0 to 100"),
        (torch.full((40,), -1), IndexError, "from 0 to 100"),
        (torch.zeros(39, dtype=torch.long), ValueError, "39 labels for 40 positions"),
        (torch.zeros(40), TypeError, "must be integers"),
    ],
)
def test_bad_labels_never_reach_the_kernel(launches, targets, error, message):
    with pytest.raises(error, match=message):
        head_cross_entropy(*inputs()[:3], targets.to(torch.get_default_device()))
    assert not launches


def on_a_third_of_the_vocabulary(**options):
    axis = Layout(tensor_parallel_size=3).mesh().tensor
    tokens = split_evenly(101, 3)[axis.rank]

    def sharded(hidden, weight, bias, targets):
        weight, bias = (sum_gradients(whole, axis)[tokens.start : tokens.stop] for whole in (weight, bias))
        vocabulary = Vocabulary(101, tokens.start, partial(all_gather, axis=axis))
        return head_cross_entropy(sum_gradients(hidden, axis), weight, bias, targets, vocabulary=vocabulary, **options)

    with Recorder(native.library("cpu")) as kernels:
        assert_matches(sharded, partial(reference, **options), *inputs())
    return set(kernels.counts) - {"matmul"}


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_sharded_vocabulary_with_label_smoothing_matches_torch(ranks, reduction):
    launched = ranks.run(3, on_a_third_of_the_vocabulary, reduction=reduction, label_smoothing=0.1)
    assert launched == [{"cross_entropy_stats", "cross_entropy_gradient"}] * 3
