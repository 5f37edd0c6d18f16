from dataclasses import replace

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from oslo.distributed.shard import Partition, Shard, split_evenly

seeded = settings(derandomize=True, deadline=None, database=None)


@seeded
@given(total=st.integers(0, 200), parts=st.integers(1, 16))
def test_an_even_split_covers_everything_once_in_order(total, parts):
    ranges = split_evenly(total, parts)
    assert len(ranges) == parts and [index for part in ranges for index in part] == list(range(total))
    assert max(map(len, ranges)) - min(map(len, ranges)) <= 1


@seeded
@given(width=st.integers(1, 20), packed=st.integers(1, 3), ranks=st.integers(1, 5), dim=st.integers(0, 1))
def test_slices_of_a_packed_tensor_go_back_together(width, packed, ranks, dim):
    whole = torch.arange(3.0 * packed * width).view(-1, 3).transpose(0, dim)
    rebuilt = torch.full_like(whole, -1)
    for part in split_evenly(width, ranks):
        ranges = tuple(range(index * width + part.start, index * width + part.stop) for index in range(packed))
        shard = Shard("weight", tuple(whole.shape), tensor=Partition(dim, ranges))
        shard.put(shard.take(whole, torch.empty(shard.local_shape)), rebuilt)
    assert torch.equal(rebuilt, whole)


@seeded
@given(st.integers(0, 1), st.integers(0, 6), st.integers(0, 6))
def test_the_replicas_cut_the_rows_of_a_tensor_ranks_slice(dim, start, length):
    whole = torch.arange(81.0).view(9, 9)
    shard = Shard("weight", (9, 9), tensor=Partition(dim, (range(6, 8), range(0, 3), range(4, 5))))
    expected = whole.index_select(dim, torch.tensor([6, 7, 0, 1, 2, 4]))
    rows = range(len(expected))[start : start + length]
    shard = replace(shard, data=Partition(0, (rows,)))
    assert torch.equal(shard.take(whole, torch.empty(shard.local_shape)), expected[rows.start : rows.stop])
    assert shard.gathered.local_shape == expected.shape
