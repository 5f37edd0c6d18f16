"""For each shape of repository, `from_pretrained_with_parallel` loads what `from_pretrained` loads."""

import json
import os
import shutil
from dataclasses import replace
from unittest import mock

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import oslo
from oslo.modeling.configs import fields_of
from tests.checkpoint.folders import json_in, publish, publish_in_full, write_in_files
from tests.support import models
from tests.support.compare import assert_same, weights
from tests.support.models import Layout

LLAMA = "LlamaForCausalLM"


def edit(folder, name="config.json", **fields):
    (folder / name).write_text(json.dumps(json_in(folder, name) | fields))


def other_weights(folder):
    return {name: value + 1 for name, value in load_file(folder / "model.safetensors").items()}


def take_weights(folder):
    tensors = {name: value.clone() for name, value in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    return tensors


# Each changes a folder with a model in one file, and returns the arguments with which to load it.


def in_one_file(folder):
    edit(folder, "generation_config.json", do_sample=True, temperature=0.3, eos_token_id=[2, 5])


def in_several_files(folder):
    write_in_files(take_weights(folder), folder, 3)


def in_a_pickle(folder):
    torch.save(take_weights(folder), folder / "pytorch_model.bin")


def in_several_pickles(folder):
    write_in_files(take_weights(folder), folder, 3, is_pickled=True)


def in_both_forms(folder):
    torch.save(other_weights(folder), folder / "pytorch_model.bin")


def with_the_pickle_asked_for(folder):
    in_both_forms(folder)
    return {"use_safetensors": False}


def with_a_variant(folder):
    models.plain(LLAMA).half().save_pretrained(folder, variant="fp16", max_shard_size="30KB")
    return {"variant": "fp16"}


def in_a_subfolder(folder):
    models.plain(LLAMA, rms_norm_eps=0.1).save_pretrained(folder / "deep/down", max_shard_size="60KB")
    edit(folder / "deep/down", "generation_config.json", max_new_tokens=7)
    (folder / "generation_config.json").unlink()  # which transformers would take from a folder, but not from the Hub
    return {"subfolder": "deep/down"}


def with_weights_that_the_config_names(folder):
    save_file(other_weights(folder), folder / "tuned.safetensors")
    edit(folder, transformers_weights="tuned.safetensors")


def with_an_index_that_the_config_names(folder):
    write_in_files(other_weights(folder), folder)
    (folder / "model.safetensors.index.json").rename(folder / "tuned.safetensors.index.json")
    edit(folder, transformers_weights="tuned.safetensors.index.json")


def with_generation_settings_in_the_config(folder):
    (folder / "generation_config.json").unlink()
    edit(folder, num_beams=3, no_repeat_ngram_size=2, max_length=12)


def with_no_dtype_in_the_config(folder):
    save_file({name: value.bfloat16() for name, value in take_weights(folder).items()}, folder / "model.safetensors")
    edit(folder, dtype=None)


def with_names_of_its_own(folder):
    renamed = {name.replace("model.", "net."): value for name, value in take_weights(folder).items()}
    save_file(renamed, folder / "model.safetensors")
    return {"key_mapping": {"^net": "model"}}


def with_overrides(folder):
    return {"rms_norm_eps": 0.2, "eos_token_id": 9, "dtype": "bfloat16", "attn_implementation": "eager"}


def with_experts_to_stack(folder):
    publish("mixtral", folder, blocks=2)
    in_several_files(folder)


def with_a_tower_and_further_tensors(folder):
    shutil.rmtree(folder)
    publish_in_full("qwen3_5", folder)


SHAPES = [
    in_one_file,
    in_several_files,
    in_a_pickle,
    in_several_pickles,
    in_both_forms,
    with_the_pickle_asked_for,
    with_a_variant,
    in_a_subfolder,
    with_weights_that_the_config_names,
    with_an_index_that_the_config_names,
    with_generation_settings_in_the_config,
    with_no_dtype_in_the_config,
    with_names_of_its_own,
    with_overrides,
    with_experts_to_stack,
    with_a_tower_and_further_tensors,
]


def load(source, layout, class_name="AutoModelForCausalLM", **options):
    if layout is None:
        with mock.patch.dict(os.environ, DISABLE_SAFETENSORS_CONVERSION="1"):
            return getattr(transformers, class_name).from_pretrained(source, **options)
    return getattr(oslo, class_name).from_pretrained_with_parallel(source, **layout.arguments, **options)


def loaded(source, layout, **options):
    model = load(source, layout, **options)
    return type(model).__name__, weights(model), fields_of(model.config), model.dtype, model.generation_config.to_dict()


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("shape", SHAPES)
def test_from_a_folder_online_offline_and_at_a_commit(ranks, hub, client, tmp_path, shape):
    folder, name, layout = tmp_path / "files", f"shapes/{shape.__name__}", Layout(2, 1)
    models.plain(LLAMA).save_pretrained(folder)
    options = shape(folder) or {}
    commit = hub.publish(name, folder)
    expected = replace(client, home=tmp_path / "reference").call(loaded, name, None, **options)
    assert_same(ranks.run(2, loaded, folder, layout, **options), loaded(folder, None, **options), tolerance=0)

    hub.reset()
    assert_same(ranks.run(2, client.call, loaded, name, layout, **options), expected, tolerance=0)
    assert max(hub.downloads.values()) == 1

    models.plain("GPT2LMHeadModel").save_pretrained(tmp_path / "later")
    hub.publish(name, tmp_path / "later")
    hub.reset()
    offline = replace(client, is_offline=True)
    assert_same(ranks.run(2, offline.call, loaded, name, layout, **options), expected, tolerance=0)
    assert hub.requests == 0

    elsewhere = replace(client, home=tmp_path / "elsewhere")
    assert_same(ranks.run(2, elsewhere.call, loaded, name, layout, revision=commit, **options), expected, tolerance=0)


def test_a_class_of_its_own_passes_overrides_on_to_the_generation_config(ranks, tmp_path):
    models.plain(LLAMA).save_pretrained(tmp_path)
    options = {"class_name": LLAMA, "eos_token_id": 9}
    expected = loaded(tmp_path, None, **options)
    assert expected[-1]["eos_token_id"] == 9
    assert_same(ranks.run(2, loaded, tmp_path, Layout(2, 1), **options), expected, tolerance=0)


@torch.no_grad()
def logits(source, layout, **options):
    model = load(source, layout, **options)
    return model(**models.tokens(side="right")).logits, [one for one in model.parameters() if one.requires_grad]


@torch.no_grad()
def logits_with_an_adapter_put_on(base, adapter, layout, **options):
    return oslo.load_peft_model(load(base, layout), adapter, **options)(**models.tokens(side="right")).logits, []


@pytest.mark.parametrize("is_pickled", [False, True], ids=["safetensors", "pickle"])
def test_an_adapter_beside_the_weights_or_in_a_repository_of_its_own(ranks, hub, client, tmp_path, is_pickled):
    base, adapter, layout = f"adapted/base-{is_pickled}", f"adapted/lora-{is_pickled}", Layout(2, 1)
    models.plain(LLAMA).save_pretrained(tmp_path / "both", max_shard_size="60KB")
    hub.publish(base, tmp_path / "both")
    config = peft.LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM")
    adapted = peft.get_peft_model(client.call(load, base, None), config)
    for folder in ("both", "adapter"):
        adapted.save_pretrained(tmp_path / folder, safe_serialization=not is_pickled, save_embedding_layers=False)
    commit = hub.publish(adapter, tmp_path / "adapter")
    # transformers does not find an adapter's pickle in a folder.
    expected = client.call(logits, adapter, None) if is_pickled else logits(tmp_path / "both", None)
    assert not torch.allclose(expected[0], client.call(logits, base, None)[0], atol=0.1)

    assert_same(ranks.run(2, logits, tmp_path / "both", layout), expected)
    for machine in (client, replace(client, is_offline=True)):
        assert_same(ranks.run(2, machine.call, logits, adapter, layout), expected)
        assert_same(ranks.run(2, machine.call, logits_with_an_adapter_put_on, base, adapter, layout), expected)
    hub.publish(adapter, tmp_path / "an empty commit")
    assert_same(ranks.run(2, client.call, logits, adapter, layout, revision=commit), expected)
    assert_same(
        ranks.run(2, client.call, logits_with_an_adapter_put_on, base, adapter, layout, revision=commit), expected
    )


def resized(source, class_name, tokens):
    model = load(source, Layout(1, 1), class_name, resize_token_embeddings=tokens)
    return model.state_dict(), fields_of(model.config)


@pytest.mark.parametrize(
    ("key", "table"),
    [
        ("gemma4_text", "model.embed_tokens_per_layer.weight"),
        ("bart (encoder-decoder)", "final_logits_bias"),
        ("bert", "cls.predictions.bias"),
    ],
)
def test_every_table_of_tokens_is_resized(ranks, tmp_path, key, table):
    cls = publish(key, tmp_path, blocks=2)
    reference = cls.from_pretrained(tmp_path)
    stored = {name: value.clone() for name, value in reference.state_dict().items()}
    reference.resize_token_embeddings(700, mean_resizing=False)
    ((state, config),) = ranks.run(1, resized, tmp_path, cls.__name__, 700)
    assert config == fields_of(reference.config) and 700 in state[table].shape
    for name, value in reference.state_dict().items():
        assert state[name].shape == value.shape
        assert torch.equal(state[name][tuple(map(slice, stored[name].shape))], stored[name]), name
