"""FSDP2, `replicate` and users' own wrappers: right over the replicas, and refused over the parts of one model."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable.replicate import replicate
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.nn.utils import parametrize

import oslo
from tests.support import models
from tests.support.compare import assert_same, error_from
from tests.support.models import Layout

NAME = "LlamaForCausalLM"


def over_replicas(model):
    return DeviceMesh.from_group(model.mpu.get_data_parallel_group(), "cpu")


def own_blocks(model):
    return [block for block in model.model.layers if list(block.parameters())]


def blocks_over_the_world(model):
    for block in own_blocks(model):
        fully_shard(block)
    return model


def blocks_over_replicas(model):
    for block in own_blocks(model):
        fully_shard(block, mesh=over_replicas(model))
    return model


def root_over_replicas(model):
    return fully_shard(model, mesh=over_replicas(model))


class Averaging(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, self.process_group = model, dist.group.WORLD

    def forward(self, **batch):
        return self.model(**batch)


def losses(layout, wrap):
    """Of two steps, with the same batch on every replica."""
    model = models.sharded(NAME, layout).train()
    wrapped = wrap(model) if layout else model
    optimizer, found = torch.optim.SGD(model.parameters(), lr=0.1), []
    for _ in range(2):
        if layout:
            found.append(oslo.forward_backward(wrapped, **models.labelled(NAME)))
        else:
            found.append(model(**models.labelled(NAME)).loss)
            found[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(found).detach()


@pytest.mark.parametrize(
    ("wrap", "layout", "message"),
    [
        (fully_shard, Layout(2, 1), "spans ranks that hold different parts"),
        (blocks_over_the_world, Layout(2, 1, 2), "spans ranks that hold different parts"),
        (replicate, Layout(2, 1), "spans ranks that hold different parts"),
        (Averaging, Layout(2, 1), "Averaging spans ranks that hold different parts"),
        (root_over_replicas, Layout(1, 2, 2), "fully_shard works only on the blocks"),
        (blocks_over_replicas, Layout(1, 2, 2, "interleaved"), "only under the 1f1b schedule"),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)[:17]),
)
def test_a_wrapper_that_would_train_wrongly_is_refused(ranks, wrap, layout, message):
    errors = ranks.run(layout.size, error_from, losses, layout, wrap)
    assert all(message in error for error in errors), errors


@pytest.mark.parametrize(
    ("wrap", "layout"),
    [(root_over_replicas, Layout(2, 1, 2)), (blocks_over_replicas, Layout(1, 2, 2))],
    ids=["2x1x2", "1x2x2"],
)
def test_fully_shard_over_the_replicas_trains_as_the_reference(ranks, wrap, layout):
    assert_same(ranks.run(layout.size, losses, layout, wrap), losses(None, None))


def unfused_under_fsdp():
    model = models.drop_in(NAME).fuse()
    for block in model.model.layers:
        fully_shard(block.mlp)
        fully_shard(block)
    fully_shard(model).unfuse()
    assert all(isinstance(part, FSDPModule) for block in model.model.layers for part in (block, block.mlp))
    assert not [cls for module in model.modules() for cls in type(module).__mro__ if "Fused" in cls.__name__]
    return model(**models.labelled(NAME)).loss.detach()


def test_unfusing_takes_away_only_oslos_classes(ranks):
    assert_same(ranks.run(2, unfused_under_fsdp), models.plain(NAME)(**models.labelled(NAME)).loss.detach())


def test_it_keeps_a_parametrization_too():
    ours, theirs = models.drop_in(NAME).fuse(), models.plain(NAME)
    for model in (ours, theirs):
        parametrize.register_parametrization(model.model.norm, "weight", nn.Tanh())
    assert_same([ours.unfuse()(**models.tokens()).logits], theirs(**models.tokens()).logits, tolerance=0)
    parametrize.remove_parametrizations(ours.model.norm, "weight")
    assert type(ours.model.norm) is oslo.LlamaRMSNorm
