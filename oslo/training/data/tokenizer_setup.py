"""The tokenizer that a config describes: the model's, with the chosen chat template and the added tokens."""

import copy
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from tokenizers import AddedToken
from transformers import PreTrainedTokenizerBase

from oslo.checkpoint.hub import hub_options_in, locate
from oslo.checkpoint.source import read_tokenizer
from oslo.data.chat_spans import ChatRenderer
from oslo.data.chat_template import read_chat_template
from oslo.modeling.adapted_source import options_for_adapter

if TYPE_CHECKING:
    from oslo.training.config import TrainConfig


def build_tokenizer(config: "TrainConfig") -> Any:
    """None if the model has none, which token files do not need, and the config asks nothing of one."""
    elsewhere = options_for_adapter(config.model_args)
    if config.tokenizer:
        tokenizer = read_tokenizer(config.tokenizer, elsewhere)
        if tokenizer is None:
            raise ValueError(f"There is no tokenizer at {config.tokenizer}.")
    else:
        # An adapter that is trained further may have come with tokens or a template of its own.
        has_own = config.adapter and locate(config.adapter, "tokenizer_config.json", elsewhere)
        tokenizer = read_tokenizer(str(config.adapter), elsewhere) if has_own else None
        if tokenizer is None:
            tokenizer = read_tokenizer(config.model, hub_options_in(config.model_args))
    if tokenizer is not None:
        _configure(tokenizer, config)
    elif config.chat_template or config.add_tokens:
        raise ValueError(f"chat_template and add_tokens need a tokenizer, and {config.model} has none. Give tokenizer.")
    return tokenizer


def _configure(tokenizer: PreTrainedTokenizerBase, config: "TrainConfig") -> None:
    if config.chat_template:
        tokenizer.chat_template = read_chat_template(config.chat_template)
    if not config.add_tokens:
        return
    new = [token for token in config.add_tokens if token not in tokenizer.get_added_vocab()]
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in new])
    # The markers that end a turn are special, so that they are left out of an answer's text.
    with suppress(ValueError):  # there is no template, or it takes no chat, which any record that needs it will say
        stops = ChatRenderer(tokenizer).stops()
        tokenizer.add_tokens([AddedToken(token, normalized=False, special=True) for token in new if token in stops])


def lacks(tokenizer: PreTrainedTokenizerBase, config: "TrainConfig") -> str | None:
    """The setting of the config that a tokenizer does not reflect, if there is one."""
    if config.add_tokens and not tokenizer.get_added_vocab().keys() >= {*config.add_tokens}:
        return "add_tokens"
    if config.chat_template and tokenizer.chat_template != read_chat_template(config.chat_template):
        return "chat_template"
    return None


def configured(tokenizer: PreTrainedTokenizerBase | None, config: "TrainConfig") -> Any:
    """The tokenizer to train and save with. One that the user gave is copied before it is changed."""
    if tokenizer is None:
        return build_tokenizer(config) if config.chat_template or config.add_tokens else None
    if lacks(tokenizer, config):
        tokenizer = copy.deepcopy(tokenizer)
        _configure(tokenizer, config)
    return tokenizer


def vocabulary_size(tokenizer: PreTrainedTokenizerBase) -> int:
    return max(tokenizer.get_vocab().values()) + 1
