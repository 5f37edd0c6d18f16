import copy
import mmap
import pickle
from itertools import pairwise
from unittest import mock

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


@given(st.lists(st.integers(-6, 6), max_size=40), st.sampled_from([-1, 0]))
def test_live_tensors_never_overlap_and_gaps_join_up_again(steps, backward_pass):
    pool, live = buffers._Pool(), []
    for step in steps:
        if step > 0:
            with mock.patch.object(buffers, "backward_pass_id", return_value=backward_pass):
                live.append(torch.frombuffer(pool.take(step * 5000), dtype=torch.uint8))
        elif live:
            del live[step % len(live)]
        spans = sorted((tensor.data_ptr(), tensor.data_ptr() + len(tensor)) for tensor in live)
        assert all(a[1] <= b[0] for a, b in pairwise(spans))
    live.clear()
    pool.release()
    assert not pool.segments


def test_gradients_leave_the_room_of_their_activations_in_one_piece():
    pool, page = buffers._Pool(), mmap.PAGESIZE
    activations = [pool.take(3 * page) for _ in range(5)]
    gradients = [pool.take(page)]  # the head's, which comes with the loss

    def backward(_):
        while activations:
            activations.pop()
            gradients.append(pool.take(page))

    x = torch.ones((), requires_grad=True)
    x.register_hook(backward)
    x.backward()
    assert pool.segments[0].gaps[0] == (0, 10 * page)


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
