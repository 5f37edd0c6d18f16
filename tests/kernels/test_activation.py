import pytest
import torch

from oslo.kernels.activation import Activation, bias_activation, bias_activation_reference
from tests.kernels.harness import assert_matches, draw, shapes, strided

kinds = pytest.mark.parametrize("kind", Activation, ids=lambda kind: kind.name)


@kinds
@shapes
@pytest.mark.parametrize("gated", [False, True], ids=["bias", "gated"])
def test_activation_matches_its_reference(launches, gated, shape, dtype, kind):
    x = strided(draw(*shape[:-1], shape[-1] * (1 + gated), dtype=dtype, scale=3))
    bias = None if gated else draw(shape[-1], dtype=dtype, seed=1)
    assert_matches(bias_activation, bias_activation_reference, x, bias, kind, gated)
    assert launches == {"activation_forward": 1, "activation_backward": 1}


@kinds
def test_a_bias_and_a_gate_work_together(launches, kind):
    assert_matches(bias_activation, bias_activation_reference, draw(5, 42), draw(21, seed=1), kind, True)
    assert launches


@kinds
def test_extreme_inputs_stay_finite_and_nan_stays_nan(launches, kind):
    x = torch.tensor([[-1e4, -100, -20, 0, 20, 100, 1e4]])
    assert_matches(bias_activation, bias_activation_reference, x, None, kind)
    assert bias_activation(torch.tensor([[torch.nan]]), None, kind).isnan().all()
    assert launches["activation_forward"] == 2


@pytest.mark.parametrize("gated", [False, True], ids=["bias", "gated"])
def test_with_the_next_product_the_result_is_not_kept(launches, gated, dtype):
    x, bias = draw(2, 9, 37 * (1 + gated), dtype=dtype), draw(37, dtype=dtype, seed=1)
    weight = draw(37, 21, dtype=dtype, seed=2).t()
    assert_matches(bias_activation, bias_activation_reference, x, bias, Activation.SILU, gated, weight)
    output = bias_activation(x, bias, Activation.SILU, gated, weight.requires_grad_())
    saved = output.grad_fn.saved_tensors  # which torch 2.11 frees with the output
    assert [tensor.data_ptr() for tensor in saved] == [tensor.data_ptr() for tensor in (x, bias, weight)]
    assert launches["activation_backward"] == 1
