import pytest
import torch

from oslo.kernels.dropout import bias_dropout_add, bias_dropout_add_reference
from tests.kernels.harness import assert_matches, draw, shapes, strided


def mask(shape, p, seed=0):
    torch.manual_seed(seed)
    return bias_dropout_add(torch.ones(shape), None, None, p) != 0


@shapes
@pytest.mark.parametrize("p", [0.0, 0.25])
def test_dropout_matches_a_reference_with_the_same_mask(launches, p, shape, dtype):
    x, residual = draw(2, *shape, dtype=dtype)
    bias, seed = draw(shape[-1], dtype=dtype, seed=1), torch.tensor(2**61 + 7)
    assert_matches(bias_dropout_add, bias_dropout_add_reference, strided(x), bias, residual, p, seed)
    assert launches == {"dropout_forward": 1, "dropout_backward": 1}


def test_a_16_bit_branch_joins_an_fp32_residual(launches):
    x = draw(9, 35, dtype=torch.bfloat16)
    assert_matches(bias_dropout_add, bias_dropout_add_reference, x, draw(35, seed=1), draw(9, 35, seed=2), 0.0)
    assert launches


@pytest.mark.parametrize("p", [0.1, 0.5, 0.9])
def test_the_mask_has_the_right_rate_and_no_pattern(launches, p):
    dropped = ~mask((512, 512), p)
    scores = (dropped.double() - p) / (p * (1 - p)) ** 0.5
    others = (scores.roll(1, 0), scores.roll(1, 1), scores.roll(16, 1), (~mask((512, 512), p, seed=1)).double() - p)
    # Five standard deviations each.
    assert scores.mean().abs() < 5 / 512
    assert max(scores.mean(0).abs().max(), scores.mean(1).abs().max()) < 5 / 512**0.5
    assert all((scores * other).mean().abs() < 5 / 512 for other in others)
    assert launches


def test_the_mask_follows_the_seed_and_not_the_threads(launches):
    threads, before = torch.get_num_threads(), mask((200, 300), 0.5)
    torch.set_num_threads(1 if threads > 1 else 2)
    try:
        assert torch.equal(mask((200, 300), 0.5), before)
    finally:
        torch.set_num_threads(threads)
    assert not torch.equal(bias_dropout_add(torch.ones(200, 300), None, None, 0.5) != 0, before)
    assert launches


def test_a_rate_of_one_leaves_the_residual(launches):
    residual = draw(3, 20)
    assert torch.equal(bias_dropout_add(draw(3, 20, seed=1), None, residual, 1.0), residual)
    assert launches


def test_a_rate_out_of_range_is_refused():
    with pytest.raises(ValueError, match="between 0 and 1"):
        bias_dropout_add(draw(3, 20), None, None, 1.5)
