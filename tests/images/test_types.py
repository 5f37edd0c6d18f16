"""Types that each bring images in a way of their own, one row to a micro-batch, against plain transformers."""

import pytest

import oslo
from oslo.families import tiny, tiny_images, verified
from oslo.modeling import trial
from oslo.modeling.mixin import drop_in
from oslo.verification.defaults import default_config
from tests.support.models import Layout

pytestmark = pytest.mark.slow

STAGES, CONTEXT = Layout(1, 2), Layout(1, 1, context=2)


def differences(model_type, layout):
    config = default_config(model_type + verified.IMAGE_TEXT)
    cls = tiny.image_text_class(config)
    model = tiny.random_model(drop_in(cls), tiny.tiny_config(cls, config))
    inputs = trial.Inputs(*tiny_images.batch_and_prompts(model))
    expected = trial.observe(model, tiny.CPU, inputs)
    model = oslo.parallelize(model, micro_batch_size=1, **layout.arguments)
    return trial.differences([trial.observe(model, tiny.CPU, inputs)], expected)


@pytest.mark.parametrize(
    ("model_type", "layout"),
    [
        ("hunyuan_vl", STAGES),  # its positions number the images across the rows
        ("llava_onevision", STAGES),
        ("minicpmv4_6", STAGES),
        ("llama4", STAGES),  # a whole causal model inside
        ("mllama", Layout(2, 1)),  # the tower's gradient comes through cross-attention
        ("gemma4_unified", CONTEXT),
        ("molmo2", CONTEXT),
    ],
    ids=str,
)
def test_the_loss_the_gradients_and_the_generated_tokens_match(ranks, model_type, layout):
    for found in ranks.run(layout.size, differences, model_type, layout):
        assert not trial.faults(found), found
