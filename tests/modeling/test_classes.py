"""The drop-in classes are transformers' own until they are sharded or fused."""

import copy
import inspect
import pickle
import subprocess
import sys

import pytest
import torch
import transformers

import oslo
from tests.support import models
from tests.support.models import BASE_MODELS, LANGUAGE_MODELS, OTHER_HEADS


def test_importing_oslo_loads_no_heavy_library_and_a_class_loads_no_deepspeed():
    script = (
        "import sys, oslo; assert not {'torch', 'transformers', 'deepspeed'} & set(sys.modules);"
        "oslo.GPT2LMHeadModel; assert 'deepspeed' not in sys.modules;"
        "assert not sys.modules['torch'].distributed.is_initialized()"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_every_offered_name_imports_and_no_other():
    assert all(getattr(oslo, name) for name in oslo.__all__)
    with pytest.raises(ImportError):
        from oslo import GPT2LMHeadModle  # noqa: F401


@pytest.mark.parametrize("model_type", models.CONFIGS)
def test_every_head_that_transformers_has_is_offered(model_type):
    module = getattr(getattr(transformers.models, model_type), f"modeling_{model_type}")
    heads = {name for name in module.__all__ if ("Model" in name or "For" in name) and "PreTrained" not in name}
    assert heads and all(hasattr(getattr(oslo, name), "from_pretrained_with_parallel") for name in heads)
    if model_type in ("gpt2", "gpt_neo", "gptj", "llama"):  # the rest are found when they are asked for
        assert heads <= set(oslo.__all__)


def test_configs_tokenizers_and_layers_are_transformers_own():
    assert oslo.GPT2Config is transformers.GPT2Config and oslo.AutoTokenizer is transformers.AutoTokenizer
    assert oslo.GPT2MLP is transformers.models.gpt2.modeling_gpt2.GPT2MLP


@pytest.mark.parametrize("name", LANGUAGE_MODELS + OTHER_HEADS + BASE_MODELS)
def test_a_class_looks_like_the_original_and_pickles(name):
    ours, theirs = getattr(oslo, name), getattr(transformers, name)
    assert issubclass(ours, theirs) and ours.__name__ == name and ours.can_generate() == theirs.can_generate()
    assert inspect.signature(ours.forward) == inspect.signature(theirs.forward)
    assert pickle.loads(pickle.dumps(ours)) is ours
    assert not hasattr(theirs, "fuse")


@pytest.mark.parametrize("loader", ["own class", "AutoModelForCausalLM"])
@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_a_model_behaves_as_the_original(tmp_path, name, loader):
    reference = models.plain(name, attn_implementation="eager")
    reference.save_pretrained(tmp_path / "in")
    cls = getattr(oslo, name if loader == "own class" else loader)
    model = cls.from_pretrained(tmp_path / "in", attn_implementation="eager").train()
    assert type(model) is getattr(oslo, name) and model.mpu is None

    batch = {**models.labelled(name), "output_attentions": True, "output_hidden_states": True, "use_cache": False}
    torch.testing.assert_close(dict(model(**batch)), dict(reference(**batch)), rtol=0, atol=0)
    model.save_pretrained(tmp_path / "out")
    for file in ("config.json", "model.safetensors"):
        assert (tmp_path / "out" / file).read_bytes() == (tmp_path / "in" / file).read_bytes()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_fused_model_can_be_copied_and_pickled(launches, duplicate):
    model = oslo.GPT2LMHeadModel(models.config_for("GPT2LMHeadModel")).fuse().train()
    batch = models.labelled("GPT2LMHeadModel")
    expected = model(**batch).loss
    counts = launches.copy()
    twin = duplicate(model)
    model.unfuse()
    assert twin(**batch).loss == expected and launches == counts + counts
