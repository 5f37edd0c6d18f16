"""torch's two operators of variable-length flash attention, for the CPU, which has none.

They follow FlashAttention-2: a sequence's last query stands at its last key, the log-sum-exp is (heads, queries), and
the backward pass reads the output and the log-sum-exp that it is given.
"""

from contextlib import contextmanager
from itertools import pairwise
from unittest import mock

import torch

from oslo.compat import varlen


def _sequences(q, k, v, query_offsets, key_offsets, most_queries, most_keys, is_causal, scale, left, right):
    """For each: its queries' and its keys' places, its q, k and v by query head, and its masked scores."""
    assert query_offsets.dtype == key_offsets.dtype == torch.int32 and right == 0 and is_causal == (left < 0)
    assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1 and (query_offsets[-1], key_offsets[-1]) == (
        len(q),
        len(k),
    )
    group = q.shape[1] // k.shape[1]
    for own, keys in zip(pairwise(query_offsets.tolist()), pairwise(key_offsets.tolist()), strict=True):
        own, keys = slice(*own), slice(*keys)
        heads = [x.transpose(0, 1) for x in (q[own], *(x[keys].repeat_interleave(group, 1) for x in (k, v)))]
        queries, count = heads[0].shape[1], heads[1].shape[1]
        assert queries <= most_queries and count <= most_keys
        distance = torch.arange(count - queries, count)[:, None] - torch.arange(count)
        is_visible = (distance >= 0) & ((distance <= left) | (left < 0))
        yield own, keys, heads, (heads[0] @ heads[1].mT * scale).where(is_visible, -torch.inf)


def _forward(q, k, v, *sizes_and_switches, scale, window_size_left, window_size_right):
    *sizes, dropout, is_causal, _ = sizes_and_switches
    assert not dropout
    output, lse = torch.empty_like(q), q.new_empty(q.shape[1], len(q))
    for own, _, heads, scores in _sequences(q, k, v, *sizes, is_causal, scale, window_size_left, window_size_right):
        output[own], lse[:, own] = (scores.softmax(-1) @ heads[2]).transpose(0, 1), scores.logsumexp(-1)
    return output, lse, None, None, None


def _backward(doutput, q, k, v, output, lse, *sizes_and_switches, scale, window_size_left, window_size_right):
    *sizes, _, is_causal, _, _ = sizes_and_switches
    dq, dk, dv = map(torch.empty_like, (q, k, v))
    for own, keys, heads, scores in _sequences(q, k, v, *sizes, is_causal, scale, window_size_left, window_size_right):
        weights, dout = (scores - lse[:, own, None]).exp(), doutput[own].transpose(0, 1)
        dscores = scale * weights * (dout @ heads[2].mT - (dout * output[own].transpose(0, 1)).sum(-1, keepdim=True))
        dq[own] = (dscores @ heads[1]).transpose(0, 1)
        for target, by_head in ((dk, dscores.mT @ heads[0]), (dv, weights.mT @ dout)):
            target[keys] = by_head.unflatten(0, (k.shape[1], -1)).sum(1).transpose(0, 1)
    return dq, dk, dv


@contextmanager
def flash_on_cpu():
    """Yields the mock of the forward operator."""
    with (
        mock.patch.object(varlen, "supports", lambda q: True),
        mock.patch.object(torch.ops.aten, "_flash_attention_backward", _backward),
        mock.patch.object(torch.ops.aten, "_flash_attention_forward", side_effect=_forward) as forward,
    ):
        yield forward
