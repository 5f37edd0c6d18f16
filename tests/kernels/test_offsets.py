"""Tensors of more than 2^31 elements, whose last row a 32-bit offset would miss."""

from functools import partial

import pytest
import torch

from oslo.kernels import buffers, native
from oslo.kernels.activation import Activation, bias_activation
from oslo.kernels.attention import attention
from oslo.kernels.attention_mask import AttentionMask
from oslo.kernels.dropout import bias_dropout_add
from oslo.kernels.linear import linear
from oslo.kernels.norm import Norm, normalize
from oslo.kernels.rotary import apply_rope
from tests.kernels.harness import draw
from tests.support.kernels import DEVICE, Recorder

WIDTH = 64


def far_apart(x):
    """The same values, with the last row 2^31 elements from the first. Untouched pages take no memory."""
    pitch = 2**31 // (len(x) - 1)
    return x.new_empty(2**31 + x[0].numel()).as_strided(x.shape, (pitch, *x.stride()[1:])).copy_(x)


def half(*shape, seed=0):
    return draw(*shape, dtype=torch.bfloat16, seed=seed)


def launched(kernel, x, like, *settings, inputs=()):
    native.launch(kernel, (x, *inputs), (out := torch.empty_like(like),), *settings)
    return out


OPERATIONS = {
    "norm": lambda x: normalize(x, Norm(None, None, 1e-5, True)),
    "activation": lambda x: bias_activation(x, None, Activation.GELU),
    "dropout": lambda x: bias_dropout_add(x, x.new_ones(x.shape[-1]), None, 0.0),
    "rotary": lambda x: apply_rope(x[:, None, None], *half(2, 1, 1, 8), 1, False),
    "softmax": lambda x: launched("softmax_forward", x, half(*x.shape), 1.0, False, 0, inputs=[None]),
    "cross_entropy": lambda x: launched("cross_entropy_stats", x, draw(5, 4), 0.0, inputs=[torch.arange(5)]),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_rows_far_apart_give_what_neighbouring_rows_do(launches, name):
    x = half(5, WIDTH)
    assert torch.equal(OPERATIONS[name](far_apart(x)), OPERATIONS[name](x))
    assert launches.total() == 2


def test_products_read_rows_far_apart(cpu_launches):
    x, heads = half(5, WIDTH), half(5, 2, 9, 8)
    attend = partial(attention, scale=1.0, mask=AttentionMask())
    assert torch.equal(linear(far_apart(x), [far_apart(x)]), linear(x, [x]))
    assert torch.equal(attend(*[far_apart(heads)] * 3), attend(*[heads] * 3))
    assert cpu_launches == {"matmul": 2, "attention_forward": 2}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["norm", "activation", "dropout"])
def test_the_last_row_of_a_dense_tensor_is_right(name):
    with Recorder() as kernels, torch.device(DEVICE):
        x = torch.empty(2**31 // 4096 + 1, 4096, dtype=torch.bfloat16)
        x[-1:] = last = half(1, 4096)
        assert torch.equal(OPERATIONS[name](x)[-1:], OPERATIONS[name](last))
    buffers.empty_cache()
    assert kernels.counts.total() == 2
