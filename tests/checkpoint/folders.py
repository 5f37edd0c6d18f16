"""Tiny published checkpoints, and what folders hold."""

import copy
import json
import warnings

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

from oslo.families.shrink import _shrunk, shrink
from oslo.families.tiny import random_model
from oslo.verification.check import class_for
from oslo.verification.defaults import default_config
from tests.support.models import write_checkpoint

TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}"
_TOWER = {"depth": 1, "patch_size": 4, "image_size": 16, "num_position_embeddings": 16, "out_hidden_size": 32}
_TOWER |= dict.fromkeys(("projector_input_dim", "projector_output_dim", "vision_output_dim", "base_channels"), 32)
_TOWER |= dict.fromkeys(("text_hidden_size", "codebook_dim", "adapter_in_dim", "adapter_out_dim"), 64)
_TOWER |= {"adapter_input_size": 64, "codebook_size": 16}
_COMPLETIONS = {
    "emu3": {"vocabulary_map": {"<image>": 3, "<|extra_200|>": 4}},
    "gemma4": {"vision_config": {}, "audio_config": {}},
    "gemma4_unified": {"vision_config": {}, "audio_config": {}},
}


def publish(key, folder, blocks=4):
    """A tiny checkpoint for a key of `verified.json`, as transformers saves it. Returns the model's class."""
    config = default_config(key)
    cls, tiny = class_for(config), shrink(config, blocks=blocks)
    with warnings.catch_warnings(action="ignore"):
        write_checkpoint(cls, tiny if isinstance(tiny, cls.config_class) else tiny.get_text_config(), folder)
    return cls


def publish_in_full(key, folder):
    """As `publish`, but as the type is published: with its towers, and with tensors that transformers ignores.

    It is in several files and in bf16, but for every third vector, which needs fp32. Returns the class that saved it.
    """
    config = shrink(default_config(key), blocks=2)
    whole_type = config.model_type.removesuffix("_text")
    has_towers = whole_type in transformers.models.auto.modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    if has_towers and whole_type not in (
        "git",
        "gemma3n",
    ):  # the first has its tower already, and the second needs timm
        config = _with_towers(whole_type, config.get_text_config())
        cls = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    else:
        cls = class_for(config)
    with warnings.catch_warnings(action="ignore"):
        model = random_model(cls, config if isinstance(config, cls.config_class) else config.get_text_config())
        model.save_pretrained(folder)
    tensors = tensors_in(folder) | {"mtp.fc.weight": torch.randn(5, 3), "mtp.steps": torch.tensor(7)}
    for number, (name, value) in enumerate(sorted(tensors.items())):
        if value.is_floating_point() and (value.ndim > 1 or number % 3):
            tensors[name] = value.bfloat16()
    (folder / "model.safetensors").unlink()
    write_in_files(tensors, folder)
    (folder / "config.json").write_text(json.dumps(json_in(folder)).replace('"float32"', '"bfloat16"'))
    return cls


def _with_towers(model_type, text):
    fields = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(_COMPLETIONS.get(model_type, {}))).to_dict()
    fields = _shrunk(fields, heads=4, blocks=2)
    for tower in (value for name, value in fields.items() if name.endswith("_config") and isinstance(value, dict)):
        tower |= {name: min(size, tower[name]) for name, size in _TOWER.items() if type(tower.get(name)) is int}
    if "audio_token_offset" in fields:  # the towers' codes are tokens of the vocabulary
        fields |= {"image_token_offset": 3, "audio_token_offset": 3 + fields["vision_config"]["codebook_size"]}
    return transformers.CONFIG_MAPPING[model_type].from_dict(fields | {"text_config": text.to_dict()})


def write_in_files(tensors, folder, count=2, is_pickled=False):
    """Weight files with their index."""
    stem, suffix, write = ("pytorch_model", "bin", torch.save) if is_pickled else ("model", "safetensors", save_file)
    files = [f"{stem}-{number + 1:05}-of-{count:05}.{suffix}" for number in range(count)]
    weight_map = {name: files[number * count // len(tensors)] for number, name in enumerate(tensors)}
    for file in files:
        write({name: value for name, value in tensors.items() if weight_map[name] == file}, folder / file)
    (folder / f"{stem}.{suffix}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def word_tokenizer(size=101, end=2):
    """Token 7 is the word "w7"."""
    words = Tokenizer(WordLevel({f"w{index}": index for index in range(size)}, "w1"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, eos_token=f"w{end}", chat_template=TEMPLATE)


def tensors_in(folder):
    return {name: value for file in folder.glob("model*.safetensors") for name, value in load_file(file).items()}


def json_in(folder, name="config.json"):
    return json.loads((folder / name).read_text())


def assert_same_tensors(folder, reference):
    """In names, shapes, dtypes and values."""
    found, expected = tensors_in(folder), tensors_in(reference)
    assert expected and sorted(found) == sorted(expected)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
