"""`oslo check`."""

import json
import re
import sys
from unittest import mock

import pytest
import transformers

from oslo import families
from oslo.cli import main

WRONG = """
import oslo

# Its layer is packed head by head.
attention = oslo.Attention("attention", oslo.Packed("query_key_value"), "dense")
oslo.register_family(oslo.Family(("gpt_neox",), attention=attention))
"""


def test_a_full_size_config_is_shrunk_and_passes(tmp_path, capsys):
    transformers.Qwen3Config(num_key_value_heads=8).save_pretrained(tmp_path)
    main(["check", str(tmp_path), "--tp", "3"])
    printed = capsys.readouterr().out
    assert "Qwen3ForCausalLM at tensor x pipeline = 3 x 1" in printed and "Passed" in printed
    assert re.search(r"gradients +\d\.\de-0[5-8] +\d\.\de-0[5-8]", printed)


def test_a_wrong_description_fails(tmp_path, monkeypatch):
    (tmp_path / "wrong_family.py").write_text(WRONG)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    with mock.patch.dict(families.registered), pytest.raises(SystemExit, match=r"FAILED: the loss, logits.*gradients"):
        main(["check", "gpt_neox", "--tp", "2", "--import", "wrong_family"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gpt2", "--tp", "13"], "more than the model's 12 attention heads"),
        (["zamba", "--pp", "2"], "share weights"),
        (["wav2vec2"], "has neither head"),
        (["gpt2", "--import", "missing.py"], "Give a module's name"),
    ],
    ids=str,
)
def test_what_cannot_run_is_named_before_any_rank_starts(arguments, message):
    with pytest.raises(SystemExit, match=message):
        main(["check", *arguments])


def test_a_checkpoints_own_code_is_never_run(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    (tmp_path / "own.py").write_text("raise SystemExit('it ran')")
    with pytest.raises(SystemExit, match=r"oslo: .*custom code"):
        main(["check", str(tmp_path)])
