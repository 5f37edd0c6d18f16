"""`verified.json` is what a fresh sweep finds."""

import pytest
import transformers

from oslo.families import verified
from oslo.verification.sweep import EVERY_TYPE, verdict
from oslo.verification.variants import VARIANTS
from tests.support.tiers import slow_except


@pytest.mark.parametrize("key", slow_except(["jamba"], EVERY_TYPE))
def test_the_sweep_finds_what_is_recorded(ranks, key):
    assert verdict(key, ranks.pool(2)) == verified.results()[key]


def test_the_record_is_of_the_installed_release_and_of_each_type_and_variant():
    assert verified.versions()["transformers"] == transformers.__version__, "Run `make sweep`."
    recorded = {key: list(entry.get("variants", ())) for key, entry in verified.results().items()}
    assert recorded == {key: list(VARIANTS.get(key, ())) for key in EVERY_TYPE}
