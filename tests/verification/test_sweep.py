"""`verified.json` is what a fresh sweep finds."""

import pytest
import transformers

from oslo.families import verified
from oslo.verification.check import Subject, class_for
from oslo.verification.defaults import VARIANTS, default_config
from oslo.verification.family_runs import published_verdict
from oslo.verification.published import CHECKPOINTS, FAMILIES
from oslo.verification.sweep import EVERY_TYPE, IMAGE_TYPES, image_verdict, verdict
from tests.support.tiers import slow_except


@pytest.mark.parametrize("key", slow_except(["jamba"], EVERY_TYPE))
def test_the_sweep_finds_what_is_recorded(ranks, key):
    assert verdict(key, ranks.pool(2)) == verified.results()[key]


@pytest.mark.slow
@pytest.mark.parametrize("model_type", IMAGE_TYPES)
def test_so_it_does_with_images(ranks, model_type):
    assert image_verdict(model_type, ranks.pool(2)) == verified.image_results()[model_type]


@pytest.mark.slow
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_and_for_published_checkpoints(ranks, name):
    assert published_verdict(name, ranks.pool(2)) == verified.published()[name]


def test_the_record_is_of_the_installed_release_and_of_each_type_and_variant():
    assert verified.versions()["transformers"] == transformers.__version__, "Run `make sweep`."
    recorded = {key: list(entry.get("variants", ())) for key, entry in verified.results().items()}
    assert recorded == {key: list(VARIANTS.get(key, ())) for key in EVERY_TYPE}
    assert set(verified.image_results()) == set(IMAGE_TYPES)
    assert set(verified.published()) == set(CHECKPOINTS) and len(FAMILIES) == 12


def test_a_published_config_skips_the_check_even_with_the_fields_that_other_libraries_read():
    config = CHECKPOINTS["Qwen/Qwen3.5-27B"].config()
    config.text_config.update({"attn_output_gate": True, "mlp_only_layers": [], "full_attention_interval": 4})
    assert verified.recorded(config, "tensor")
    config.vision_config.hidden_act = "relu"
    assert verified.recorded(config, "tensor").kind == "unknown"


def test_a_language_models_result_says_nothing_of_the_class_with_a_tower():
    whole = default_config("qwen3_5" + verified.IMAGE_TEXT)
    assert verified.recorded(whole.text_config, "context")
    assert verified.recorded(whole, "tensor") and verified.recorded(whole, "context").kind == "unknown"


def test_stages_agree_on_an_output_that_logits_to_keep_cuts(ranks):
    """Moshi returns the hidden states that its head got."""
    config = default_config("moshi")
    with Subject.of(class_for(config), config) as subject:
        (comparison,) = subject.compare(ranks.pool(2), (False,), saves=False, pipeline_parallel_size=2)
    assert not comparison.faults


@pytest.mark.slow
@pytest.mark.parametrize(("by_head", "whole"), [(True, set()), (False, {"Qwen3NextGatedDeltaNet"})])
def test_a_mixer_that_is_split_by_layers_is_not_taken_for_one_split_by_head(ranks, by_head, whole):
    config = default_config("qwen3_next")
    layout = {"tensor_parallel_size": 2, "split_recurrent_layers": by_head}
    with Subject.of(class_for(config), config) as subject:
        (comparison,) = subject.compare(ranks.pool(2), (False,), saves=False, **layout)
    assert comparison.whole_mixers == whole
