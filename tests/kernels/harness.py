"""Compares a fused operation, forward and backward, with its reference computed in float64."""

import pytest
import torch

# Under one vector; with a tail; enough to wake two threads; several packs for each thread of a block; no rows at all.
shapes = pytest.mark.parametrize("shape", [(3, 5), (2, 7, 67), (130, 304), (3, 4616), (0, 16)], ids=str)


def draw(*shape, dtype=torch.float32, seed=0, scale=1.0):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu")
    return (scale * values).to(torch.get_default_device(), dtype)


def integers(limit, *shape, seed=0):
    values = torch.randint(limit, shape, generator=torch.Generator().manual_seed(seed), device="cpu")
    return values.to(torch.get_default_device())


def strided(tensor):
    """The same values, not contiguous."""
    return torch.stack([tensor, tensor], dim=-1)[..., 0]


def _is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def results(function, inputs, dtype=None):
    """The outputs, and each floating-point input's gradient under a fixed random weighting of them."""
    inputs = [x.detach().to(dtype or x.dtype).requires_grad_() if _is_float(x) else x for x in inputs]
    output = function(*inputs)
    outputs = output if isinstance(output, tuple) else (output,)
    weightings = [
        strided(draw(*y.shape, dtype=torch.bfloat16, seed=99 + index).to(y.dtype)) for index, y in enumerate(outputs)
    ]
    return [*map(torch.detach, outputs), *torch.autograd.grad(outputs, list(filter(_is_float, inputs)), weightings)]


def assert_matches(function, reference, *inputs):
    """In fp32, within 1e-5 of each result's scale. In 16 bits, at most twice as far from the truth as eager is."""
    exact = results(reference, inputs, torch.float64)
    for index, (ours, eager, truth) in enumerate(
        zip(results(function, inputs), results(reference, inputs), exact, strict=True)
    ):
        assert (ours.dtype, ours.shape) == (eager.dtype, eager.shape), f"result {index}"
        if not truth.numel():
            continue
        if all(x.dtype == torch.float32 for x in inputs if _is_float(x)):
            assert (ours - truth).abs().max() <= 1e-5 * max(truth.abs().max(), 1), f"result {index}"
        else:
            floor = 1e-6 * truth.norm()
            assert (ours - truth).norm() <= 2 * (eager - truth).norm() + floor, f"result {index}"
