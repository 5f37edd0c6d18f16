"""What a fused model hands to PyTorch's attention on a GPU: no dense mask, and no copy of a grouped head."""

import functools
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import varlen

import oslo
from tests.support import models
from tests.support.device import generate, simulated
from tests.support.models import Layout
from tests.support.ranks import in_new_process

LLAMA = "LlamaForCausalLM"
HEADS, KV_HEADS = 6, 3


class Sdpa(NamedTuple):
    query_heads: int
    queries: int
    key_heads: int
    mask_shape: tuple | None
    is_causal: bool
    may_use_cudnn: bool


class Varlen(NamedTuple):
    key_heads: int
    offsets: list
    longest: int
    window: tuple


def attention_calls(action, *args, dtype=torch.bfloat16):
    """The different calls that the action leads to, in order."""
    calls, real_varlen = [], varlen.varlen_attn

    def record_varlen(q, k, v, offsets, _, longest, __, *, window_size, **options):
        calls.append(Varlen(k.shape[1], offsets.known_values.tolist(), longest, window_size))
        return real_varlen(q, k, v, offsets, offsets, longest, longest, window_size=window_size, **options)

    with simulated(
        LLAMA, Layout(1, 1), dtype=dtype, hidden_size=48, num_hidden_layers=1, max_position_embeddings=256
    ) as (model, _):
        real_sdpa = F.scaled_dot_product_attention

        def record_sdpa(q, k, v, mask=None, p=0.0, is_causal=False, **options):
            shape = None if mask is None else tuple(mask.shape)
            calls.append(Sdpa(*q.shape[1:3], k.shape[1], shape, is_causal, torch.backends.cuda.cudnn_sdp_enabled()))
            return real_sdpa(q, k, v, mask)

        with (
            mock.patch.object(F, "scaled_dot_product_attention", record_sdpa),
            mock.patch(
                "oslo.compat.varlen.varlen", varlen_attn=mock.create_autospec(real_varlen, side_effect=record_varlen)
            ),
        ):
            action(model, *args)
    assert torch.backends.cuda.cudnn_sdp_enabled()
    return [call for index, call in enumerate(calls) if call not in calls[:index]]


def train(model, batch):
    oslo.forward_backward(model, use_cache=False, **batch)


def test_right_padding_needs_no_mask():
    calls = in_new_process(attention_calls, train, models.labelled(LLAMA, 3, side="right"))
    assert calls == [Sdpa(HEADS, 9, KV_HEADS, None, True, False)]


def test_rows_of_a_common_length_may_use_cudnn():
    ids = torch.ones(1, 128, dtype=torch.long)
    calls = in_new_process(attention_calls, train, {"input_ids": ids, "labels": ids})
    assert calls == [Sdpa(HEADS, 128, KV_HEADS, None, True, True)]


def test_packed_documents_and_left_padding_go_to_variable_length_attention():
    ids = models.tokens(2)["input_ids"]
    packed = {"input_ids": ids, "labels": ids, "position_ids": torch.stack([torch.arange(9) % 4, torch.arange(9)])}
    assert in_new_process(attention_calls, train, packed) == [Varlen(KV_HEADS, [0, 4, 8, 9, 18], 9, (-1, 0))]
    padded = models.labelled(LLAMA, 3, side="left")
    assert in_new_process(attention_calls, train, padded) == [Varlen(KV_HEADS, [0, 9, 10, 18, 20, 27], 9, (-1, 0))]


def test_decoding_padded_rows_reads_each_kv_head_once_and_builds_no_cudnn_plan():
    prompt, token = in_new_process(attention_calls, generate, models.tokens(2, 6, side="left"), 2)
    assert prompt == Varlen(KV_HEADS, [0, 6, 7, 12], 6, (-1, 0))
    assert token == Sdpa(KV_HEADS, HEADS // KV_HEADS, KV_HEADS, (2, 1, 1, 7), False, False)


@pytest.mark.parametrize("side", ["left", "right"])
def test_in_fp32_grouped_heads_are_not_repeated_either(side):
    action = functools.partial(attention_calls, dtype=torch.float32)
    (call,) = in_new_process(action, train, models.labelled(LLAMA, 3, side=side))
    assert call.query_heads == call.key_heads == KV_HEADS
