"""The ways in which a GPU computes attention without a tensor of (length, length), against the reference."""

from unittest import mock

import pytest
import torch

from oslo.kernels import torch_attention
from oslo.kernels.attention_mask import AttentionMask, Documents
from oslo.kernels.attention_weights import attention_reference
from oslo.kernels.torch_attention import attention_in_torch
from tests.kernels.harness import assert_matches, draw
from tests.kernels.masks import attention_mask, masks
from tests.kernels.test_attention import inputs
from tests.support.flash import flash_on_cpu
from tests.support.kernels import DEVICE

LENGTH, HEADS = 45, 4
rules = pytest.mark.parametrize("rule", ["causal", "window", "documents", "documents, padding and a window", "earlier"])


def mask_of(rule):
    if "documents" not in rule:
        return AttentionMask(None, True, 9 if rule == "window" else 0)
    is_start = torch.zeros(2, LENGTH, dtype=torch.bool, device="cpu")
    is_start[0, [0, 3, 20, 21]] = is_start[1, [0, 18, 37]] = True
    is_padding = torch.arange(LENGTH, device="cpu") < torch.tensor([[3], [0]], device="cpu")
    documents = Documents.starting_at(is_start, is_padding if "padding" in rule else None, torch.device(DEVICE))
    return AttentionMask(None, True, 9 if "window" in rule else 0, documents)


def check(make_mask, queries=LENGTH, softcap=0.0, has_sinks=False, head_dim=8, dtype=torch.float32):
    def scored(function):
        def call(q, k, v, sinks=None):
            return function(q, k, v, 0.2, make_mask(q.dtype)._replace(softcap=softcap, sinks=sinks))

        return call

    with torch.device(DEVICE):
        sinks = [draw(HEADS, scale=3, dtype=dtype)] if has_sinks else []
        tensors = inputs(2, HEADS, 2, queries, LENGTH, head_dim, dtype)
        assert_matches(scored(attention_in_torch), scored(attention_reference), *tensors, *sinks)


@pytest.fixture
def tiles():
    """Of 16 queries."""
    with (
        mock.patch.object(torch_attention, "_MOST_QUERIES", 16),
        mock.patch.object(torch_attention, "checkpoint", wraps=torch_attention.checkpoint) as recomputed,
    ):
        yield recomputed


@rules
@pytest.mark.parametrize(("softcap", "has_sinks"), [(0.0, False), (1.5, False), (0.0, True), (1.5, True)])
def test_tiles_follow_a_rule(tiles, rule, softcap, has_sinks):
    check(lambda _: mask_of(rule), 33 if rule == "earlier" else LENGTH, softcap, has_sinks)
    assert tiles.call_count == (0 if (rule, softcap, has_sinks) == ("causal", 0, False) else 3)


@masks
@pytest.mark.parametrize("queries", [LENGTH, 33])
def test_tiles_follow_the_callers_mask(tiles, mask, queries):
    check(lambda dtype: attention_mask(mask, 2, queries, LENGTH, dtype), queries, softcap=1.5)
    assert tiles.call_count == (0 if mask in ("added and window", "bias") else 3)


def test_a_tile_drops_the_same_weights_when_it_is_computed_again(tiles):
    with torch.device(DEVICE):
        q, k, v = (x.requires_grad_() for x in inputs(1, 2, 2, LENGTH, LENGTH, 8))
        output = attention_in_torch(q, k, v, 0.2, AttentionMask(None, True, softcap=1.5), p=0.5)
        output.sum().backward()
    torch.testing.assert_close((v * v.grad).sum(), output.sum())  # which is linear in the values


@rules
@pytest.mark.parametrize("has_sinks", [False, True])
def test_flash_attention_follows_a_rule_and_takes_sinks(rule, has_sinks):
    queries = 33 if rule == "earlier" else LENGTH
    operator = torch.ops.aten._flash_attention_forward
    real = mock.patch.object(torch.ops.aten, "_flash_attention_forward", wraps=operator)
    with real if DEVICE == "cuda" else flash_on_cpu() as flash:
        dtype = torch.bfloat16 if DEVICE == "cuda" else torch.float32
        check(lambda _: mask_of(rule), queries, has_sinks=has_sinks, head_dim=64, dtype=dtype)
    assert flash.call_count == (rule != "causal" or has_sinks)


@pytest.mark.parametrize("rule", ["causal", "documents"])
def test_heads_that_are_too_wide_for_flash_attention(tiles, rule):
    check(lambda _: mask_of(rule), head_dim=512, dtype=torch.bfloat16 if DEVICE == "cuda" else torch.float32)


def test_padding_a_long_row_for_cudnn_changes_nothing():
    with mock.patch.object(torch_attention, "_lacking_for_cudnn", return_value=128 - LENGTH) as padded:
        check(lambda _: mask_of("causal"), head_dim=64, dtype=torch.bfloat16)
    assert padded.called
