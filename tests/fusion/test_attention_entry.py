"""Every route to attention goes through `attend`.

Doubling the values there must equal doubling the value layers of plain transformers, in every block.
"""

from unittest import mock

import pytest
import torch
import transformers

import oslo
from oslo.kernels import attention_entry
from tests.support import models
from tests.support.compare import assert_same
from tests.support.kernels import Recorder
from tests.support.models import Layout

NAME = "LlamaForCausalLM"


@torch.no_grad()
def logits(model):
    """Of a prompt, and then of two more tokens. One alone would take the native decoding step, which has no entry."""
    ids = models.tokens(rows=1)["input_ids"]
    prompt = model.eval()(ids[:, :-2], use_cache=True)
    return prompt.logits, model(ids[:, -2:], cache=prompt.past_key_values).logits


def with_doubled_values(model):
    """The logits, and the shape of the queries in each call of the entry."""
    attend, shapes = attention_entry.attend, []

    def doubling(module, q, k, v, *others):
        shapes.append(tuple(q.shape))
        return attend(module, q, k, 2 * v, *others)

    with mock.patch.object(attention_entry, "attend", doubling):
        return logits(model), shapes


def expected_logits(model):
    for block in model.model.layers:
        block.self_attn.v_proj.weight.data *= 2
    return logits(model)


def expected_shapes(heads):
    return [(1, heads, 7, 6)] * 4 + [(1, heads, 2, 6)] * 4


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_fused_attention_goes_through_the_entry(implementation):
    with Recorder() as kernels:
        result, shapes = with_doubled_values(models.drop_in(NAME, attn_implementation=implementation).fuse())
    assert_same([result], expected_logits(models.plain(NAME)))
    assert shapes == expected_shapes(6) and kernels.counts["attention_forward"] == 8


def test_a_module_that_keeps_its_own_forward_goes_through_the_entry():
    config = transformers.Ministral3Config(
        vocab_size=models.VOCABULARY, pad_token_id=0, head_dim=6, **models.CONFIGS["llama"]
    )
    ours = models.randomized(oslo.AutoModelForCausalLM.from_config(config)).fuse()
    with Recorder() as kernels:
        result, shapes = with_doubled_values(ours)
    assert_same([result], expected_logits(models.randomized(transformers.Ministral3ForCausalLM(config))))
    assert shapes == expected_shapes(6) and kernels.counts["attention_forward"] == 8


def on_tensor_ranks(fused):
    return with_doubled_values(models.sharded(NAME, Layout(2, 1), fused))


@pytest.mark.parametrize("fused", [False, True], ids=["unfused", "fused"])
def test_tensor_ranks_go_through_the_entry_with_their_own_heads(ranks, fused):
    results, shapes = zip(*ranks.run(2, on_tensor_ranks, fused), strict=True)
    assert_same(results, expected_logits(models.plain(NAME)))
    assert shapes == (expected_shapes(4), expected_shapes(2))
