"""Random Llamas of published shapes, for a machine with no network."""

import argparse
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import harness
import tokenizers
import torch
import transformers

_LLAMA_3 = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
SHAPES = {
    "1b": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "8b": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "tie_word_embeddings": False},
}
SMALL = {
    "vocab_size": 300,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
PREFIX = "random:"
_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def config_of(shape: str) -> transformers.LlamaConfig:
    """Takes a key of `SHAPES`, or "small"."""
    return transformers.LlamaConfig(**_LLAMA_3 | (SMALL if shape == "small" else SHAPES[shape]))


def _tokenizer(size: int) -> transformers.PreTrainedTokenizerFast:
    """It reads text by bytes. Its other tokens are only ever written."""
    names = ["<pad>", "<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    names += [f"w{number}" for number in range(len(names), size)]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({name: number for number, name in enumerate(names)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=_TEMPLATE, **special)


@contextmanager
def saved_if_named(options: argparse.Namespace) -> Iterator[None]:
    """For a `--model` such as `random:8b`, makes that option a folder with the model and a chat tokenizer."""
    name = options.model
    if not name.startswith(PREFIX):
        yield
        return
    config = config_of(name.removeprefix(PREFIX))
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        with torch.device(options.device):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=harness.DTYPES[options.dtype])
        model.save_pretrained(folder)
        del model
        torch.cuda.empty_cache()  # for the sides, which are other processes
        _tokenizer(config.vocab_size).save_pretrained(folder)
        options.model = folder
        yield
    options.model = name
