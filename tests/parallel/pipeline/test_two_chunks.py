"""The interleaved and zero-bubble schedules."""

from unittest import mock

import pytest
import torch

import oslo
from oslo.kernels import postponed
from oslo.parallel.pipeline.orders import WEIGHT_GRADIENT, Pass, plan
from oslo.parallel.pipeline.runner import Runner
from tests.support import models
from tests.support.compare import check, error_from, gradients
from tests.support.models import LANGUAGE_MODELS, Layout

NAME = "GPT2LMHeadModel"
schedules = pytest.mark.parametrize("schedule", ["interleaved", "zero_bubble"])


def train_then_evaluate(name, layout, fused=False, rows=7, frozen=(), unlabelled=(), **options):
    model = models.sharded(name, layout, fused, **options).train()
    for key, parameter in model.named_parameters():
        parameter.requires_grad_(not any(part in key for part in frozen))
    losses = []
    for length in (8, 5, 11):
        batch = models.labelled(name, rows, length)
        for row in unlabelled:
            batch["labels"][row] = -100
        if layout:
            losses.append(oslo.forward_backward(model, loss_weight=0.5, **batch))
        else:
            losses.append(model(**batch).loss)
            (0.5 * losses[-1]).backward()
    with torch.no_grad():
        evaluated = model.eval()(**batch).loss
    return [loss.detach() for loss in losses], gradients(model), evaluated


@schedules
@pytest.mark.parametrize("fused", [False, True], ids=["unfused", "fused"])
@pytest.mark.parametrize("name", [*LANGUAGE_MODELS, "GPT2ForQuestionAnswering", "LlamaForSequenceClassification"])
def test_losses_and_accumulated_gradients_match_transformers(ranks, name, schedule, fused):
    check(ranks, Layout(1, 2, schedule=schedule), train_then_evaluate, name, fused=fused)


@pytest.mark.sampled(every=3)
@schedules
@pytest.mark.parametrize(
    "case",
    [
        {"rows": 1},
        {"micro_batch_size": 1},
        {"unlabelled": (3, 4, 5)},
        {"pipeline_split": [1, 1, 2, 1, 1, 1]},
        {"frozen": ("wte", "wpe", "h.0.", "h.1.", "h.3.", "h.4.")},
        {"tie_word_embeddings": False},
    ],
    ids=str,
)
def test_awkward_steps_on_three_stages_match(ranks, schedule, case):
    check(ranks, Layout(1, 3, schedule=schedule), train_then_evaluate, NAME, n_layer=7, **case)


def blocks_held(layout):
    blocks = models.sharded(NAME, layout).transformer.h
    return [index for index, block in enumerate(blocks) if list(block.parameters())]


def test_each_rank_holds_two_chunks(ranks):
    assert ranks.run(2, blocks_held, Layout(1, 2, schedule="interleaved")) == [[0, 2], [1, 3]]
    assert ranks.run(2, blocks_held, Layout(1, 2, schedule="zero_bubble")) == [[0, 3], [1, 2]]


def postponed_jobs(fused):
    """How many weight gradients each input-gradient pass leaves for later."""
    model, counts = models.sharded(NAME, Layout(1, 2, schedule="zero_bubble"), fused, 1).train(), []
    backward = Runner._backward

    def counted(run, step, gradients):
        backward(run, step, gradients)
        counts.append(len(run._postponed.get((step.chunk, step.micro_batch), ())))

    with mock.patch.object(Runner, "_backward", counted):
        oslo.forward_backward(model, **models.labelled(NAME))
    assert postponed._queue is None
    return [count for count in counts if count]


@pytest.mark.parametrize("fused", [False, True], ids=["unfused", "fused"])
def test_zero_bubble_leaves_each_blocks_four_weight_gradients_to_a_pass_of_their_own(ranks, fused):
    for counts, steps in zip(ranks.run(2, postponed_jobs, fused), plan("zero_bubble", 2, 7), strict=True):
        passes = [step for step in steps if isinstance(step, Pass) and step.kind == WEIGHT_GRADIENT]
        assert passes and len(counts) == len(passes) and min(counts) >= 4


def direct_call(layout):
    return error_from(models.sharded(NAME, layout).train(), **models.labelled(NAME))


@schedules
def test_a_direct_training_call_points_to_forward_backward(ranks, schedule):
    errors = ranks.run(2, direct_call, Layout(1, 2, schedule=schedule))
    assert all("Train with oslo.forward_backward" in error for error in errors), errors
