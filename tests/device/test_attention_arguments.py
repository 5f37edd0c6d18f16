"""What a fused model hands to PyTorch's attention on a GPU: no dense mask, and no copy of a grouped head."""

import functools
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import oslo
from oslo.compat import varlen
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
    window: int


def attention_calls(action, *args, dtype=torch.bfloat16, name=LLAMA, **sizes):
    """The different calls that the action leads to, in order."""
    calls, real_varlen = [], varlen.forward

    def record_varlen(q, k, v, sequences, scale, window):
        calls.append(Varlen(k.shape[1], sequences.key_offsets.known_values.tolist(), sequences.most_keys, window))
        return real_varlen(q, k, v, sequences, scale, window)

    sizes = {"hidden_size": 48, "num_hidden_layers": 1, "max_position_embeddings": 4096} | sizes
    with simulated(name, Layout(1, 1), dtype=dtype, **sizes) as (model, _):
        real_sdpa = F.scaled_dot_product_attention

        def record_sdpa(q, k, v, mask=None, p=0.0, is_causal=False, **options):
            shape = None if mask is None else tuple(mask.shape)
            calls.append(Sdpa(*q.shape[1:3], k.shape[1], shape, is_causal, torch.backends.cuda.cudnn_sdp_enabled()))
            return real_sdpa(q, k, v, mask)

        with (
            mock.patch.object(F, "scaled_dot_product_attention", record_sdpa),
            mock.patch.object(varlen, "forward", record_varlen),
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


def test_a_long_row_of_any_length_is_padded_to_one():
    ids = torch.ones(1, 3001, dtype=torch.long)
    calls = in_new_process(attention_calls, train, {"input_ids": ids, "labels": ids})
    assert calls == [Sdpa(HEADS, 3072, KV_HEADS, None, True, True)]


def packed_row(length=9, document=4):
    ids = torch.ones(1, length, dtype=torch.long)
    return {"input_ids": ids, "labels": ids, "position_ids": torch.arange(length)[None] % document}


def test_what_trls_collator_adds_to_a_packed_row_changes_nothing():
    batch = packed_row()
    offsets = torch.tensor([0, 4, 8, 9], dtype=torch.int32)
    batch |= {"seq_idx": torch.arange(9)[None].int() // 4, "cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    batch |= {"max_length_q": 4, "max_length_k": 4}
    assert in_new_process(attention_calls, train, batch) == [Varlen(KV_HEADS, [0, 4, 8, 9], 4, 0)]


@pytest.mark.parametrize("name", ["Qwen3MoeForCausalLM", "GptOssForCausalLM"])
def test_nor_do_the_routers_loss_and_sinks(name):
    action = functools.partial(attention_calls, name=name, head_dim=8, intermediate_size=16, moe_intermediate_size=16)
    (call,) = in_new_process(action, train, packed_row() | {"output_router_logits": True})
    assert (call.offsets, call.longest) == ([0, 4, 8, 9], 4)


def products_of_wide_heads(batch):
    """The keys of each product of scores. No call may go to SDPA."""
    with mock.patch.object(torch, "bmm", wraps=torch.bmm) as bmm:
        assert not attention_calls(train, batch, head_dim=512)
    assert {(one.args[0].dtype, one.kwargs["out_dtype"]) for one in bmm.mock_calls} == {(torch.bfloat16, torch.float32)}
    return {one.args[1].shape[-1] for one in bmm.mock_calls}


def test_wide_heads_are_multiplied_in_16_bits_and_summed_in_fp32_tile_by_tile():
    ids = torch.ones(1, 4096, dtype=torch.long)
    assert in_new_process(products_of_wide_heads, {"input_ids": ids, "labels": ids}) == {2048, 4096}
    assert in_new_process(products_of_wide_heads, packed_row(4096, 1000)) == {2048, 2096}


def test_packed_documents_and_left_padding_go_to_variable_length_attention():
    ids = models.tokens(2)["input_ids"]
    packed = {"input_ids": ids, "labels": ids, "position_ids": torch.stack([torch.arange(9) % 4, torch.arange(9)])}
    assert in_new_process(attention_calls, train, packed) == [Varlen(KV_HEADS, [0, 4, 8, 9, 18], 9, 0)]
    padded = models.labelled(LLAMA, 3, side="left")
    assert in_new_process(attention_calls, train, padded) == [Varlen(KV_HEADS, [0, 9, 10, 18, 20, 27], 9, 0)]


def test_decoding_padded_rows_reads_each_kv_head_once_and_builds_no_cudnn_plan():
    prompt, token = in_new_process(attention_calls, generate, models.tokens(2, 6, side="left"), 2)
    assert prompt == Varlen(KV_HEADS, [0, 6, 7, 12], 6, 0)
    assert token == Sdpa(KV_HEADS, HEADS // KV_HEADS, KV_HEADS, (2, 1, 1, 7), False, False)


@pytest.mark.parametrize("side", ["left", "right"])
def test_in_fp32_grouped_heads_are_not_repeated_either(side):
    action = functools.partial(attention_calls, dtype=torch.float32)
    (call,) = in_new_process(action, train, models.labelled(LLAMA, 3, side=side))
    assert call.query_heads == call.key_heads == KV_HEADS
