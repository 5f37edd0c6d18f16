"""The masks that a fused model prepares on the host give what transformers' own dense ones do."""

from contextlib import nullcontext

import pytest
import torch
import transformers

from oslo.kernels import attention_entry
from oslo.kernels.attention_mask import CausalMask
from oslo.kernels.torch_attention import attention_in_torch
from oslo.modeling.mixin import drop_in
from oslo.runtime.masks import prepared_masks
from tests.support import models
from tests.support.compare import assert_same, backward, gradients
from tests.support.flash import flash_on_cpu

LLAMA = "LlamaForCausalLM"
CPU = torch.device("cpu")
_SIZES = {"vocab_size": 101, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "pad_token_id": 0}
_GROUPED = _SIZES | {"num_key_value_heads": 2, "intermediate_size": 37}
_MIXTURE = {
    "intermediate_size": 16,
    "num_experts_per_tok": 2,
    "output_router_logits": True,
    "router_aux_loss_coef": 0.5,
}
CONFIGS = {
    "llama": transformers.LlamaConfig(**_GROUPED),
    "one window": transformers.MistralConfig(**_GROUPED, sliding_window=3),
    "two kinds of layer": transformers.Gemma3TextConfig(
        **_GROUPED, head_dim=8, sliding_window=3, layer_types=["sliding_attention", "full_attention"]
    ),
    "sinks, and only eager attention": transformers.GptOssConfig(
        **_GROUPED | _MIXTURE, head_dim=8, sliding_window=3, num_local_experts=4
    ),
    "a soft cap in eager attention": transformers.Gemma2Config(
        **_GROUPED, head_dim=8, sliding_window=3, attn_logit_softcapping=1.0, attn_implementation="eager"
    ),
    "the routers' loss": transformers.MixtralConfig(**_GROUPED | _MIXTURE, num_local_experts=4),
    "positions from the mask": transformers.OPTConfig(**_SIZES, ffn_dim=37, word_embed_proj_dim=32, dropout=0.0),
}


def batch_of(kind):
    batch = models.tokens(4, side="both" if kind in ("packed", "hole") else kind)
    ids, mask = batch["input_ids"], batch["attention_mask"]
    if kind == "packed":
        positions = torch.arange(9) % torch.arange(3, 7)[:, None]
        return {"input_ids": ids, "labels": ids, "position_ids": positions}
    if kind == "hole":
        mask[0, 4] = 0
    return {**batch, "labels": ids.masked_fill(mask == 0, -100)}  # the last padding on the left has a target


@pytest.fixture(params=["native", "sdpa", "varlen"])
def attention_path(request, monkeypatch):
    if request.param != "native":
        monkeypatch.setattr(attention_entry, "attention", attention_in_torch)
    with flash_on_cpu() if request.param == "varlen" else nullcontext():
        yield


def pair(kind):
    config = CONFIGS[kind]
    plain = models.randomized(transformers.AutoModelForCausalLM.from_config(config)).train()
    return models.randomized(drop_in(type(plain))(config)).train().fuse(), plain


@pytest.mark.parametrize("kind", CONFIGS)
def test_training_and_generating_give_transformers_results(attention_path, kind):
    ours, theirs = pair(kind)
    takes_them = ours._mask_verdict.holds_for(ours)
    assert takes_them == (kind != "positions from the mask")
    for name in ["right", "left", "both", "hole", *(["packed"] if takes_them else [])]:
        batch = batch_of(name) | {"use_cache": False}
        assert_same(
            [(backward(ours, batch), gradients(ours))], (backward(theirs, batch), gradients(theirs)), where=name
        )
    prompts = models.tokens(3, 6, side="left") | {"max_new_tokens": 5}
    ours.config.output_router_logits = False  # with which transformers cannot generate
    assert_same([ours.eval().generate(**prompts)], theirs.eval().generate(**prompts))


def test_padding_whose_outputs_are_read_keeps_its_mask():
    ours, theirs = pair("llama")
    batch = batch_of("right")
    assert_same([ours(**batch, output_logits=True).logits], theirs(**batch).logits)
    batch["labels"] = batch["input_ids"]  # padding is scored too
    assert_same([ours(**batch).loss], theirs(**batch).loss)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_a_mask_that_a_block_takes_by_position(reentrant):
    ours, theirs = models.drop_in("GPT2LMHeadModel").fuse(), models.plain("GPT2LMHeadModel").train()
    ours.activation_checkpointing_enable({"use_reentrant": reentrant})
    batch = batch_of("both") | {"use_cache": False}
    assert_same([(backward(ours, batch), gradients(ours))], (backward(theirs, batch), gradients(theirs)))


def test_other_code_that_computes_with_a_prepared_mask_gets_the_dense_one():
    model, batch = models.plain(LLAMA), models.tokens(4, side="left")
    mask = prepared_masks(model, batch, CPU, scores_only=False)
    assert isinstance(mask, CausalMask) and not mask.was_used
    expected = torch.ones(9, 9).tril() * batch["attention_mask"][:, None, None, :]
    assert torch.equal(mask.float(), expected)
