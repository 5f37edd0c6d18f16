"""`verified.json` is what a fresh sweep finds."""

import pytest
import transformers

from oslo.families import verified
from oslo.verification.check import Subject, class_for
from oslo.verification.defaults import VARIANTS, default_config
from oslo.verification.sweep import EVERY_TYPE, verdict
from tests.support.tiers import slow_except


@pytest.mark.parametrize("key", slow_except(["jamba"], EVERY_TYPE))
def test_the_sweep_finds_what_is_recorded(ranks, key):
    assert verdict(key, ranks.pool(2)) == verified.results()[key]


def test_the_record_is_of_the_installed_release_and_of_each_type_and_variant():
    assert verified.versions()["transformers"] == transformers.__version__, "Run `make sweep`."
    recorded = {key: list(entry.get("variants", ())) for key, entry in verified.results().items()}
    assert recorded == {key: list(VARIANTS.get(key, ())) for key in EVERY_TYPE}


def test_stages_agree_on_an_output_that_logits_to_keep_cuts(ranks):
    """Moshi returns the hidden states that its head got."""
    config = default_config("moshi")
    with Subject.of(class_for(config), config) as subject:
        (comparison,) = subject.compare(ranks.pool(2), (False,), saves=False, pipeline_parallel_size=2)
    assert not comparison.faults
