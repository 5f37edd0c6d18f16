"""Loss scaling, when the gradients overflow on one rank alone."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import oslo
from tests.support import models
from tests.support.compare import assert_same, weights
from tests.support.models import Layout

NAME = "GPT2LMHeadModel"


def overflowing_at_step_1(layout, make_scaler, is_fused):
    model = wrapped = models.sharded(NAME, layout).train()
    if layout and layout.data > 1:
        wrapped = DistributedDataParallel(model, process_group=model.mpu.get_data_parallel_group())
    optimizer, scaler, scales = torch.optim.SGD(model.parameters(), lr=0.1, fused=is_fused), make_scaler(wrapped), []
    for step in range(3):
        batch = models.labelled(NAME, seed=step)
        if layout:
            oslo.forward_backward(wrapped, scaler=scaler, **batch)
        else:
            scaler.scale(model(**batch).loss).backward()
        if step == 1 and (not layout or dist.get_rank() == 0):
            model.transformer.wpe.weight.grad[0, 0] = torch.inf
        scaler.unscale_(optimizer)
        model.clip_grad_norm_(0.5) if layout else torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        scales.append(scaler.get_scale())
    return scales, weights(model)


def torch_scaler(model):
    return torch.amp.GradScaler("cpu")


@pytest.mark.parametrize("is_fused", [False, True], ids=["plain optimizer", "fused optimizer"])
@pytest.mark.parametrize("layout", [Layout(2, 2), Layout(1, 2, 2), Layout(1, 2, schedule="zero_bubble")], ids=str)
def test_an_overflow_on_stage_0_alone_makes_every_rank_skip_the_step(ranks, layout, is_fused):
    expected = overflowing_at_step_1(None, torch_scaler, is_fused)
    assert expected[0] == [2**16, 2**15, 2**15]
    assert_same(ranks.run(layout.size, overflowing_at_step_1, layout, oslo.GradScaler, is_fused), expected)


@pytest.mark.parametrize(("layout", "is_fused"), [(Layout(1, 2), False), (Layout(2, 1), True)], ids=str)
def test_so_it_does_with_torchs_own_scaler(ranks, layout, is_fused):
    expected = overflowing_at_step_1(None, torch_scaler, is_fused)
    assert_same(ranks.run(2, overflowing_at_step_1, layout, torch_scaler, is_fused), expected)


def test_the_scaler_takes_torchs_options_after_the_model():
    assert oslo.GradScaler(models.drop_in(NAME), init_scale=8.0).get_scale() == 8
    with pytest.raises(TypeError, match="a model from oslo as its first argument, not str"):
        oslo.GradScaler("cuda")
