"""What the server reads from a model's and an adapter's folders is followed or refused, and never passed over."""

import dataclasses
import json
import shutil

import peft
import pytest
import torch
import transformers

from oslo.checkpoint.adapter_record import BaseRecord
from oslo.serving import DeployConfig, model_files
from oslo.serving import served as served_module
from oslo.serving.model_files import PLAIN_OPTIONS, Place, check_adapter
from oslo.serving.served import Served
from tests.serving.test_server import Plain
from tests.support import models
from tests.support.serving import call, running


@pytest.fixture
def adapter(chatty, tmp_path):
    peft.get_peft_model(Plain(chatty).model, peft.LoraConfig(task_type="CAUSAL_LM")).save_pretrained(tmp_path / "a")
    return tmp_path / "a"


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))


def test_each_option_of_peft_is_plain_or_refused(chatty, adapter):
    options = {field.name for field in dataclasses.fields(peft.LoraConfig)}
    stored = json.loads((adapter / "adapter_config.json").read_text())
    assert options >= PLAIN_OPTIONS
    check_adapter("a", Place(str(adapter), {}))
    for option in options - PLAIN_OPTIONS:
        write(adapter, {"adapter_config.json": stored | {option: "something"}})
        with pytest.raises(ValueError, match=f"adapters.a has {option}"):
            check_adapter("a", Place(str(adapter), {}))


@pytest.mark.parametrize("option", ["use_dora", "from_a_later_release"])
def test_an_adapter_that_may_not_be_plain_lora_is_refused(chatty, adapter, option):
    write(adapter, {"adapter_config.json": json.loads((adapter / "adapter_config.json").read_text()) | {option: True}})
    with pytest.raises(ValueError, match=rf"adapters\.a has {option}\. Serve it alone"):
        Served(DeployConfig(model=chatty, adapters={"a": adapter}))


def test_an_adapter_of_other_weights_than_the_bases_is_refused(chatty, adapter, tmp_path):
    BaseRecord(changed_base=str(chatty)).write(adapter)
    for spelling in (str(chatty), f"{chatty}/../{chatty.name}/"):
        with pytest.raises(ValueError, match="after another adapter had been merged"):
            Served(DeployConfig(model=spelling, adapters={"a": adapter}))
    merged = shutil.copytree(chatty, tmp_path / "merged")
    assert "a" in Served(DeployConfig(model=merged, adapters={"a": adapter})).names

    BaseRecord(location={"revision": "step-100"}).write(adapter)
    with pytest.raises(ValueError, match="trained on the revision 'step-100'"):
        Served(DeployConfig(model=chatty, adapters={"a": adapter}))


def test_a_tokenizer_that_does_not_load_is_not_replaced_by_the_bases(chatty, adapter, tmp_path):
    with pytest.raises((ValueError, OSError), match="tokeniser"):
        Served(DeployConfig(model=chatty, tokenizer=tmp_path / "tokeniser"))
    write(adapter, {"tokenizer_config.json": {}})
    for config in (DeployConfig(model=adapter), DeployConfig(model=chatty, adapters={"a": adapter})):
        with pytest.raises(ValueError, match="tokenizer, which does not load"):
            Served(config)


@pytest.mark.slow
def test_a_folder_with_an_adapter_beside_its_weights_is_served_as_from_pretrained_loads_it(chatty, tmp_path):
    shutil.copytree(chatty, tmp_path, dirs_exist_ok=True)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, lora_alpha=64)
    peft.get_peft_model(Plain(chatty).model, lora).save_pretrained(tmp_path)
    with running(DeployConfig(model=tmp_path, port=0)) as server:
        text = call(server.url, "completions", {"prompt": "Oslo"})[1]["choices"][0]["text"]
    assert text == Plain(tmp_path)("Oslo", 16) != Plain(chatty)("Oslo", 16)


def test_a_failed_download_is_not_taken_for_a_missing_file(chatty, monkeypatch):
    locate = model_files.locate

    def failing(source, name, hub):
        if name == "modules.json":
            raise OSError("The connection broke.")
        return locate(source, name, hub)

    monkeypatch.setattr(model_files, "locate", failing)
    with pytest.raises(OSError, match="connection broke"):
        Served(DeployConfig(model=chatty))


def test_long_rope_of_one_type_of_layer_limits_the_context():
    config = transformers.PreTrainedConfig(max_position_embeddings=64)
    config.rope_parameters = {"full_attention": {"rope_type": "longrope", "original_max_position_embeddings": 16}}
    assert served_module._context(config, transformers.ByT5Tokenizer(), None) == 16


@pytest.mark.slow
def test_embeddings_follow_the_recipe_and_not_their_neighbours(chatty, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(chatty)
    sizes = {"hidden_size": 16, "embedding_size": 16, "num_attention_heads": 4, "intermediate_size": 20}
    config = transformers.ConvBertConfig(vocab_size=len(tokenizer), num_hidden_layers=2, **sizes)
    model = models.randomized(transformers.ConvBertModel(config)).eval()  # its convolutions read the padding
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path)
    files = {
        "modules.json": [{"type": "sentence_transformers.models.Pooling", "path": "1"}],
        "1/config.json": {"pooling_mode_mean_tokens": True, "include_prompt": False},
        "sentence_bert_config.json": {"max_seq_length": 40, "do_lower_case": True},
        "config_sentence_transformers.json": {"prompts": {"q": "Q: "}, "default_prompt_name": "q", "truncate_dim": 8},
    }
    write(tmp_path, files)
    texts = ["Oslo", "Tromsø is north of Bergen"]
    with running(DeployConfig(model=tmp_path, port=0)) as server:
        found = call(server.url, "embeddings", {"input": texts, "dimensions": 8})[1]["data"]
        assert call(server.url, "embeddings", {"input": "a" * 38})[1]["error"]["code"] == "context_length_exceeded"
    for text, item in zip(texts, found, strict=True):
        mean = model(**tokenizer(f"q: {text.lower()}", return_tensors="pt"))[0][0, len("q: ") :, :8].mean(0)
        torch.testing.assert_close(torch.tensor(item["embedding"]), mean / mean.norm())
