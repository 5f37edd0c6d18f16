"""Tensor ranks, with and without sequence parallelism."""

import pytest

from tests.gpu.support import LLAMA, MARKS, cases, check_mixed_precision, check_training, run
from tests.support import models
from tests.support.compare import assert_same
from tests.support.engines import Recipe
from tests.support.models import Layout

pytestmark = MARKS
TENSOR, SEQUENCE = Layout(2, 1), Layout(2, 1, sequence=True)


@cases(
    (TENSOR, Recipe("plain", fused=False)),
    (TENSOR, Recipe("plain")),
    (TENSOR, Recipe("plain", LLAMA)),
    (SEQUENCE, Recipe("plain", fused=False)),
    (SEQUENCE, Recipe("plain", LLAMA, checkpointing="non-reentrant")),
)
def test_training_gives_the_reference_weights(ranks, layout, recipe):
    check_training(ranks, recipe, layout)


@cases((TENSOR, Recipe("plain", autocast=True)), (SEQUENCE, Recipe("plain", LLAMA, autocast=True)))
def test_training_under_autocast_stays_near_fp32(ranks, layout, recipe):
    check_mixed_precision(ranks, recipe, layout)


def generated(layout, options):
    model = models.sharded(LLAMA, layout, layout is not None).eval()
    return model.generate(**models.tokens(3, 6, side="left"), max_new_tokens=10, **options)


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}], ids=["greedy", "beams"])
def test_generation_gives_the_reference_tokens(ranks, options):
    assert_same(run(ranks, TENSOR, generated, TENSOR, options), generated(None, options))


def test_the_ranks_sample_the_same_tokens(ranks):
    first, second = run(ranks, TENSOR, generated, TENSOR, {"do_sample": True, "top_p": 0.9})
    assert first.tolist() == second.tolist() != generated(None, {}).tolist()
