"""Both saved forms of a trained model, and a run of the trainer that is resumed at another layout."""

import torch
import transformers

import oslo
from tests.gpu.support import MARKS, TOLERANCE, cases, check_training, run
from tests.support.compare import assert_same, weights
from tests.support.engines import Recipe
from tests.support.models import Layout
from tests.training import test_resume

pytestmark = MARKS
TENSOR, STAGES = Layout(2, 1), Layout(1, 2)


def reloaded(folder, layout):
    return weights(oslo.GPT2LMHeadModel.from_pretrained_with_parallel(folder, **layout.arguments))


@cases((Layout(2, 2), Recipe("plain")), (Layout(1, 1, 2), Recipe("fsdp")), (Layout(1, 1, 2), Recipe("zero3")))
def test_both_saved_forms_hold_the_trained_weights(ranks, tmp_path, layout, recipe):
    expected = check_training(ranks, recipe, layout, tmp_path)
    assert_same([weights(transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "merged"))], expected, TOLERANCE)
    for form, other in (("split", STAGES), ("merged", TENSOR)):
        assert_same(run(ranks, other, reloaded, tmp_path / form, other, is_fused=False), expected, TOLERANCE)


def trained(layout, folder, resume=None):
    """Each step's loss, which only the first rank keeps."""
    options = {"keep_checkpoints": 4, "async_save": True, "precision": "fp32"}
    return test_resume.run(layout, folder, resume=resume, **options)[1]


def test_a_run_that_saves_in_the_background_resumes_at_another_layout(ranks, tmp_path):
    whole = run(ranks, TENSOR, trained, TENSOR, tmp_path / "whole")[0]
    resumed = run(ranks, STAGES, trained, STAGES, tmp_path / "rest", tmp_path / "whole/checkpoint-4")[0]
    assert_same([torch.tensor(resumed)], torch.tensor(whole), TOLERANCE)
    assert_same([test_resume.final(tmp_path / "rest")], test_resume.final(tmp_path / "whole"), TOLERANCE)
