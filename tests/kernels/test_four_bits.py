import pytest
import torch

from oslo.kernels.four_bits import widen
from tests.kernels.harness import draw


@pytest.mark.parametrize(("shape", "block_size"), [((1, 64), 64), ((301, 192), 64), ((5, 512), 256)], ids=str)
def test_each_value_is_its_entry_in_the_table_times_its_scale(cpu_launches, shape, block_size, dtype):
    indices = torch.randint(16, shape, generator=torch.Generator().manual_seed(0))
    codes = (16 * indices[:, ::2] + indices[:, 1::2]).to(torch.uint8)
    table, scales = draw(16), draw(shape[0], shape[1] // block_size, seed=1)
    expected = table[indices] * scales.repeat_interleave(block_size, dim=1)
    assert torch.equal(widen(codes, scales, table, dtype), expected.to(dtype))
    assert cpu_launches == {"widen_four_bits": 1}


def test_blocks_that_are_not_whole_vectors_never_reach_the_kernel(cpu_launches):
    codes = torch.zeros(3, 12, dtype=torch.uint8)
    assert widen(codes, torch.ones(3, 3), torch.ones(16), torch.float32) is None
    assert not cpu_launches
