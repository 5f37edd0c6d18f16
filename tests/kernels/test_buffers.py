import copy
import pickle
from itertools import pairwise

import psutil
import torch
from hypothesis import given
from hypothesis import strategies as st

import oslo
from oslo.kernels import buffers

LIKE, LARGE = torch.empty(0), (300, 1000)


def test_memory_is_reused_only_once_every_view_of_it_has_gone():
    first = buffers.empty(LIKE, LARGE)
    address, view = first.data_ptr(), first[5].detach()
    del first
    other = buffers.empty(LIKE, LARGE)
    assert other.data_ptr() != address
    del view
    assert buffers.empty(LIKE, LARGE).data_ptr() == address


@given(st.lists(st.integers(-6, 6), max_size=40))
def test_live_tensors_never_overlap_and_gaps_join_up_again(steps):
    pool, live = buffers._Pool(), []
    for step in steps:
        if step > 0:
            live.append(torch.frombuffer(pool.take(step * 5000), dtype=torch.uint8))
        elif live:
            del live[step % len(live)]
        spans = sorted((tensor.data_ptr(), tensor.data_ptr() + len(tensor)) for tensor in live)
        assert all(a[1] <= b[0] for a, b in pairwise(spans))
    live.clear()
    pool.release()
    assert not pool.segments


def test_emptying_the_cache_frees_what_is_unused_and_keeps_the_rest():
    kept = buffers.empty(LIKE, LARGE).fill_(7)
    buffers.empty(LIKE, (2**26,)).fill_(1)
    before = psutil.Process().memory_info().rss
    oslo.empty_cache()
    assert before - psutil.Process().memory_info().rss > 0.9 * 2**28
    assert (kept == 7).all()


def test_a_pooled_tensor_copies_and_pickles():
    tensor = buffers.empty(LIKE, LARGE).normal_()
    assert torch.equal(copy.deepcopy(tensor), tensor) and torch.equal(pickle.loads(pickle.dumps(tensor)), tensor)
