"""By default a loaded model gets kernels from the Hub, which would replace a sharded or fused module's `forward`."""

import kernels
import pytest
import torch
import transformers

import oslo
from tests.support import models


class Silent(torch.nn.Module):
    def forward(self, x):
        return 0 * x


class Repository:
    def load(self):
        return Silent


@pytest.mark.parametrize("is_in_use", [False, True], ids=["later", "already"])
@pytest.mark.parametrize("take", [oslo.parallelize, lambda model: model.fuse()], ids=["parallelize", "fuse"])
def test_a_model_that_oslo_has_taken_runs_none(tmp_path, take, is_in_use):
    plain, batch = models.plain("LlamaForCausalLM").eval(), models.tokens()
    plain.save_pretrained(tmp_path)
    expected = plain(**batch).logits
    model, stock = (library.AutoModelForCausalLM.from_pretrained(tmp_path) for library in (oslo, transformers))
    with kernels.use_kernel_mapping({"SiLU": {"cpu": Repository()}}):
        assert not torch.allclose(stock.train()(**batch).logits, expected)
        if is_in_use:
            model.train()
        torch.testing.assert_close(take(model).train().eval()(**batch).logits, expected)
