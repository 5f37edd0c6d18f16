"""A region's per-call state, under gradient checkpointing."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import oslo
from tests.support import models
from tests.support.compare import check, gradients
from tests.support.models import Layout


def gradients_from_another_thread(name, layout, reentrant, fused=False):
    """As on a GPU, where the backward pass and its replays of the blocks have a thread of their own."""
    model = models.sharded(name, layout, fused).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    loss = model(**models.labelled(name)).loss
    with ThreadPoolExecutor(1) as thread:
        thread.submit(loss.backward).result()
    return gradients(model)


@pytest.mark.parametrize(("fused", "reentrant"), [(False, True), (True, False)])
def test_blocks_that_are_replayed_on_another_thread_give_the_same_gradients(ranks, fused, reentrant):
    layout = Layout(2, 1, sequence=True)
    check(ranks, layout, gradients_from_another_thread, "LlamaForCausalLM", reentrant, fused=fused)


def bart_gradients(checkpointing):
    """BART's blocks call their MLP's layers themselves, with a dropout between them."""
    sizes = {"d_model": 16, "decoder_layers": 2, "decoder_attention_heads": 2, "decoder_ffn_dim": 21}
    config = transformers.BartConfig(vocab_size=models.VOCABULARY, activation_dropout=0.5, **sizes)
    model = models.randomized(transformers.BartForCausalLM(config))
    oslo.parallelize(model, **Layout(2, 1).arguments)
    model.train()
    if checkpointing:
        model.gradient_checkpointing_enable()
    torch.manual_seed(0)
    ids = models.tokens()["input_ids"]
    model(ids, labels=ids, use_cache=False).loss.backward()
    return [parameter.grad for parameter in model.parameters()]


def test_a_replayed_block_that_holds_its_own_mlp_layers_draws_the_same_dropout(ranks):
    torch.testing.assert_close(ranks.run(2, bart_gradients, True), ranks.run(2, bart_gradients, False))
