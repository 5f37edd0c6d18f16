"""CUDA has a second norm backward and a second rotary kernel for aligned rows. These shapes lie on both sides."""

import pytest
import torch

from oslo.kernels.norm import Norm, add_and_normalize, add_and_normalize_reference, normalize, normalize_reference
from oslo.kernels.rotary import apply_rope, apply_rope_reference
from tests.kernels.harness import assert_matches, draw


def offset(tensor, elements):
    """The same values, so many elements past an aligned address."""
    return torch.cat([tensor.new_zeros(elements), tensor.flatten()])[elements:].view_as(tensor)


# One thread; a part of a second warp; the largest block; one pack more than that.
@pytest.mark.parametrize("width", [8, 264, 8192, 8200])
@pytest.mark.parametrize("is_centered", [True, False], ids=["layer", "rms"])
def test_a_residual_and_a_norm_without_dropout_or_branch_bias(launches, is_centered, width, dtype):
    def bound(function):
        def run(branch, residual, weight, bias=None):
            return function(branch, None, residual, 0.0, Norm(weight, bias, 1e-5, is_centered))

        return run

    inputs = *draw(2, 5, width, dtype=dtype), *draw(1 + is_centered, width, dtype=dtype, seed=1)
    assert_matches(bound(add_and_normalize), bound(add_and_normalize_reference), *inputs)
    assert launches == {"norm_forward": 1, "norm_backward": 1}


def test_a_norm_of_whole_packs_at_an_address_that_is_not_aligned(launches):
    def bound(function):
        return lambda x, weight: function(offset(x, 1), Norm(weight, None, 1e-5, False))

    assert_matches(bound(normalize), bound(normalize_reference), draw(5, 264), draw(264, seed=1))
    assert launches == {"norm_forward": 1, "norm_backward": 1}


@pytest.mark.parametrize("is_interleaved", [False, True], ids=["half", "interleaved"])
@pytest.mark.parametrize("angle_dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("skipped", [0, 1])
def test_rotary_on_more_heads_than_one_block_takes(launches, skipped, angle_dtype, is_interleaved):
    x, (cos, sin) = draw(2, 3, 21, 128, dtype=torch.bfloat16), draw(2, 2, 3, 64, dtype=angle_dtype, seed=1)
    turned = apply_rope(offset(x, skipped), cos, sin, 19, is_interleaved)
    exact = apply_rope_reference(x.double(), cos.double(), sin.double(), 19, is_interleaved)
    torch.testing.assert_close(turned, exact.bfloat16())
    assert launches == {"rotary": 1}
