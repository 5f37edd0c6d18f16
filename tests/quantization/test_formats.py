import pytest
import torch

from oslo.quantization.formats import Format, QuantizedPart, bitsandbytes, dequantize


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
def test_the_kernel_widens_to_the_values_of_bitsandbytes(launches, kind, dtype):
    functional = bitsandbytes().functional
    weight = torch.randn(301, 192, generator=torch.Generator().manual_seed(0)).to(dtype)
    codes, state = functional.quantize_4bit(weight, blocksize=64, quant_type=kind)
    part = QuantizedPart(codes.view(301, -1), state.absmax.view(301, -1))
    values = dequantize(part, Format(kind, (301, 192)), 192, dtype)
    assert torch.equal(values, functional.dequantize_4bit(codes, state))
    assert launches == {"widen_four_bits": 1}
