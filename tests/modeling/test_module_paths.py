"""transformers' module paths under `oslo.models`."""

import importlib

import pytest
import transformers

import oslo


def test_the_path_of_oslo_1_gives_the_same_classes():
    from oslo.models.gpt2.configuration_gpt2 import GPT2Config
    from oslo.models.gpt2.modeling_gpt2 import GPT2MLP, GPT2LMHeadModel

    assert (GPT2LMHeadModel, GPT2MLP, GPT2Config) == (oslo.GPT2LMHeadModel, oslo.GPT2MLP, oslo.GPT2Config)
    assert hasattr(GPT2LMHeadModel, "from_pretrained_with_parallel")


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("", "LlamaModel"),
        (".gpt_neo", "GPTNeoForCausalLM"),
        (".qwen3_moe.modeling_qwen3_moe", "Qwen3MoeForCausalLM"),
        (".t5.modeling_t5", "T5Stack"),
        (".auto.modeling_auto", "AutoModelForCausalLM"),
    ],
)
def test_so_does_any_familys(path, name):
    assert getattr(importlib.import_module(f"oslo.models{path}"), name) is getattr(oslo, name)


def test_attributes_and_star_imports_work():
    assert oslo.models.llama.modeling_llama.rotate_half is transformers.models.llama.modeling_llama.rotate_half
    exec("from oslo.models.bert.modeling_bert import *", names := {})
    assert names["BertModel"] is oslo.BertModel


@pytest.mark.parametrize("statement", ["import oslo.models.gpt9", "from oslo.models.gpt2.modeling_gpt2 import GPT9"])
def test_what_transformers_lacks_is_an_import_error(statement):
    with pytest.raises(ImportError, match=r"(?i)gpt9"):
        exec(statement)
