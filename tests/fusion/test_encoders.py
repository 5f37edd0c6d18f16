"""Encoders and encoder-decoders, whose blocks may be fused only by their layers."""

import pytest
import torch
import transformers

import oslo
from oslo.kernels import native
from tests.support import models
from tests.support.compare import assert_same
from tests.support.kernels import Recorder

_T5 = {"vocab_size": models.VOCABULARY, "d_model": 24, "d_kv": 7, "d_ff": 37, "num_layers": 2, "num_heads": 3}


def t5(library, dropout=0.0):
    config = transformers.T5Config(**_T5, dropout_rate=dropout, decoder_start_token_id=0)
    return models.randomized(library.AutoModelForSeq2SeqLM.from_config(config))


def loss_and_gradients(model):
    model.zero_grad()
    loss = model.train()(**models.tokens(), labels=models.tokens(length=5, seed=1)["input_ids"]).loss
    loss.backward()
    return loss.detach(), {name: parameter.grad for name, parameter in model.named_parameters()}


def test_t5s_relative_positions_train_through_the_attention_kernel():
    with Recorder() as kernels:
        result = loss_and_gradients(t5(oslo).fuse())
    assert_same([result], loss_and_gradients(t5(transformers)))
    assert kernels.counts["attention_backward"] == 6


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"cache_implementation": "static"}], ids=str)
def test_t5_generates_on_the_attention_kernel(options):
    options = dict(options, max_new_tokens=4, min_new_tokens=4, output_logits=True, return_dict_in_generate=True)
    with Recorder() as kernels:
        made = t5(oslo).fuse().eval().generate(**models.tokens(), **options)
    assert_same([made.logits], t5(transformers).eval().generate(**models.tokens(), **options).logits)
    assert kernels.counts["attention_forward"] == 2 + 4 * 4


def test_dropout_between_the_branches_is_fused_and_repeats_under_checkpointing():
    model = t5(oslo, dropout=0.3).fuse()
    torch.manual_seed(0)
    with Recorder() as kernels:
        kept = loss_and_gradients(model)
    assert kernels.counts["dropout_backward"] == 2 * (2 + 3) + 4  # after each branch, and inside each MLP
    model.activation_checkpointing_enable()
    torch.manual_seed(0)
    assert_same([loss_and_gradients(model)], kept)
    assert not any(type(module).__name__.startswith("Fused") for module in model.unfuse().modules())


def test_distilbert_passes_its_check_at_the_published_size(monkeypatch, tmp_path):
    monkeypatch.setenv("OSLO_SKIP_CHECK", "0")
    monkeypatch.setenv("OSLO_CACHE", str(tmp_path))
    with torch.device("meta"):
        model = oslo.AutoModelForSequenceClassification.from_config(transformers.DistilBertConfig())
    native.launched.clear()
    model.fuse()
    assert "attention_backward" in native.launched
