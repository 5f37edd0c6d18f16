"""Tiny published checkpoints, and what folders hold."""

import json
import warnings

import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

from oslo.families.shrink import shrink
from oslo.verification.check import class_for
from oslo.verification.defaults import default_config
from tests.support.models import write_checkpoint

TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}"


def publish(key, folder, blocks=4):
    """A tiny checkpoint for a key of `verified.json`, as transformers saves it. Returns the model's class."""
    config = default_config(key)
    cls, tiny = class_for(config), shrink(config, blocks=blocks)
    with warnings.catch_warnings(action="ignore"):
        write_checkpoint(cls, tiny if isinstance(tiny, cls.config_class) else tiny.get_text_config(), folder)
    return cls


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
