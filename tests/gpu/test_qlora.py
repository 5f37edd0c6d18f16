"""LoRA on 4-bit weights, alone and under FSDP2, against bitsandbytes and peft on the same device."""

import pytest
import torch

import oslo
from tests.gpu.support import MARKS, TOLERANCE, on_host, run
from tests.quantization.support import CHECKPOINTS, batch, load, lora, stock, with_stock_adapter, write_checkpoint
from tests.quantization.test_qlora import adapter_gradients
from tests.support.compare import assert_same
from tests.support.kernels import DEVICE
from tests.support.models import Layout

pytestmark = MARKS


def step(folder, layout, options):
    model = oslo.get_peft_model(load(folder, layout, **options).fuse(), lora())
    start = {name: value.cpu() for name, value in model.gather_adapter().items()}
    oslo.forward_backward(model.train(), **batch(model.mpu.data.rank))
    return start, adapter_gradients(model)


@pytest.mark.parametrize(
    ("layout", "options"), [(Layout(1, 1), {}), (Layout(2, 1), {}), (Layout(1, 1, 2), {"fsdp": True})], ids=str
)
def test_the_adapter_gets_the_gradients_of_stock_peft(ranks, tmp_path, layout, options):
    folder = write_checkpoint(tmp_path, *CHECKPOINTS["blocks"])
    starts, results = zip(*run(ranks, layout, step, folder, layout, options), strict=True)
    reference = with_stock_adapter(stock(folder, device_map={"": DEVICE}), starts[0]).train()
    batches = [{name: value.to(DEVICE) for name, value in batch(replica).items()} for replica in range(layout.data)]
    torch.stack([reference(**one).loss for one in batches]).mean().backward()
    assert_same(results, on_host(adapter_gradients(reference)), TOLERANCE)
