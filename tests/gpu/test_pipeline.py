"""Each pipeline schedule. The first case is also the first use of the kernels, whose self-check could block it."""

import pytest

from tests.gpu.support import LLAMA, MARKS, TOLERANCE, cases, check_mixed_precision, check_training, run
from tests.gpu.test_tensor import generated
from tests.support import models
from tests.support.compare import assert_same, backward, gradients
from tests.support.engines import Recipe
from tests.support.models import Layout

pytestmark = MARKS
STAGES, INTERLEAVED, ZERO_BUBBLE = (Layout(1, 2, schedule=name) for name in ("1f1b", "interleaved", "zero_bubble"))


@cases(
    (ZERO_BUBBLE, Recipe("plain")),
    (INTERLEAVED, Recipe("plain")),
    (STAGES, Recipe("plain")),
    (STAGES, Recipe("plain", LLAMA, fused=False)),
    (INTERLEAVED, Recipe("plain", LLAMA, checkpointing="non-reentrant")),
    (Layout(1, 4), Recipe("plain", LLAMA)),
    (Layout(2, 2), Recipe("plain")),
    (Layout(2, 2, schedule="zero_bubble", sequence=True), Recipe("plain", LLAMA)),
)
def test_training_gives_the_reference_weights(ranks, layout, recipe):
    check_training(ranks, recipe, layout)


@cases((STAGES, Recipe("plain", LLAMA, autocast=True)), (ZERO_BUBBLE, Recipe("plain", autocast=True)))
def test_training_under_autocast_stays_near_fp32(ranks, layout, recipe):
    check_mixed_precision(ranks, recipe, layout)


def in_the_users_loop(layout):
    model = models.sharded(LLAMA, layout, layout is not None).train()
    return backward(model, models.labelled(LLAMA)), gradients(model)


def test_a_loop_over_the_micro_batches_gives_the_reference_gradients(ranks):
    assert_same(run(ranks, STAGES, in_the_users_loop, STAGES), in_the_users_loop(None), TOLERANCE)


@pytest.mark.parametrize("layout", [STAGES, Layout(2, 2)], ids=str)
def test_generation_gives_the_reference_tokens(ranks, layout):
    assert_same(run(ranks, layout, generated, layout, {}), generated(None, {}))
