"""The micro-batch iterator: awkward batches, and callers who misuse it."""

import pytest
import torch

from tests.support import models
from tests.support.compare import assert_same, backward, check, error_from, gradients
from tests.support.models import Layout

NAME = "GPT2LMHeadModel"
STAGES = Layout(1, 3)


def one_step(name, layout, rows=7, unlabelled=(), frozen=(), training=True, micro_batch_size=3):
    model = models.sharded(name, layout).train(training)
    if layout:
        model.set_micro_batch_size(micro_batch_size)
    for key, parameter in model.named_parameters():
        parameter.requires_grad_(not any(part in key for part in frozen))
    batch = models.labelled(name, rows)
    batch["labels"][list(unlabelled)] = -100
    return backward(model, batch), gradients(model)


@pytest.mark.parametrize(
    "case",
    [
        {"rows": 1},
        {"micro_batch_size": 1},
        {"micro_batch_size": 100},
        {"unlabelled": (3, 4, 5)},
        {"unlabelled": (6,)},
        {"frozen": ("wte",)},
        {"frozen": ("wte", "wpe", "h.0", "h.1", "h.2")},
        {"frozen": ("wte", "h.1", "h.2", "h.3", "ln_f")},
        {"training": False},
    ],
    ids=str,
)
def test_awkward_steps_match_transformers(ranks, case):
    check(ranks, STAGES, one_step, NAME, **case)


def under_autocast(name, layout):
    model = models.sharded(name, layout, micro_batch_size=7).train()
    with torch.autocast("cpu", torch.bfloat16):
        result = model(**models.labelled(name), **({"output_logits": True} if layout else {}))
    (output,) = [output for output in (result if layout else [result]) if output.loss.backward() is None]
    return output.logits.detach()


def test_micro_batches_run_under_the_autocast_of_the_call(ranks):
    check(ranks, STAGES, under_autocast, NAME)


def skip_backward(model, batch):
    for _ in model(**batch):
        pass


def leave_the_loop(model, batch):
    for output in model(**batch):
        output.loss.backward()
        break
    model(**batch)


def drop_the_iterator(model, batch):
    model(**batch)
    model(**batch)


def ask_for_the_loss(model, batch):
    return model(**batch).loss


def call_a_part(model, batch):
    model.transformer(batch["input_ids"])


def recover_from(mistake):
    model = models.sharded(NAME, STAGES).train()
    error = error_from(mistake, model, models.labelled(NAME))
    model.zero_grad()
    return error, (backward(model, models.labelled(NAME)), gradients(model))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (skip_backward, "backward was not called"),
        (leave_the_loop, "did not run to its end"),
        (drop_the_iterator, "did not run to its end"),
        (ask_for_the_loss, "for micro_output in model(**batch):"),
        (call_a_part, "Call the model itself"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_mistake_is_named_on_every_rank_and_the_next_step_is_right(ranks, mistake, message):
    errors, steps = zip(*ranks.run(3, recover_from, mistake), strict=True)
    assert all(message in error for error in errors), errors
    assert_same(steps, one_step(NAME, None))
