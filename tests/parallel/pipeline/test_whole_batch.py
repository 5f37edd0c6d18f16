"""A micro-batch sees what the whole batch would."""

import pytest
import torch
import torch.nn.functional as F
import transformers

import oslo
from oslo.runtime.batch import split
from tests.support import models
from tests.support.compare import assert_same, backward, check, gradients
from tests.support.models import Layout

NAME = "LlamaForCausalLM"
STAGES = Layout(1, 2)
SCHEDULES = [STAGES, Layout(2, 2, schedule="zero_bubble")]


def step(model, layout, batch, loss_fn=None, **options):
    if layout:
        return oslo.forward_backward(model.train(), **batch, loss_fn=loss_fn, **options), gradients(model)
    output = model.train()(**batch)
    loss = loss_fn(output.logits, batch["labels"]) if loss_fn else output.loss
    loss.backward()
    return loss.detach(), gradients(model)


def without_targets(name, layout, fused=False):
    batch = models.labelled(name)
    batch["labels"].fill_(-100)
    loss, found = step(models.sharded(name, layout, fused), layout, batch)
    return bool(loss.isnan()), found


@pytest.mark.parametrize(
    ("name", "layout", "fused"),
    [
        (NAME, STAGES, False),
        (NAME, SCHEDULES[1], True),
        ("GPT2LMHeadModel", STAGES, True),
        ("LlamaForTokenClassification", STAGES, False),
    ],
    ids=str,
)
def test_a_batch_without_targets_has_the_references_nan_loss_and_zero_gradients(ranks, name, layout, fused):
    check(ranks, layout, without_targets, name, fused=fused)


def token_losses(logits, labels):
    """(rows, length - 1), and which of them count."""
    return F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none"), labels[:, 1:] != -100


def masked_mean(logits, labels):
    losses, counts = token_losses(logits, labels)
    return ((losses + logits[:, :-1].logsumexp(-1)) * counts).sum() / counts.sum()


def over_pairs(logits, labels):
    rows = token_losses(logits, labels)[0].sum(1)
    return -F.logsigmoid(0.1 * (rows[1::2] - rows[::2])).mean()


def own_loss(name, layout, loss_fn, mean_over, unlabelled=()):
    batch = models.labelled(name, rows=6, side="right")
    batch["labels"][list(unlabelled)] = -100
    return step(models.sharded(name, layout, micro_batch_size=4), layout, batch, loss_fn, mean_over=mean_over)


@pytest.mark.parametrize("layout", SCHEDULES, ids=str)
def test_a_mean_over_pairs_of_rows_is_weighted_by_rows(ranks, layout):
    check(ranks, layout, own_loss, NAME, over_pairs, "rows")


def test_a_micro_batch_without_targets_gives_a_masked_mean_no_nan_gradient(ranks):
    check(ranks, STAGES, own_loss, NAME, masked_mean, "tokens", unlabelled=(4, 5))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"mean_over": "rows"}, "none was given"), ({"mean_over": "row", "loss_fn": over_pairs}, "not 'row'")],
)
def test_a_wrong_mean_over_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        oslo.forward_backward(models.drop_in(NAME), **models.labelled(NAME), **options)


_FACTORS = {"short_factor": [1.0, 1.1, 1.2], "long_factor": [2.0, 4.0, 8.0], "original_max_position_embeddings": 16}
ROPES = {
    "Phi3": {"rope_type": "longrope", **_FACTORS},
    "Phimoe": {"rope_type": "longrope", "short_mscale": 1.0, "long_mscale": 1.3, **_FACTORS},
    "Llama": {"rope_type": "dynamic", "factor": 4.0},
}


def with_one_far_row(family, layout):
    sizes = models.CONFIGS["llama"] | {
        "intermediate_size": 40,
        "vocab_size": 101,
        "pad_token_id": 0,
        "original_max_position_embeddings": 16,
    }
    config = getattr(transformers, f"{family}Config")(**sizes, rope_parameters={"rope_theta": 100.0, **ROPES[family]})
    model = models.randomized(getattr(transformers, f"{family}ForCausalLM")(config))
    if layout:
        oslo.parallelize(model, micro_batch_size=2, **layout.arguments)
    batch = models.labelled(NAME, side="right") | {"position_ids": torch.arange(9).repeat(7, 1)}
    batch["position_ids"][4] += 40
    loss = oslo.forward_backward(model.eval(), **batch) if layout else backward(model.eval(), batch)
    trained = loss, gradients(model)
    with torch.no_grad():
        return trained, model.eval()(**models.rows_of(batch, slice(2))).loss


@pytest.mark.parametrize(
    ("family", "layout"), [*((family, STAGES) for family in ROPES), ("Phi3", SCHEDULES[1])], ids=str
)
def test_rope_takes_its_frequencies_from_the_whole_batch_and_forgets_them(ranks, family, layout):
    check(ranks, layout, with_one_far_row, family)


def test_only_what_has_an_entry_for_each_row_is_cut():
    ids, shared = torch.arange(9).view(3, 3), torch.arange(3)
    first, _ = split({"input_ids": ids, "position_ids": ids.expand(3, 3, 3), "cache_position": shared}, 2)
    assert_same([first], {"input_ids": ids[:2], "position_ids": ids[:2].expand(3, 2, 3), "cache_position": shared})
    assert split({"input_ids": ids, "position_ids": shared}, 2)[1]["position_ids"] is shared
