"""Whole fused models on each set of kernels, against plain transformers on the same device."""

import copy
import pickle

import pytest
import torch

from tests.support import models
from tests.support.compare import assert_same, backward, gradients
from tests.support.kernels import BACKENDS, DEVICE, Recorder, library_of
from tests.support.models import LANGUAGE_MODELS

families = pytest.mark.parametrize("name", LANGUAGE_MODELS)
DROPOUT = {
    "GPT2LMHeadModel": {"resid_pdrop": 0.2, "attn_pdrop": 0.2},
    "GPTNeoForCausalLM": {"resid_dropout": 0.2, "attention_dropout": 0.2},
    "GPTJForCausalLM": {"resid_pdrop": 0.2, "attn_pdrop": 0.2},
    "LlamaForCausalLM": {"attention_dropout": 0.2},
}


@pytest.fixture(params=list(dict.fromkeys([BACKENDS[0], BACKENDS[-1]])))
def launches(request):
    with Recorder(library_of(request.param)) as recorder:
        yield recorder.counts
        assert recorder.counts["norm_forward"]


def pair(name, **overrides):
    return models.drop_in(name, **overrides).fuse().to(DEVICE), models.plain(name, **overrides).to(DEVICE)


def placed(batch):
    return {key: value.to(DEVICE) for key, value in batch.items()}


def step(model, batch):
    model.zero_grad()
    return backward(model, placed(batch)), gradients(model)


@families
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_training_matches_with_and_without_padding(launches, implementation, name):
    ours, theirs = pair(name, attn_implementation="eager" if "Neo" in name else implementation)
    batch = models.labelled(name)
    for given in (batch, {"input_ids": batch["input_ids"], "labels": batch["input_ids"]}):
        assert_same([step(ours, given)], step(theirs, given))


def flat_gradient(model, name, dtype, autocast):
    with torch.autocast(DEVICE, dtype, enabled=autocast):
        loss = (model if autocast else model.to(dtype))(**placed(models.labelled(name))).loss
    loss.backward()
    return torch.cat([parameter.grad.flatten().double() for parameter in model.parameters()])


@pytest.mark.parametrize("autocast", [False, True], ids=["weights", "autocast"])
@families
def test_in_bf16_gradients_are_about_as_close_to_the_truth_as_eager(launches, name, autocast):
    truth = flat_gradient(pair(name)[1], name, torch.float32, False)
    ours, eager = (flat_gradient(model, name, torch.bfloat16, autocast) for model in pair(name))
    assert (ours - truth).norm() < 2 * (eager - truth).norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@families
def test_under_autocast_a_pass_without_a_graph_rounds_as_one_with_it(launches, name, dtype):
    """Or DPO's first loss would not be log 2, nor GRPO's first divergence 0."""
    model, found = pair(name)[0].to(dtype), []
    tokens = placed(models.labelled(name))["input_ids"].repeat(4, 1)
    for has_graph in (True, False):
        launches.clear()
        with torch.autocast(DEVICE, torch.bfloat16), torch.set_grad_enabled(has_graph):
            found.append((model(tokens, use_cache=False).logits, launches["matmul"]))
    assert torch.equal(found[0][0], found[1][0]) and found[0][1] == found[1][1]


def test_so_does_a_layer_that_gets_its_tokens_in_one_dimension_as_a_shared_expert_does(launches):
    model, found = pair("LlamaForCausalLM")[0], []
    x = torch.randn(100, model.config.hidden_size, device=DEVICE)
    block = model.model.layers[0]
    for has_graph in (True, False):
        launches.clear()
        with torch.autocast(DEVICE, torch.bfloat16), torch.set_grad_enabled(has_graph):
            found.append((block.mlp(block.post_attention_layernorm(x)), launches["matmul"]))
    assert torch.equal(found[0][0], found[1][0]) and found[0][1] == found[1][1]


@families
@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_follows_the_seed_and_checkpointing_draws_it_again(launches, reentrant, name):
    model, batch, results = pair(name, **DROPOUT[name])[0], models.labelled(name), []
    for seed in (1, 0, 0):
        if len(results) == 2:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        torch.manual_seed(seed)
        results.append(step(model, batch))
    assert results[0][0] != results[1][0]
    assert_same([results[2]], results[1])


@families
def test_strided_and_empty_inputs_match(launches, name):
    ours, theirs = pair(name)
    vectors = torch.randn(ours.config.hidden_size, 5, 3, device=DEVICE).permute(2, 1, 0)
    assert_same([ours(inputs_embeds=vectors).logits], theirs(inputs_embeds=vectors).logits)
    # Not every transformers model takes an empty batch, so the block is called alone.
    block = next(module for module in ours.modules() if hasattr(module, "mlp"))
    tables = (torch.ones(1, 5, 2, device=DEVICE),) * 2
    output = block(empty := vectors[:0].requires_grad_(), position_embeddings=tables)
    (output[0] if isinstance(output, tuple) else output).sum().backward()
    assert empty.grad.shape == empty.shape and not any(parameter.grad.any() for parameter in block.parameters())


@families
def test_attention_weights_and_hidden_states_are_given_when_asked_for(launches, name):
    batch = placed(models.tokens(side="right")) | {"output_attentions": True, "output_hidden_states": True}
    ours, theirs = (model(**batch) for model in pair(name, attn_implementation="eager"))
    assert_same([(ours.attentions, ours.hidden_states)], (theirs.attentions, theirs.hidden_states))
    assert launches["softmax_forward"] == 4


@families
def test_attention_weights_are_given_under_checkpointing(launches, name):
    batch = placed(models.labelled(name)) | {"output_attentions": True}
    found = []
    for model in pair(name, attn_implementation="eager"):
        model.train().gradient_checkpointing_enable()
        output = model(**batch)
        output.loss.backward()
        found.append((output.attentions, gradients(model)))
    assert len(found[0][0]) == 4
    assert_same(found[:1], found[1])


@families
@pytest.mark.parametrize("beams", [1, 3])
def test_generation_with_ngram_blocking_matches(launches, beams, name):
    ours, theirs = (model.eval() for model in pair(name))
    prompts = placed(models.tokens(rows=3, length=6, side="left")) | {"max_new_tokens": 20, "num_beams": beams}
    blocked = ours.generate(**prompts, no_repeat_ngram_size=2, fused_no_repeat_ngram_blocking=True)
    assert torch.equal(blocked, theirs.generate(**prompts, no_repeat_ngram_size=2))
    assert launches["ngram_block"] and not torch.equal(blocked, theirs.generate(**prompts))


@families
def test_a_copy_of_a_fused_model_is_fused_and_has_its_own_weights(launches, name):
    ours, theirs = (model.eval() for model in pair(name))
    copies = copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))
    with torch.no_grad():
        for parameter in ours.parameters():
            parameter.zero_()
    prompts = placed(models.tokens(rows=2, side="left")) | {"max_new_tokens": 4}
    assert_same([model.generate(**prompts) for model in copies], theirs.generate(**prompts))
