"""A mistake that one stage notices raises on all, and the next step is right."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel

import oslo
from tests.support import models
from tests.support.compare import assert_same, backward, check, error_from, gradients
from tests.support.models import Layout

NAME = "GPT2LMHeadModel"


def train(model, **changes):
    oslo.forward_backward(model, **models.labelled(NAME) | changes)


def failing_on_call(number):
    calls = []

    def fail(*_):
        calls.append(None)
        if len(calls) == number:
            raise KeyError("planted")

    return fail


def in_the_loss(model):
    train(model, loss_fn=lambda logits, labels: F.cross_entropy(logits, labels))


def in_the_last_micro_batchs_loss(model):
    fail = failing_on_call(3)
    train(model, loss_fn=lambda logits, labels: fail() or logits.mean(), mean_over="rows")


def a_loss_for_each_row(model):
    train(model, loss_fn=lambda logits, labels: logits.mean((1, 2)))


def float_labels(model):
    train(model, labels=models.labelled(NAME)["labels"].float())


def a_far_position_in_the_last_row(model):
    train(model, position_ids=torch.arange(9) + 30 * (torch.arange(7)[:, None] == 6))


def a_mask_of_another_length(model):
    train(model, attention_mask=torch.zeros(7, 1, 9, 5))


def hooked(model, block, number):
    """On the stage that has the block."""
    target = getattr(model.transformer.h[block], "ln_1", torch.nn.Identity())
    return target.register_forward_hook(failing_on_call(number))


def in_the_first_block(model):
    with hooked(model, 0, 2):
        train(model)


def in_a_middle_block(model):
    with hooked(model, 3, 1):
        train(model)


def in_a_backward_pass(model):
    target = getattr(model.transformer.h[0], "ln_1", torch.nn.Identity())
    with target.register_full_backward_hook(failing_on_call(3)):
        train(model)


def in_evaluation(model):
    with hooked(model, 3, 1), torch.no_grad():
        model(**models.labelled(NAME))


def in_generation(model):
    with hooked(model, 0, 2):
        model.eval().generate(**models.tokens(side="left"), max_new_tokens=3)


MISTAKES = {
    in_the_loss: "Expected target size",
    in_the_last_micro_batchs_loss: "planted",
    a_loss_for_each_row: "must return a tensor with one element",
    float_labels: "Labels must be integers",
    a_far_position_in_the_last_row: "index out of range",
    a_mask_of_another_length: "size of tensor",
    in_the_first_block: "planted",
    in_a_middle_block: "planted",
    in_a_backward_pass: "planted",
    in_evaluation: "planted",
    in_generation: "planted",
}
LAYOUTS = [Layout(1, 3), Layout(2, 2), Layout(1, 2, schedule="interleaved"), Layout(1, 3, schedule="zero_bubble")]


def reference():
    model = models.plain(NAME, n_layer=6).train()
    return backward(model, models.labelled(NAME)), gradients(model)


def recover_from(mistake, layout):
    model = models.sharded(NAME, layout, n_layer=6).train()
    error = error_from(mistake, model)
    model.train().zero_grad()
    return error, (oslo.forward_backward(model, **models.labelled(NAME)), gradients(model))


@pytest.mark.parametrize(
    ("mistake", "layout"),
    [
        pytest.param(mistake, layout, marks=[pytest.mark.slow] * ((row + column) % 2))
        for row, mistake in enumerate(MISTAKES)
        for column, layout in enumerate(LAYOUTS)
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_every_rank_gets_the_error(ranks, mistake, layout):
    errors, steps = zip(*ranks.run(layout.size, recover_from, mistake, layout), strict=True)
    assert all(MISTAKES[mistake] in error for error in errors), errors
    assert_same(steps, reference())


def under_ddp():
    model = models.sharded(NAME, Layout(1, 2, 2)).train()
    return error_from(in_the_loss, DistributedDataParallel(model, process_group=model.mpu.get_data_parallel_group()))


def test_so_does_every_replica(ranks):
    assert all(MISTAKES[in_the_loss] in error for error in ranks.run(4, under_ddp))


def leave_on_the_last_stage():
    model = models.sharded(NAME, Layout(1, 2), n_layer=6).train()

    def loop():
        for output in model(**models.labelled(NAME)):
            if model.mpu.is_pipeline_last_stage():
                raise KeyError("planted")
            output.loss.backward()

    error = error_from(loop)
    model.zero_grad()
    return error, (backward(model, models.labelled(NAME)), gradients(model))


def test_a_loop_that_raises_on_one_stage_raises_on_the_other(ranks):
    errors, steps = zip(*ranks.run(2, leave_on_the_last_stage), strict=True)
    assert "was left on this stage" in errors[0] and "planted" in errors[1]
    assert_same(steps, reference())


def without_a_pad_token():
    name = "GPT2ForSequenceClassification"
    model = models.sharded(name, Layout(1, 2), pad_token_id=None).train()
    return error_from(oslo.forward_backward, model, **models.labelled(name, rows=2))


def test_a_mistake_after_the_blocks_raises_on_all(ranks):
    assert all("padding token" in error for error in ranks.run(2, without_a_pad_token))


def with_early_exit(name, layout, blocks):
    model, prompt = models.sharded(name, layout, pipeline_split=[2, 2]).eval(), models.tokens(rows=1)
    return model.generate(**prompt, max_new_tokens=5, do_sample=False, assistant_early_exit=blocks)


@pytest.mark.parametrize("blocks", [1, 2])
def test_an_early_exit_before_the_last_stage_is_refused(ranks, blocks):
    errors = ranks.run(2, error_from, with_early_exit, "LlamaForCausalLM", Layout(1, 2), blocks)
    assert all("stops before the stage that has the head" in error for error in errors), errors


def test_one_within_it_gives_the_reference_tokens(ranks):
    check(ranks, Layout(1, 2), with_early_exit, "LlamaForCausalLM", 3)


def with_fewer_blocks(blocks):
    model = models.sharded("LlamaForCausalLM", Layout(1, 2), pipeline_split=[2, 2])
    with mock.patch.object(model.config, "num_hidden_layers", blocks):
        return error_from(model, **models.tokens()), error_from(train, model.train())


@pytest.mark.parametrize("blocks", [1, 2])
def test_a_forward_that_skips_a_boundary_is_refused(ranks, blocks):
    errors = [error for pair in ranks.run(2, with_fewer_blocks, blocks) for error in pair]
    assert all("skipped block" in error for error in errors), errors
