import itertools

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, RandomSampler, SequentialSampler, WeightedRandomSampler

import oslo
from tests.support import models
from tests.support.models import Layout

ITEMS = range(11)


def take(batches, count):
    return [batch.tolist() for batch in itertools.islice(batches, count)]


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("inner", [SequentialSampler, RandomSampler])
def test_replicas_divide_each_epoch_however_they_are_seeded(inner, drop_last):
    samplers = [oslo.DistributedProxySampler(inner(ITEMS), 3, rank, drop_last=drop_last) for rank in range(3)]
    epochs = [[(torch.manual_seed(sampler.rank), list(sampler))[1] for sampler in samplers] for _ in range(2)]
    for shares in epochs:
        assert [len(share) for share in shares] == [len(samplers[0])] * 3 == [3 if drop_last else 4] * 3
        assert len({*itertools.chain(*shares)}) == (9 if drop_last else 11)
    samplers[0].set_epoch(0)
    assert list(samplers[0]) == epochs[0][0] != epochs[1][0]


def test_without_shuffling_the_inner_sampler_decides():
    assert list(oslo.DistributedProxySampler(SequentialSampler(ITEMS), 2, 1, shuffle=False)) == [1, 3, 5, 7, 9, 0]
    assert list(oslo.DistributedProxySampler(WeightedRandomSampler([0, 1], 4), 2, 0)) == [1, 1]
    with pytest.raises(ValueError, match="rank=2 is not one of the 2 replicas"):
        oslo.DistributedProxySampler(ITEMS, 2, 2)


def test_a_sampler_resumes_in_the_middle_of_an_epoch():
    first, second = (oslo.DistributedProxySampler(SequentialSampler(ITEMS), 2, 1) for _ in range(2))
    first.set_epoch(3)
    rest = iter(first)
    next(rest), next(rest)
    second.load_state_dict(state := first.state_dict())
    second.set_epoch(3)
    assert list(second) == list(rest) and list(second) == list(first)
    with pytest.raises(ValueError, match="on 2 replicas, and there are 3 now"):
        oslo.DistributedProxySampler(ITEMS, 3, 0).load_state_dict(state)


def share_of_this_rank():
    sampler = oslo.DistributedProxySampler(SequentialSampler(range(4)), shuffle=False)
    models.sharded("GPT2LMHeadModel", Layout(2, 1, 2))
    return dist.get_rank(), list(sampler)


def test_the_sampler_follows_the_models_replicas(ranks):
    assert ranks.run(4, share_of_this_rank) == [(0, [0, 2]), (1, [0, 2]), (2, [1, 3]), (3, [1, 3])]


def proxy():
    return oslo.DistributedProxySampler(SequentialSampler(ITEMS), 1, 0)


LOADERS = {
    "proxy": lambda: DataLoader(ITEMS, 3, sampler=proxy()),
    "drop_last": lambda: DataLoader(ITEMS, 3, sampler=proxy(), drop_last=True),
    "workers": lambda: DataLoader(ITEMS, 3, sampler=proxy(), num_workers=2, persistent_workers=True),
    "shuffle": lambda: DataLoader(ITEMS, 3, shuffle=True),
    "shuffle with workers": lambda: DataLoader(ITEMS, 3, shuffle=True, num_workers=1, persistent_workers=True),
    "generator": lambda: DataLoader(ITEMS, 3, shuffle=True, generator=torch.Generator().manual_seed(5)),
}


@pytest.mark.parametrize("stop", [2, 4, 5])
@pytest.mark.parametrize("kind", LOADERS)
def test_a_loader_reshuffles_and_resumes_where_it_stopped(kind, stop):
    first = oslo.InfiniteDataLoader(LOADERS[kind]())
    before, state, after = take(first, stop), first.state_dict(), take(first, 7)
    torch.manual_seed(stop)
    second = oslo.InfiniteDataLoader(LOADERS[kind]())
    second.load_state_dict(state)
    assert take(second, 7) == after
    size, batches = len(first.loader), before + after
    one, two = ([*itertools.chain(*batches[start : start + size])] for start in (0, size))
    assert one != two and len({*one}) == len({*two}) == (9 if kind == "drop_last" else 11)


def test_a_state_of_another_batch_size_is_refused():
    state = oslo.InfiniteDataLoader(DataLoader(ITEMS, 3)).state_dict()
    with pytest.raises(ValueError, match=r"'batch_size': 3.*'batch_size': 4"):
        oslo.InfiniteDataLoader(DataLoader(ITEMS, 4)).load_state_dict(state)


@pytest.mark.parametrize("loader", [[], DataLoader(ITEMS, 12, drop_last=True), iter([torch.ones(1)])])
def test_an_empty_loader_is_an_error(loader):
    with pytest.raises(ValueError, match="gives no batch"):
        take(oslo.InfiniteDataLoader(loader), 2)
