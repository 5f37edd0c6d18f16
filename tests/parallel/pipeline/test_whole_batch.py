"""A micro-batch sees what the whole batch would."""

import pytest
import torch
import torch.nn.functional as F
import transformers

import oslo
from oslo.runtime.batch import split
from tests.support import models
from tests.support.compare import Slices, assert_same, backward, check, gradients
from tests.support.models import Layout

NAME = "LlamaForCausalLM"
STAGES = Layout(1, 2)
SCHEDULES = [STAGES, Layout(2, 2, schedule="zero_bubble")]


def step(model, layout, batch, loss_fn=None, **options):
    if layout:
        return oslo.forward_backward(model.train(), **batch, loss_fn=loss_fn, **options), gradients(model)
    output = model.train()(**batch)
    loss = loss_fn(output.logits.clone(), batch["labels"]) if loss_fn else output.loss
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


def against_all_rows(logits, labels):
    """Each row's term depends on every other row."""
    logits /= 2
    return -(0.1 * token_losses(logits, labels)[0].sum(1)).log_softmax(0)[::2].mean()


@pytest.mark.parametrize("layout", [STAGES, Layout(1, 2, schedule="zero_bubble")], ids=str)
def test_without_mean_over_a_loss_fn_sees_the_whole_batch(ranks, layout):
    check(ranks, layout, own_loss_by_default, NAME)


def own_loss_by_default(name, layout):
    batch = models.labelled(name, rows=6, side="right")
    model = models.sharded(name, layout, micro_batch_size=4)
    found = step(model, layout, batch, against_all_rows)
    if layout == STAGES:  # a call of the model itself still returns a loop
        for output in model(**batch, loss_fn=against_all_rows):
            output.loss.backward()
    else:
        step(model, layout, batch, against_all_rows)
    return found, gradients(model)


def both_heads(name, layout):
    model, batch = models.sharded(name, layout).train(), models.labelled(name)
    if layout:
        return oslo.forward_backward(model, **batch), gradients(model)
    output = model(**batch)
    (loss := output.loss + output.mc_loss).backward()
    return loss.detach(), gradients(model)


@pytest.mark.parametrize("layout", [Layout(2, 1), STAGES, Layout(1, 2, schedule="interleaved")], ids=str)
def test_forward_backward_trains_both_heads(ranks, layout):
    check(ranks, layout, both_heads, "GPT2DoubleHeadsModel")


def test_a_loss_fn_cannot_stand_for_both():
    name = "GPT2DoubleHeadsModel"
    with pytest.raises(ValueError, match="Leave mc_labels out"):
        oslo.forward_backward(models.drop_in(name), **models.labelled(name), loss_fn=masked_mean)


def with_the_routers_loss(layout, replica=None):
    """The first replica has one micro-batch, and the second has two."""
    name = "Qwen3MoeForCausalLM"
    model = models.sharded(name, layout, micro_batch_size=1, fsdp={"fsdp": True}, output_router_logits=True)
    replica = model.mpu.get_data_parallel_rank() if layout else replica
    return step(model, layout, models.labelled(name, rows=1 + replica, seed=replica, side="right"))


def test_fsdp_replicas_with_unequal_rows_each_get_their_routers_loss(ranks):
    results = ranks.run(4, with_the_routers_loss, Layout(1, 2, 2))
    (first_loss, first), (second_loss, second) = (with_the_routers_loss(None, replica) for replica in range(2))
    assert_same([[loss for loss, _ in results]], [first_loss, second_loss] * 2)
    mean = {name: (None, (value + second.values[name][1]) / 2) for name, (_, value) in first.values.items()}
    assert_same([found for _, found in results], Slices(mean))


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
