"""Every task head of the families that are supported by name, at 2 x 2 and fused."""

import pytest
import torch
import transformers

import oslo
from oslo.families.shrink import shrink
from oslo.verification.defaults import default_config
from tests.families.test_named import NAMED
from tests.support import models
from tests.support.compare import backward, check, error_from, gradients, weights
from tests.support.engines import ACCUMULATED, Recipe, deepspeed_engine, sgd
from tests.support.models import Layout

SUFFIXES = ("SequenceClassification", "TokenClassification", "QuestionAnswering", "MaskedLM", "MultipleChoice")


def heads_of(key):
    stem = type(default_config(key)).__name__.removesuffix("Config")
    names = [f"{stem}For{suffix}" for suffix in (*SUFFIXES, "NextSentencePrediction")]
    return [(name, key) for name in names if hasattr(transformers, name)]


def tiny(name, key, layout, **overrides):
    config = shrink(default_config(key), blocks=2)
    config.update(
        {
            "num_labels": 2 if "Question" in name else 3,
            "pad_token_id": models.PAD,
            "is_decoder": False,
            "classifier_dropout": 0.0,
        }
    )
    config.update(overrides)
    model = models.randomized(getattr(transformers, name)(config)).train()
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return oslo.parallelize(model, micro_batch_size=3, **layout.arguments).fuse() if layout else model


def batch_for(name):
    batch = models.labelled(name, side="right")
    if "NextSentence" in name or "MultipleChoice" in name:
        choices = {key: torch.stack([value, value.roll(1, dims=0)], dim=1) for key, value in batch.items()}
        return (choices if "Choice" in name else batch) | {"labels": torch.tensor([0, 1, 1, -100, 0, 1, 0])}
    return batch


def step(name, layout, key, **overrides):
    model = tiny(name, key, layout, **overrides)
    return backward(model, batch_for(name)), gradients(model)


@pytest.mark.sampled(every=6)
@pytest.mark.parametrize(("name", "key"), [head for key in NAMED for head in heads_of(key)])
def test_the_loss_and_gradients_match_transformers(ranks, name, key):
    check(ranks, Layout(2, 2), step, name, key)


def test_a_head_with_two_losses_in_one_runs_over_tensor_ranks_only(ranks):
    errors = ranks.run(2, error_from, tiny, "BertForPreTraining", "bert", Layout(1, 2))
    assert all("cannot tell how to add up its loss" in error for error in errors), errors
    check(ranks, Layout(2, 1), pretraining_step, "BertForPreTraining")


def pretraining_step(name, layout):
    model = tiny(name, "bert", layout)
    return backward(model, batch_for(name) | {"next_sentence_label": torch.arange(7) % 2}), gradients(model)


def auxiliary_losses(name, layout):
    model, batch = tiny(name, "mixtral", layout, router_aux_loss_coef=0.5), batch_for(name)
    outputs = [output for output in (model(**batch) if layout else [model(**batch)]) if not output.loss.backward()]
    with torch.no_grad():
        evaluated = model.eval()(**batch)
    return [
        sum(output[key].detach() for output in run) for run in (outputs, [evaluated]) for key in ("loss", "aux_loss")
    ]


def test_stages_report_the_auxiliary_loss_of_the_whole_batch(ranks):
    check(ranks, Layout(1, 2), auxiliary_losses, "MixtralForCausalLM")


def step_under_zero_2(name, layout):
    model, batch = tiny(name, "mixtral", layout, router_aux_loss_coef=0.5), batch_for(name)
    if layout:
        engine = deepspeed_engine(model, Recipe("zero2"))
        for _ in range(ACCUMULATED):
            oslo.forward_backward(engine, **batch)
            engine.step()
    else:
        backward(model, batch)
        torch.nn.utils.clip_grad_norm_(model.parameters(), Recipe.clip)
        sgd(model.parameters()).step()
    return weights(model)


@pytest.mark.parametrize("layout", [Layout(2, 2), Layout(1, 2, 2)], ids=str)
def test_experts_and_their_auxiliary_loss_train_under_deepspeed(ranks, layout):
    check(ranks, layout, step_under_zero_2, "MixtralForCausalLM")


def with_an_idle_rank(name, layout):
    """Equal router logits send every token to the same expert."""
    model = tiny(name, "mixtral", layout, num_experts_per_tok=1, _experts_implementation="eager")
    for block in model.model.layers:
        block.mlp.gate.weight.detach().zero_()
    return backward(model, batch_for(name)), gradients(model)


def test_a_rank_whose_experts_get_no_token_keeps_in_step(ranks):
    check(ranks, Layout(2, 1), with_an_idle_rank, "MixtralForCausalLM")


def replicated_gradients(name, key, dropouts):
    config = shrink(default_config(key), blocks=2)
    config.update(dict.fromkeys(dropouts, 0.3))
    model = oslo.parallelize(getattr(transformers, name)(config), **Layout(3, 1).arguments).train()
    backward(model, batch_for(name))
    return {name: grad for name, (shard, grad) in gradients(model).values.items() if shard.tensor.ranges is None}


@pytest.mark.parametrize(
    ("name", "key", "dropouts"),
    [
        (
            "BartForConditionalGeneration",
            "bart (encoder-decoder)",
            ["dropout", "attention_dropout", "activation_dropout"],
        ),
        ("T5ForConditionalGeneration", "t5 (encoder-decoder)", ["dropout_rate"]),
        ("BertLMHeadModel", "bert", ["hidden_dropout_prob", "attention_probs_dropout_prob"]),
    ],
)
def test_dropout_on_uneven_shards_keeps_replicated_weights_identical(ranks, name, key, dropouts):
    first, *others = ranks.run(3, replicated_gradients, name, key, dropouts)
    torch.testing.assert_close(others, [first] * 2, rtol=0, atol=0)
