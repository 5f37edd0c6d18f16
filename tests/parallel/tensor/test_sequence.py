"""Sequence parallelism."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.modeling.test_same_answer import train_and_evaluate, train_three_steps
from tests.support import models
from tests.support.compare import backward, check
from tests.support.models import LANGUAGE_MODELS, Layout

NAME = "GPT2LMHeadModel"
TWO = Layout(2, 1, sequence=True)


@pytest.mark.parametrize("fused", [False, True], ids=["unfused", "fused"])
@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_training_matches_transformers_when_the_tokens_do_not_divide(ranks, name, fused):
    check(ranks, TWO, train_three_steps, name, fused=fused)


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize(
    ("name", "layout", "options"),
    [
        (NAME, Layout(3, 1, sequence=True), {}),
        (NAME, Layout(2, 2, sequence=True), {"checkpointing": "reentrant"}),
        ("GPTJForCausalLM", Layout(2, 2, sequence=True), {"checkpointing": "non-reentrant"}),
        ("LlamaForCausalLM", Layout(4, 1, sequence=True), {"attention_bias": True, "mlp_bias": True}),
    ],
    ids=str,
)
def test_training_matches_at_other_layouts(ranks, name, layout, options):
    check(ranks, layout, train_three_steps, name, fused=True, **options)


@pytest.mark.parametrize("name", ["GPT2DoubleHeadsModel", "LlamaForTokenClassification"])
def test_other_heads_and_evaluation_match(ranks, name):
    check(ranks, TWO, train_and_evaluate, name)


def tokens_seen_and_traffic():
    model, seen = models.sharded(NAME, TWO).train(), []
    for block in model.transformer.h:
        block.ln_2.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[:-1].numel()))
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        backward(model, models.labelled(NAME, rows=6, length=9))
    return seen, sum(call.args[0].numel() == 6 * 9 * 24 for call in all_reduce.call_args_list)


def test_a_rank_keeps_half_the_tokens_between_branches(ranks):
    # Only the embedding and the head still all-reduce the hidden states.
    assert ranks.run(2, tokens_seen_and_traffic) == [([27] * 4, 2)] * 2


def dropout_masks():
    model, masks = models.sharded(NAME, TWO, resid_pdrop=0.5).train(), []
    model.transformer.h[0].mlp.dropout.register_forward_hook(lambda *call: masks.append(call[-1] == 0))
    backward(model, models.labelled(NAME))
    return masks[0]


def test_each_ranks_tokens_get_dropout_masks_of_their_own(ranks):
    assert not torch.equal(*ranks.run(2, dropout_masks))
