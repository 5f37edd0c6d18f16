"""Context ranks give plain transformers' answer for every kind of batch and call."""

import pytest
import torch
from peft import LoraConfig

import oslo
from oslo.mixers.attention import whole_rows
from tests.support import models
from tests.support.compare import backward, check, error_from, gradients
from tests.support.models import Layout

LLAMA, MISTRAL = "LlamaForCausalLM", "MistralForCausalLM"
TWO, THREE, STAGES = Layout(1, 1, context=2), Layout(1, 1, context=3), Layout(1, 2, context=2)


def batch_of(kind):
    if kind == "packed":
        ids = models.tokens(3, 11)["input_ids"].clamp(min=3)
        lengths = [(11,), (2, 1, 8), (5, 6)]
        positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in lengths])
        labels = ids.masked_fill(positions == 0, -100)
        return {"input_ids": ids, "position_ids": positions, "labels": labels, "use_cache": False}
    batch = models.tokens(7, 11, side="right" if kind in ("holes", "scored padding", "one target") else kind)
    if kind == "holes":
        batch["attention_mask"][:, 2] = 0
    # As collators do, this has the last padding on the left predict the first token.
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    if kind == "scored padding":
        batch["labels"] = batch["input_ids"]
    if kind == "one target":  # which leaves a rank with none
        batch["labels"] = torch.full_like(batch["labels"], -100)
        batch["labels"][0, 1] = 5
    return batch


def step_and_evaluation(name, layout, kind, fused=False, **overrides):
    tile, whole_rows.TILE = whole_rows.TILE, 4  # so that a row has several
    try:
        model = models.sharded(name, layout, fused, **overrides).train()
        batch = batch_of(kind)
        loss = backward(model, batch)
        with torch.no_grad():
            output = model.eval()(**batch)
        return loss, gradients(model), output.loss, output.logits
    finally:
        whole_rows.TILE = tile


@pytest.mark.parametrize("kind", ["left", "right", "holes", "scored padding", "packed", "one target"])
@pytest.mark.parametrize("name", [LLAMA, MISTRAL])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("layout", [TWO, STAGES], ids=str)
def test_padding_windows_and_documents(ranks, layout, name, kind, fused, attention):
    check(ranks, layout, step_and_evaluation, name, kind, fused=fused, attn_implementation=attention)


@pytest.mark.parametrize("name", ["Gemma2ForCausalLM", "GptOssForCausalLM", "DeepseekV3ForCausalLM"])
@pytest.mark.parametrize("kind", ["both", "packed"])
@pytest.mark.parametrize("fused", [False, True])
def test_soft_caps_sinks_and_latent_attention(ranks, name, kind, fused):
    attention = "sdpa" if "Deepseek" in name else "eager"
    check(ranks, TWO, step_and_evaluation, name, kind, fused=fused, attn_implementation=attention)


@pytest.mark.parametrize("layout", [TWO, STAGES, Layout(2, 1, context=2)], ids=str)
def test_the_routers_auxiliary_loss(ranks, layout):
    check(ranks, layout, step_and_evaluation, "Qwen3MoeForCausalLM", "both", output_router_logits=True)


def test_rope_that_depends_on_the_length_gets_that_of_the_whole_row(ranks):
    rope = {"rope_type": "dynamic", "rope_theta": 10.0, "factor": 4.0}
    check(ranks, TWO, step_and_evaluation, LLAMA, "right", rope_parameters=rope, max_position_embeddings=7)


def other_head(name, layout):
    model = models.sharded(name, layout).train()
    return backward(model, models.labelled(name)), gradients(model)


@pytest.mark.parametrize("name", ["LlamaForSequenceClassification", "LlamaForTokenClassification"])
def test_other_heads(ranks, name):
    check(ranks, TWO, other_head, name)


def from_embeddings(name, layout):
    model = models.sharded(name, layout).train()
    batch = batch_of("both")
    embeddings = model.get_input_embeddings()(batch.pop("input_ids")).detach().requires_grad_()
    output = model(inputs_embeds=embeddings, **batch, output_hidden_states=True, num_items_in_batch=torch.tensor(99))
    output.loss.backward()
    return output.loss.detach(), embeddings.grad, gradients(model), [x.detach() for x in output.hidden_states]


def test_embeddings_get_their_whole_gradient_and_hidden_states_are_whole(ranks):
    check(ranks, THREE, from_embeddings, LLAMA)


def scored(name, layout):
    model = models.sharded(name, layout).train()
    batch = batch_of("both")
    if layout is None:
        targets = batch.pop("labels")[:, 1:]
        logits = model(**batch).logits[:, :-1]
        log_probs = -torch.nn.functional.cross_entropy(logits.mT, targets, reduction="none")
    else:
        log_probs = model.token_log_probs(**batch)
    log_probs.sum(1).square().mean().mul(1e-3).backward()
    return log_probs.detach(), gradients(model)


def test_token_log_probs(ranks):
    check(ranks, TWO, scored, MISTRAL)


@torch.no_grad()
def decoded(name, layout, fused=False):
    model = models.sharded(name, layout, fused).eval()
    prompts = models.tokens(side="left")
    tokens = model.generate(**prompts, max_new_tokens=5, do_sample=False)
    first = model(prompts["input_ids"][:1])  # and then by hand, from its cache
    cache = next(value for value in first.values() if hasattr(value, "layers"))
    return tokens, model(tokens[:1, 9:10], cache=cache).logits, model(tokens[:1, :1], use_cache=False).logits


@pytest.mark.parametrize("fused", [False, True])
def test_generate_a_cache_and_a_row_that_is_shorter_than_the_ranks(ranks, fused):
    check(ranks, TWO, decoded, MISTRAL, fused=fused)


def adapted(name, layout, fused=False):
    config = LoraConfig(r=2, target_modules="all-linear")
    model = oslo.get_peft_model(models.sharded(name, layout, fused), config).train()
    for key, parameter in model.named_parameters():
        if "lora_" in key:
            parameter.data.copy_(torch.arange(parameter.numel()).view_as(parameter).sin() / 5)
    model.activation_checkpointing_enable()
    loss = backward(model, batch_of("packed"))
    return loss, {key: value.grad for key, value in model.named_parameters() if "layers.0" in key and "lora_" in key}


@pytest.mark.parametrize("fused", [False, True])
def test_lora(ranks, fused):
    check(ranks, TWO, adapted, LLAMA, fused=fused)


def dropped_out():
    model = models.sharded(LLAMA, TWO, attention_dropout=0.5).train()
    batch = batch_of("right")
    results = []
    for is_checkpointed in (False, True):
        if is_checkpointed:
            model.activation_checkpointing_enable()
        torch.manual_seed(0)
        model.zero_grad()
        results.append((backward(model, batch), model.model.norm.weight.grad, model.model.embed_tokens.weight.grad))
    return results


def test_checkpointing_repeats_each_ranks_dropout(ranks):
    (plain, checkpointed), (other_rank, _) = ranks.run(2, dropped_out)
    torch.testing.assert_close(plain, checkpointed)
    torch.testing.assert_close(plain, other_rank)
    assert abs(plain[0] - models.plain(LLAMA)(**batch_of("right")).loss) > 1e-3


def call_with(**changes):
    return models.sharded(LLAMA, TWO).train()(**batch_of("right") | changes)


def test_a_mask_of_the_callers_own_is_refused_on_every_rank(ranks):
    errors = ranks.run(2, error_from, call_with, attention_mask=torch.ones(7, 1, 11, 11, dtype=torch.bool))
    assert all("attention_mask must have the shape of the tokens" in error for error in errors)
