"""`generate(use_mtp=True)`, whose drafting layers transformers builds from the model's last block."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import oslo
from tests.support import models
from tests.support.compare import error_from
from tests.support.models import Layout

NAME = "DeepseekV3ForCausalLM"
OPTIONS = {"max_new_tokens": 8, "eos_token_id": None, "use_mtp": True}
PROMPT = torch.arange(5, 11)[None]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """As published: the drafting layer follows the last block, whose weights it has here."""
    folder = tmp_path_factory.mktemp("drafting")
    model = models.plain(NAME, num_key_value_heads=3, num_nextn_predict_layers=1)
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    width, blocks = model.config.hidden_size, model.config.num_hidden_layers
    last, drafting = (f"model.layers.{index}." for index in (blocks - 1, blocks))
    own = {name.removeprefix(last): value.clone() for name, value in tensors.items() if name.startswith(last)}
    own |= {f"{norm}.weight": torch.ones(width) for norm in ("enorm", "hnorm", "shared_head.norm")}
    own["eh_proj.weight"] = torch.eye(width).repeat(1, 2)
    tensors |= {drafting + name: value for name, value in own.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_a_fused_model_gives_the_plain_ones_tokens_and_stays_fused(folder, monkeypatch):
    # transformers looks for the drafting layer after the published model's 61 blocks.
    monkeypatch.setattr(transformers.DeepseekV3PreTrainedModel, "_keys_to_ignore_on_load_unexpected", [r"layers\.4"])
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder).generate(PROMPT, **OPTIONS)
    model = oslo.AutoModelForCausalLM.from_pretrained(folder).fuse()
    classes = list(map(type, model.modules()))
    assert torch.equal(model.generate(PROMPT, **OPTIONS), expected)
    assert list(map(type, model.modules())) == classes


def refusal(folder, layout):
    model = oslo.AutoModelForCausalLM.from_pretrained_with_parallel(folder, **layout.arguments).fuse()
    return error_from(model.generate, PROMPT, **OPTIONS)


def test_stages_refuse_it(ranks, folder):
    assert all(
        "ValueError: generate does not take use_mtp" in one for one in ranks.run(2, refusal, folder, Layout(1, 2))
    )
