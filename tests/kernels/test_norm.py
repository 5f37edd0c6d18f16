from functools import partial

import pytest
import torch

from oslo.kernels.norm import Norm, add_and_normalize, add_and_normalize_reference, normalize, normalize_reference
from tests.kernels.harness import assert_matches, draw, shapes, strided


def layer_norm(x, weight, bias, eps, function=normalize):
    return function(x, Norm(weight, bias, eps, True))


def rms_norm(x, weight, eps, function=normalize):
    return function(x, Norm(weight, None, eps, False))


layer_norm_reference = partial(layer_norm, function=normalize_reference)
rms_norm_reference = partial(rms_norm, function=normalize_reference)


def joined(function, p, is_centered):
    def run(branch, bias, residual, weight, shift=None):
        return function(branch, bias, residual, p, Norm(weight, shift, 1e-5, is_centered), torch.tensor(5))

    return run


@shapes
@pytest.mark.parametrize(("p", "is_centered"), [(0.25, True), (0.0, False)], ids=["layer", "rms"])
def test_a_residual_and_a_norm_are_one_kernel(launches, p, is_centered, shape, dtype):
    branch, residual = draw(2, *shape, dtype=dtype)
    bias, *parameters = draw(2 + is_centered, shape[-1], dtype=dtype, seed=1)
    pair = (joined(function, p, is_centered) for function in (add_and_normalize, add_and_normalize_reference))
    assert_matches(*pair, strided(branch), bias, residual, *parameters)
    assert launches == {"norm_forward": 1, "norm_backward": 1}


@pytest.mark.parametrize("p", [0.0, 0.25])
def test_a_16_bit_branch_joins_an_fp32_stream(launches, p):
    pair = (joined(function, p, True) for function in (add_and_normalize, add_and_normalize_reference))
    assert_matches(*pair, draw(9, 35, dtype=torch.bfloat16), draw(35), draw(9, 35, seed=1), *draw(2, 35, seed=2))
    assert launches == {"norm_forward": 1, "norm_backward": 1}


@shapes
def test_layer_norm_matches_its_reference(launches, shape, dtype):
    weight, bias = draw(2, shape[-1], dtype=dtype, seed=1)
    assert_matches(layer_norm, layer_norm_reference, strided(draw(*shape, dtype=dtype)), weight, bias, 1e-5)
    assert launches == {"norm_forward": 1, "norm_backward": 1}


@shapes
def test_rms_norm_matches_its_reference(launches, shape, dtype):
    assert_matches(rms_norm, rms_norm_reference, draw(*shape, dtype=dtype), draw(shape[-1], dtype=dtype, seed=1), 1e-6)
    assert launches == {"norm_forward": 1, "norm_backward": 1}


def test_layer_norm_needs_no_parameters(launches):
    assert_matches(layer_norm, layer_norm_reference, draw(4, 19), None, None, 1e-5)
    assert launches


def test_a_large_mean_does_not_swamp_the_variance(launches):
    x = draw(4, 512) + 1000
    expected = layer_norm_reference(x.double(), None, None, 1e-5)
    assert (layer_norm(x, None, None, 1e-5) - expected).abs().max() < 1e-3
    assert launches


def test_frozen_parameters_get_no_gradient(launches):
    x, weight, bias = draw(4, 19).requires_grad_(), draw(19, seed=1), draw(19, seed=2)
    (ours,) = torch.autograd.grad(layer_norm(x, weight, bias, 1e-5).square().sum(), x)
    (expected,) = torch.autograd.grad(layer_norm_reference(x, weight, bias, 1e-5).square().sum(), x)
    torch.testing.assert_close(ours, expected)
    assert launches["norm_backward"] == 1


def test_a_weight_of_the_wrong_width_never_reaches_the_kernel(launches):
    with pytest.raises(ValueError, match=r"weight must have the shape \(19,\), but has \(18,\)"):
        rms_norm(draw(4, 19), draw(18), 1e-5)
    assert not launches
