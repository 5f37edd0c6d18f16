"""Finds what a served model has besides its weights: with its adapter, if it is one, and with the base."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from transformers import GenerationConfig, PreTrainedTokenizerBase
from transformers.utils import ADAPTER_CONFIG_NAME, GENERATION_CONFIG_NAME

from oslo.checkpoint.hub import HubOptions, hub_options_in, locate
from oslo.checkpoint.source import read_tokenizer
from oslo.modeling.adapted_source import adapter_folder, base_and_arguments, has_adapter, options_for_adapter
from oslo.serving.config import DeployConfig
from oslo.serving.embedding_recipe import EmbeddingRecipe, read_recipe


class Place(NamedTuple):
    """A folder or a hub name, with the options by which its files are found."""

    source: str
    hub: HubOptions

    def read_json(self, name: str) -> Any:
        """None if there is no such file. A failed download raises."""
        path = locate(self.source, name, self.hub)
        return json.loads(Path(path).read_bytes()) if path else None

    def generation_fields(self) -> dict[str, Any]:
        """Those that its generation config sets."""
        stored = GenerationConfig.from_dict(self.read_json(GENERATION_CONFIG_NAME) or {})
        return {name: value for name, value in vars(stored).items() if value is not None}

    def adapter_tokenizer(self) -> PreTrainedTokenizerBase | None:
        """None if the adapter was saved without one."""
        if not locate(self.source, "tokenizer_config.json", self.hub):
            return None
        tokenizer = read_tokenizer(*self)
        if tokenizer is None:
            raise ValueError(f"The adapter {self.source} was saved with a tokenizer, which does not load.")
        return tokenizer

    def adapter_folder(self) -> str:
        """For the workers, which then need neither the hub nor this process's working directory."""
        return os.path.abspath(adapter_folder(*self))


class ModelFiles:
    """Where the files of a config's model are.

    Attributes:
        adapter: if the model is one.
        model_args: with which the base is loaded.
    """

    def __init__(self, config: DeployConfig) -> None:
        self._config = config
        self.adapter: Place | None = None
        self.model_args = config.model_args
        base, hub = config.model, hub_options_in(config.model_args)
        if has_adapter(config.model, hub):
            self.adapter = Place(config.model, hub)
            if self.adapter.read_json(ADAPTER_CONFIG_NAME).get("num_virtual_tokens"):
                raise ValueError(f"The server takes an adapter that can be merged, as {config.model} cannot.")
            base, self.model_args = base_and_arguments(config.model, config.model_args)
        self.base = Place(base, hub_options_in(self.model_args))

    def elsewhere(self, source: str) -> Place:
        """With the model's token and cache, but not its revision."""
        return Place(source, options_for_adapter(self._config.model_args))

    def tokenizer(self) -> PreTrainedTokenizerBase:
        """The one that the config names, or else the adapter's, or else the base's."""
        named = self._config.tokenizer
        if named and named != self._config.model:
            tokenizer = read_tokenizer(*self.elsewhere(named))
            if tokenizer is None:
                raise ValueError(f"tokenizer is {named}, which has no tokenizer that loads.")
        else:
            tokenizer = self.adapter.adapter_tokenizer() if self.adapter else None
            if tokenizer is None:
                tokenizer = read_tokenizer(*self.base)
            if tokenizer is None:
                raise ValueError(f"{self._config.model} has no tokenizer. Save one there, or give --tokenizer.")
        tokenizer("a")  # its first call changes its settings, which two threads must not do at once
        return tokenizer

    def embedding_recipe(self, tokenizer: PreTrainedTokenizerBase) -> EmbeddingRecipe:
        place = self.adapter if self.adapter and self.adapter.read_json("modules.json") else self.base
        return read_recipe(place.source, place.read_json, tokenizer, self._config.pooling)

    def generation_config(self) -> GenerationConfig:
        """As far as the files show it before the model has loaded."""
        config = GenerationConfig()
        stored = {} if "generation_config" in self.model_args else self.base.generation_fields()
        given = {name: value for name, value in self.model_args.items() if name in vars(config)}
        vars(config).update(stored | given | self._config.generation_config)
        return config
