import pytest
import torch

from oslo.kernels.four_bits import widen
from oslo.quantization.formats import bitsandbytes
from tests.kernels.harness import draw


@pytest.mark.parametrize(("shape", "block_size"), [((1, 64), 64), ((301, 192), 64), ((5, 512), 256)], ids=str)
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
def test_the_values_are_those_of_bitsandbytes(cpu_launches, kind, shape, block_size, dtype):
    functional = bitsandbytes().functional
    codes, state = functional.quantize_4bit(draw(*shape, dtype=dtype), blocksize=block_size, quant_type=kind)
    table = functional.get_4bit_type(kind, device="cpu")
    values = widen(codes.view(shape[0], -1), state.absmax.view(shape[0], -1), table, dtype)
    assert torch.equal(values, functional.dequantize_4bit(codes, state))
    assert cpu_launches == {"widen_four_bits": 1}


def test_blocks_that_are_not_whole_vectors_never_reach_the_kernel(cpu_launches):
    codes = torch.zeros(3, 12, dtype=torch.uint8)
    assert widen(codes, torch.ones(3, 3), torch.ones(16), torch.float32) is None
    assert not cpu_launches
