"""The vendors' formats through `from_pretrained_with_parallel`."""

import json

import pytest
import torch

import oslo
from oslo.checkpoint import vendors
from tests.checkpoint.vendors import formats
from tests.checkpoint.vendors.formats import FORMATS
from tests.support.compare import assert_same
from tests.support.models import Layout


def logits_and_logits_after_saving(folder):
    load = oslo.AutoModelForCausalLM.from_pretrained_with_parallel
    model = load(folder, **Layout(2, 2).arguments).fuse()
    model.save_pretrained_with_parallel(folder / "split")
    with torch.no_grad():
        return [each(formats.token_ids()).logits for each in (model, load(folder / "split"))]


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("name", FORMATS)
def test_a_vendors_folder_loads_sharded_without_its_code(ranks, tmp_path, name):
    stored = FORMATS[name].stored
    original = formats.random_model(FORMATS[name].native or vendors.native_config(stored))
    formats.saved(FORMATS[name].pack(original.state_dict()), tmp_path / "pytorch_model.bin")
    (tmp_path / "config.json").write_text(json.dumps(stored))
    (tmp_path / "configuration.py").write_text("raise SystemExit('the code ran')")
    assert_same(
        ranks.run(4, logits_and_logits_after_saving, tmp_path), [original(formats.token_ids()).logits.detach()] * 2
    )


def test_config_overrides_apply_to_the_translated_config(ranks, tmp_path):
    original = formats.random_model(FORMATS["internlm2"].native)
    formats.saved(formats.as_internlm2(original.state_dict()), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(formats.INTERNLM2))
    assert ranks.run(1, attention_dropout, tmp_path) == [0.25]


def attention_dropout(folder):
    return oslo.LlamaForCausalLM.from_pretrained_with_parallel(folder, attention_dropout=0.25).config.attention_dropout
