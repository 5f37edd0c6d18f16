"""The benchmark of preparing and packing records runs and reports. Nothing here judges a time."""

import pytest

from tests.support import models
from tests.test_benchmarks import rows_from


@pytest.mark.slow
def test_oslo_prepares_trls_tokens_and_packing_leaves_less_padding(tmp_path):
    models.plain("LlamaForCausalLM", vocab_size=49152, num_hidden_layers=1).save_pretrained(tmp_path)
    options = "--model", tmp_path, "--chats", "200", "--length", "512", "--steps", "1", "--peers", "trl"
    rows = rows_from("records.py", tmp_path, *options)
    assert rows["trl"]["tokens"] == rows["oslo"]["tokens"] == rows["oslo, second run"]["tokens"]
    assert rows["packed"]["not padding"] > rows["padded"]["not padding"] and rows["packed"]["rows filled"] > 0.9
