"""Nothing is sharded or fused on trust: a type that failed the sweep is refused."""

import re
import warnings
from pathlib import Path
from unittest import mock

import pytest

import oslo
from oslo import families
from oslo.families import verified
from oslo.families.shrink import shrink
from oslo.modeling.layout import Layout
from oslo.verification.defaults import default_config
from oslo.verification.models_page import page
from oslo.verification.sweep import OTHER_TYPES

ROOT = Path(__file__).parents[2]


def tiny(key, **overrides):
    config = shrink(default_config(key))
    config.update(overrides)
    return oslo.AutoModelForCausalLM.from_config(config)


def test_a_verified_type_is_taken_in_silence():
    with warnings.catch_warnings(action="error"):
        Layout(2, 2).check_model(tiny("qwen3").fuse())


def test_a_type_that_failed_is_refused_with_its_reason_until_it_is_registered():
    model, reason = tiny("cpmant"), verified.results()["cpmant"]["refused"]["pipeline"]
    with pytest.raises(ValueError, match=f"cpmant cannot be split into pipeline stages: {reason}.*oslo check"):
        Layout(1, 2).check_model(model)
    with mock.patch.dict(families.registered):
        oslo.register_family(oslo.Family(("cpmant",)))
        Layout(1, 2).check_model(model)


@pytest.mark.parametrize(
    ("key", "overrides", "message"),
    [("opt", {"layerdrop": 0.1}, "layerdrop"), ("gpt2", {"add_cross_attention": True}, "cross-attention")],
)
def test_stages_refuse_what_they_cannot_carry(key, overrides, message):
    with pytest.raises(ValueError, match=f"Pipeline stages do not work with {message}"):
        Layout(1, 2).check_model(tiny(key, **overrides))


def test_a_config_that_a_description_rules_out_is_refused():
    with pytest.raises(ValueError, match="Pass slow_but_exact=False"):
        Layout(2, 1).check_model(tiny("bloom", slow_but_exact=True, pretraining_tp=2))


@pytest.mark.parametrize("family", ["llama", oslo.Family("llama")])
def test_register_family_names_a_wrong_argument(family):
    with pytest.raises((TypeError, ValueError), match=r"oslo\.Family, not str|must be a tuple of names"):
        oslo.register_family(family)


def test_the_models_page_is_the_one_that_the_results_give():
    assert (ROOT / "docs/models.md").read_text() == page(
        verified.results(), OTHER_TYPES, verified.versions()["transformers"]
    )


def test_the_passes_name_no_model():
    names = {key.split()[0] for key in verified.results()} - {"beam", "git", "opt"}  # those are words too
    for folder in ("parallel/tensor", "parallel/pipeline", "fusion"):
        files = list((ROOT / "oslo" / folder).glob("*.py"))
        assert files, folder
        for file in files:
            assert not names & set(re.findall(r"\w+", file.read_text().lower())), file
