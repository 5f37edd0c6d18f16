import pytest
import torch

from oslo.kernels.linear import linear, linear_reference
from oslo.kernels.matmul import matmul
from tests.kernels.harness import assert_matches, draw, strided

# Few rows; one tile; tails on every side; several steps along the depth; several blocks of rows; nothing to do.
SIZES = [(1, 301, 203), (3, 70, 1), (4, 1, 9), (6, 64, 16), (103, 67, 131), (50, 900, 1571), (2300, 65, 40)]
SIZES += [(50, 7, 900), (50, 30, 900)]  # narrow tiles
SIZES += [(0, 5, 7), (5, 0, 7), (5, 7, 0), (1, 7, 0)]


def stored(x, is_transposed):
    """The same values, in rows or columns that are spaced wider than they are long, with NaN in between."""
    x = x.t() if is_transposed else x
    x = torch.cat([x, x.new_full((len(x), 3), torch.nan)], dim=1)[:, :-3]
    return x.t() if is_transposed else x


@pytest.mark.parametrize("size", SIZES, ids=str)
@pytest.mark.parametrize("order", [(False, False), (False, True), (True, False), (True, True)], ids=str)
def test_a_product_is_exact_on_small_integers(cpu_launches, order, size, dtype):
    rows, width, depth = size
    shapes = (rows, depth), (width, depth), (width,), (rows, width + 2)
    a, b, bias, whole = (draw(*shape, seed=seed).round().to(dtype) for seed, shape in enumerate(shapes))
    expected = whole.double()
    expected[:, 1:-1] += a.double() @ b.double().t() + bias
    matmul(*map(stored, (a, b), order), whole[:, 1:-1], bias, adds=True)
    assert torch.equal(whole, expected.to(dtype))
    assert cpu_launches == {"matmul": 1}


@pytest.mark.parametrize("shape", [(1, 1), (2, 9), (2, 300), (0, 4)], ids=str)
@pytest.mark.parametrize("widths", [(37,), (40, 9, 9)], ids=str)
@pytest.mark.parametrize("is_transposed", [False, True], ids=["Linear", "Conv1D"])
def test_linear_matches_its_reference(cpu_launches, is_transposed, widths, shape, dtype):
    def bound(function):
        return lambda x, bias, *weights: function(x, [w.t() if is_transposed else w for w in weights], bias)

    weights = [draw(*((35, n) if is_transposed else (n, 35)), dtype=dtype, seed=seed) for seed, n in enumerate(widths)]
    x, bias = strided(draw(*shape, 35, dtype=dtype, seed=5)), draw(sum(widths), dtype=dtype, seed=6)
    assert_matches(bound(linear), bound(linear_reference), x, bias, *weights)
    assert cpu_launches["matmul"] >= 3


@pytest.mark.parametrize("size", [(1, 301, 203), (3, 70, 1), (4, 1, 9), (2, 5, 64), (1, 700, 900)], ids=str)
@pytest.mark.parametrize("is_transposed", [False, True], ids=["Linear", "Conv1D"])
def test_a_decoding_step_is_one_exact_call_for_all_weights(cpu_launches, is_transposed, size, dtype):
    rows, width, depth = size
    shapes = (rows, 1, depth), (width + 7,), (width, depth), (7, depth)
    x, bias, *weights = (draw(*shape, seed=seed).round().to(dtype) for seed, shape in enumerate(shapes))
    with torch.no_grad():
        result = linear(strided(x), [stored(weight, is_transposed) for weight in weights], bias)
    assert torch.equal(result, (x.double() @ torch.cat(weights).double().t() + bias).to(dtype))
    assert cpu_launches == {"matvec": 1}


@torch.no_grad()
def test_a_decoding_step_takes_any_strides_and_refuses_what_does_not_fit(cpu_launches):
    x, weight, bias = draw(1, 8), draw(5, 8), draw(5)
    for arguments in (([strided(weight)], bias), ([weight], strided(bias)), ([weight[:1].expand(5, 8)], None)):
        torch.testing.assert_close(linear(x, *arguments), linear_reference(x, *arguments))
    for arguments in (([draw(5, 9)], None), ([weight], draw(4)), ([weight.bfloat16()], None)):
        with pytest.raises((ValueError, TypeError), match=r"Cannot multiply|must have the shape"):
            linear(x, *arguments)


def test_layers_that_share_an_input_get_their_weight_gradients_from_one_product(cpu_launches):
    x, weights = draw(512, 16).requires_grad_(), [draw(8, 16, seed=seed).requires_grad_() for seed in range(3)]
    linear(x, weights).sum().backward()
    assert cpu_launches == {"matmul": 3 + 3 + 1}  # outputs, input gradients, weight gradients


def test_a_weight_that_does_not_fit_never_reaches_the_kernel(cpu_launches):
    with pytest.raises(ValueError, match=r"Cannot multiply \(4, 8\) by a weight of \(5, 9\)"):
        linear(draw(4, 8), [draw(5, 9)])
    with pytest.raises(TypeError, match="bfloat16"):
        linear(draw(4, 8), [draw(5, 8, dtype=torch.bfloat16)])
    assert not cpu_launches
