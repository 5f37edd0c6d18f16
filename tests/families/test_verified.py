"""Nothing is sharded or fused on trust: a config whose switches failed the sweep is refused."""

import os
import re
import warnings
from pathlib import Path
from unittest import mock

import pytest

import oslo
from oslo import families
from oslo.compat.transformers_private import build_on_meta
from oslo.distributed.layout import Layout
from oslo.families import verified
from oslo.families.shrink import shrink
from oslo.modeling.passes import check_layout
from oslo.verification.check import class_for
from oslo.verification.defaults import VARIANTS, default_config
from oslo.verification.models_page import page
from oslo.verification.sweep import OTHER_TYPES

ROOT = Path(__file__).parents[2]


def tiny(key, **overrides):
    config = shrink(default_config(key))
    config.update(overrides)
    return oslo.AutoModelForCausalLM.from_config(config)


def test_a_verified_type_is_taken_in_silence():
    with warnings.catch_warnings(action="error"):
        check_layout(tiny("qwen3").fuse(), Layout(2, 2))


def as_swept(key, **switches):
    config = default_config(key, **switches)
    return build_on_meta(class_for(config), config)


@pytest.mark.parametrize("skip", ["0", "1"])
def test_switches_that_failed_are_refused_with_their_reason_until_the_type_is_registered(skip):
    model, reason = as_swept("gpt2"), "its loss would differ"
    failed = mock.patch.dict(verified.results()["gpt2"]["refused"], pipeline=reason)
    with failed, mock.patch.dict(os.environ, OSLO_SKIP_CHECK=skip), mock.patch.dict(families.registered):
        with pytest.raises(ValueError, match=f"gpt2 cannot be split into pipeline stages: {reason}.*oslo check"):
            check_layout(model, Layout(1, 2))
        oslo.register_family(oslo.Family(("gpt2",)))
        check_layout(model, Layout(1, 2))


def test_a_result_holds_for_its_own_switches_alone():
    def kind(key, feature, **switches):
        return verified.recorded(default_config(key, **switches), feature).kind

    alibi = VARIANTS["falcon"]["ALiBi"]
    assert kind("falcon", "context") == "yes" and kind("falcon", "context", other=True) == "unknown"
    assert kind("falcon", "context", **alibi) == "no" and kind("falcon", "context", other=True, **alibi) == "unknown"
    assert kind("wav2vec2", "tensor") == "unknown"
    with mock.patch.dict(verified.versions(), transformers="5.0.0"):
        assert kind("falcon", "context", **alibi) == "no" and kind("falcon", "context") == "unknown"


def test_stages_refuse_blocks_that_are_skipped_at_random():
    with pytest.raises(ValueError, match="Pipeline stages do not work with layerdrop"):
        check_layout(tiny("opt", layerdrop=0.1), Layout(1, 2))


def test_a_config_that_a_description_rules_out_is_refused():
    with pytest.raises(ValueError, match="Pass slow_but_exact=False"):
        check_layout(tiny("bloom", slow_but_exact=True, pretraining_tp=2), Layout(2, 1))


@pytest.mark.parametrize("family", ["llama", oslo.Family("llama")])
def test_register_family_names_a_wrong_argument(family):
    with pytest.raises((TypeError, ValueError), match=r"oslo\.Family, not str|must be a tuple of names"):
        oslo.register_family(family)


def test_the_models_page_is_the_one_that_the_results_give():
    assert (ROOT / "docs/models.md").read_text() == page(
        verified.published(),
        verified.results(),
        verified.image_results(),
        OTHER_TYPES,
        verified.versions()["transformers"],
    )


def test_the_passes_name_no_model():
    names = {key.split()[0] for key in verified.results()} - {"beam", "git", "opt"}  # those are words too
    for folder in ("parallel/tensor", "parallel/pipeline", "fusion"):
        files = list((ROOT / "oslo" / folder).glob("*.py"))
        assert files, folder
        for file in files:
            assert not names & set(re.findall(r"\w+", file.read_text().lower())), file
