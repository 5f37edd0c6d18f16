from unittest import mock

import pytest
import torch

from oslo.kernels import buffers
from oslo.kernels.attention import attention
from oslo.kernels.attention_mask import AttentionMask, causal_band
from oslo.kernels.attention_weights import attention_reference
from oslo.kernels.torch_attention import attention_in_torch
from tests.kernels.harness import assert_matches, draw, strided
from tests.kernels.masks import attention_mask, masks
from tests.support.kernels import DEVICE

# batch, heads, key heads, queries, keys, width
SIZES = [(2, 3, 3, 5, 5, 7), (2, 4, 2, 131, 131, 64), (1, 3, 1, 50, 203, 80), (2, 6, 2, 1, 150, 33), (0, 2, 2, 4, 4, 8)]
sizes = pytest.mark.parametrize("size", SIZES, ids=str)


def inputs(batch, heads, key_heads, queries, keys, width, dtype=torch.float32):
    q = draw(batch, queries, heads, width, dtype=dtype).transpose(1, 2)
    k, v = draw(2, batch, key_heads, keys, width, dtype=dtype, seed=1)
    return q, k, strided(v)


def bound(function, mask, *dropout):
    return lambda q, k, v: function(
        q, k, v, 0.2, attention_mask(mask, len(q), q.shape[2], k.shape[2], q.dtype), *dropout
    )


@masks
@sizes
@pytest.mark.parametrize("p", [0.0, 0.25])
def test_attention_matches_its_reference(cpu_launches, p, size, mask, dtype):
    pair = (bound(function, mask, p, torch.tensor(3)) for function in (attention, attention_reference))
    assert_matches(*pair, *inputs(*size, dtype))
    assert cpu_launches == {"attention_forward": 1, "attention_backward": 1}


@masks
@sizes
def test_the_path_for_gpus_gives_the_same_output_and_gradients(size, mask):
    with torch.device(DEVICE):
        pair = [bound(function, mask) for function in (attention_in_torch, attention_reference)]
        with torch.no_grad():
            torch.testing.assert_close(*(function(*inputs(*size)) for function in pair))
        assert_matches(*pair, *inputs(*size))


def test_a_call_with_nan_leaves_nothing_behind_for_the_next(cpu_launches, dtype):
    q, k, v = (x.fill_(torch.nan).requires_grad_() for x in inputs(2, 4, 2, 200, 200, 80, dtype))
    attention(q, k, v, 1.0, AttentionMask()).sum().backward()
    assert q.grad.isnan().all()
    for mask in ("window", "bool"):
        assert_matches(bound(attention, mask), bound(attention_reference, mask), *inputs(2, 3, 3, 101, 101, 35, dtype))


def test_no_score_matrix_is_allocated(cpu_launches):
    q, k, v = (x.contiguous().requires_grad_() for x in inputs(1, 1, 1, 1024, 1024, 16))
    with torch.profiler.profile(profile_memory=True) as profile, mock.patch.object(buffers, "_IS_USABLE", False):
        attention(q, k, v, 1.0, AttentionMask(None, True), 0.1).sum().backward()
    assert max(event.self_cpu_memory_usage for event in profile.events()) == q.nbytes


@pytest.mark.parametrize("shape", [(2, 2, 5, 7), (1, 3, 5, 7), (2, 3, 5, 8)])
def test_keys_that_do_not_fit_never_reach_the_kernel(cpu_launches, shape):
    with pytest.raises(ValueError, match="cannot attend"):
        attention(draw(2, 3, 5, 7), draw(*shape), draw(*shape), 1.0, AttentionMask())
    assert not cpu_launches


@masks
@pytest.mark.parametrize("size", SIZES[1:4], ids=str)
@pytest.mark.parametrize(("softcap", "has_sinks"), [(1.5, False), (0.0, True), (1.5, True)])
def test_a_soft_cap_and_sinks_match_the_reference(cpu_launches, softcap, has_sinks, size, mask, dtype):
    def scored(function):
        def call(q, k, v, sinks=None):
            plain = attention_mask(mask, len(q), q.shape[2], k.shape[2], q.dtype)
            return function(q, k, v, 0.2, plain._replace(softcap=softcap, sinks=sinks), 0.25, torch.tensor(3))

        return call

    sinks = [draw(size[1], dtype=dtype, scale=3)] if has_sinks else []
    assert_matches(scored(attention), scored(attention_reference), *inputs(*size, dtype), *sinks)
    assert cpu_launches == {"attention_forward": 1, "attention_backward": 1}


@masks
@sizes
@pytest.mark.parametrize("shared_over", [(), (0,), (0, 1, 2)], ids=str)
def test_a_bias_is_added_to_the_scores_and_gets_its_gradient(cpu_launches, shared_over, size, mask, dtype):
    batch, heads, _, queries, keys, _ = size
    shape = [1 if dim in shared_over else length for dim, length in enumerate((batch, heads, queries, keys))]
    seed = torch.tensor(3)

    def ours(q, k, v, bias):
        return attention(q, k, v, 0.2, attention_mask(mask, batch, queries, keys, q.dtype), 0.25, seed, bias)

    def reference(q, k, v, bias):
        added = attention_mask(mask, batch, queries, keys, q.dtype).as_additive(q.dtype)
        if added.is_causal:  # a score outside the band is replaced, and its bias with it
            bias = bias.where(causal_band(queries, keys, added.window, q.device), 0)
        added = added._replace(tensor=bias if added.tensor is None else added.tensor + bias)
        return attention_reference(q, k, v, 0.2, added, 0.25, seed)

    assert_matches(ours, reference, *inputs(*size, dtype), strided(draw(*shape, dtype=dtype, seed=2)))
    assert cpu_launches == {"attention_forward": 1, "attention_backward": 1}
