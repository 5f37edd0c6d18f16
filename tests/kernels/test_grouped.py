"""Grouped products on small integers, where every order of adding gives the same result."""

from itertools import accumulate
from unittest import mock

import pytest
import torch

from oslo.kernels import matmul
from oslo.kernels.experts import _grouped_matmul, _grouped_outer
from tests.kernels.harness import draw

# The groups' rows, and the two widths: idle groups and few rows; one large group; many alike; widths of one.
SIZES = [((0, 3, 5, 0, 1, 70, 0), 37, 29), ((900, 7, 9), 131, 800), ((40,) * 20, 65, 33), ((1,), 1, 9), ((6, 2), 9, 1)]


def integers(*shape, dtype, seed=0):
    return draw(*shape, seed=seed).round().to(dtype)


def check_matmul(size, is_transposed, dtype):
    counts, width, depth = size
    x = integers(sum(counts), depth, dtype=dtype)
    matrices = integers(len(counts), width, depth, dtype=dtype, seed=1)
    biases = integers(len(counts), width, dtype=dtype, seed=2)
    if is_transposed:
        matrices = matrices.mT.contiguous().mT
    groups = zip(x.double().split(counts), matrices.double(), biases, strict=True)
    expected = torch.cat([rows @ matrix.t() + bias for rows, matrix, bias in groups])
    assert torch.equal(_grouped_matmul(x, matrices, biases, list(accumulate(counts))), expected.to(dtype))


def check_outer(size, dtype):
    counts, width, depth = size
    a, b = integers(sum(counts), width, dtype=dtype), integers(sum(counts), depth, dtype=dtype, seed=1)
    groups = zip(a.double().split(counts), b.double().split(counts), strict=True)
    expected = torch.stack([left.t() @ right for left, right in groups])
    assert torch.equal(_grouped_outer(a, b, list(accumulate(counts))), expected.to(dtype))


@pytest.mark.parametrize("size", SIZES, ids=range(len(SIZES)))
@pytest.mark.parametrize("is_transposed", [False, True])
def test_all_groups_are_multiplied_in_one_call(cpu_launches, is_transposed, size, dtype):
    check_matmul(size, is_transposed, dtype)
    assert cpu_launches == {"grouped_matmul": 1}


@pytest.mark.parametrize("size", SIZES, ids=range(len(SIZES)))
def test_so_are_their_weight_gradients(cpu_launches, size, dtype):
    check_outer(size, dtype)
    assert cpu_launches == {"grouped_outer": 1}


def test_a_cpu_whose_own_library_is_faster_multiplies_group_by_group():
    with mock.patch.object(matmul, "_vendor_dtypes", lambda: (torch.float32,)):
        check_matmul(SIZES[0], True, torch.float32)
        check_outer(SIZES[0], torch.float32)


def test_a_stack_that_does_not_fit_never_reaches_the_kernel(cpu_launches):
    with pytest.raises(ValueError, match="Cannot multiply"):
        _grouped_matmul(draw(10, 8), draw(2, 5, 9), None, [5, 10])
    assert not cpu_launches
