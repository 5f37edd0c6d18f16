from collections import namedtuple

import pytest
import torch
import torch.distributed as dist
from transformers import BatchEncoding

from oslo import training
from tests.support import models
from tests.support.compare import assert_same


def helpers(rank, mpu=None):
    mine, rows = torch.tensor([rank + 1.0], requires_grad=True), torch.full((rank + 1, 2), rank)
    results = [training.all_reduce_sum(mine, mpu), training.all_reduce_mean(mine, mpu)]
    results += training.all_gather_tensors([rows, torch.tensor(rank)], mpu)
    copies = [result.clone() for result in results]
    for result in results:
        result.zero_()
    assert mine.item() == rank + 1 and (rows == rank).all() and training.is_rank_0() == (rank == 0)
    return copies


def expected(ranks):
    values, rows = torch.tensor(ranks) + 1.0, torch.cat([torch.full((rank + 1, 2), rank) for rank in ranks])
    return [values.sum()[None], values.mean()[None], rows, torch.tensor(ranks)]


def on_ranks():
    mpu = models.sharded("GPT2Model", models.Layout(2, 1, 2)).mpu
    return helpers(dist.get_rank()), helpers(dist.get_rank(), mpu)


def test_collectives_span_the_world_or_the_replicas(ranks):
    for rank, results in enumerate(ranks.run(4, on_ranks)):
        assert_same([results], (expected([0, 1, 2, 3]), expected([rank % 2, rank % 2 + 2])))


def test_they_need_no_process_group(monkeypatch):
    monkeypatch.setattr(dist, "is_initialized", lambda: False)
    assert_same([helpers(0)], expected([0]))


def test_to_device_copies_each_kind_of_container():
    pair = namedtuple("pair", "left right")(torch.ones(1), "text")
    nested = BatchEncoding({"ids": [torch.ones(1), (torch.ones(1), pair)]})
    moved = training.to_device(nested, "meta")
    assert isinstance(moved, BatchEncoding) and moved["ids"][0].is_meta and moved["ids"][1][1].left.is_meta
    assert moved["ids"][1][1].right == "text" and nested["ids"][0].is_cpu and pair.left.is_cpu


def test_a_cycled_loader_starts_again():
    loader = training.CycledDataLoader([1, 2])
    assert [loader.next() for _ in range(5)] == [1, 2, 1, 2, 1]
    with pytest.raises(ValueError, match="gives no batch"):
        training.CycledDataLoader([]).next()


def test_annealing_has_no_jump():
    scheduler, seen = training.AnnealingScheduler(1.0, 0.2, warmup_steps=2, annealing_step=6), []
    for _ in range(8):
        seen.append(scheduler.get_temperature())
        scheduler.step_forward()
    assert seen == pytest.approx([1, 1, 1, 0.8, 0.6, 0.4, 0.2, 0.2])
