"""What oslo does in place of the features that an older torch lacks."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard

from oslo.compat.torch_versions import reduce_unused_parameters
from tests.support.compare import assert_same


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.experts = nn.ModuleList(nn.Linear(3, width) for width in (2, 5))

    def forward(self, expert):
        return self.experts[expert](torch.ones(3)).square().sum()


def each_rank_uses_one_expert(has_option):
    model = fully_shard(Routed(), mesh=init_device_mesh("cpu", (2,)))
    with pytest.MonkeyPatch.context() as patch:
        if not has_option:
            patch.delattr(FSDPModule, "set_reduce_scatter_unused_params", raising=False)
        reduce_unused_parameters(model)
    model(torch.distributed.get_rank()).backward()
    return [parameter.grad.full_tensor() for parameter in model.parameters()]


@pytest.mark.parametrize("has_option", [True, False], ids=["as installed", "without torch's option"])
def test_fsdp_counts_a_missing_gradient_as_zero(ranks, has_option):
    model = Routed()
    ((model(0) + model(1)) / 2).backward()
    expected = [parameter.grad for parameter in model.parameters()]
    assert_same(ranks.run(2, each_rank_uses_one_expert, has_option), expected)
