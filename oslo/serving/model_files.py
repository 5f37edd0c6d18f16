"""Finds and checks what a served model and its adapters have besides weights, before any worker starts."""

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from transformers import GenerationConfig, PreTrainedTokenizerBase
from transformers.utils import ADAPTER_CONFIG_NAME, GENERATION_CONFIG_NAME

from oslo.checkpoint.adapter_record import FILE, LOCATION, BaseRecord
from oslo.checkpoint.hub import HubOptions, hub_options_in, locate
from oslo.checkpoint.reader import Reader
from oslo.checkpoint.source import ADAPTER_WEIGHTS, first_file, read_tokenizer
from oslo.modeling.adapted_source import (
    adapter_folder,
    arguments_for_base,
    base_and_arguments,
    has_adapter,
    options_for_adapter,
)
from oslo.serving.config import DeployConfig

_POOLING = {"mean": "mean", "mean_tokens": "mean", "cls": "cls", "cls_token": "cls", "lasttoken": "last"}
_STEPS = {"Transformer", "Pooling", "Normalize"}
_TEXT_STATES = {"method": "forward", "method_output_name": "last_hidden_state"}
# Settings of the transformer's step that are followed, or that change no embedding of a plain text.
_KNOWN_SETTINGS = {"max_seq_length", "do_lower_case", "unpad_inputs", "query_length", "document_length"}
_PLAIN_SETTINGS = {
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    "modality_config": {"text": _TEXT_STATES},
}
# With any value of these, a layer computes its own output plus `scaling * B(A(x))`.
PLAIN_OPTIONS = frozenset(
    [
        *("auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision", "task_type"),
        *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
        *("r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora", "lora_bias", "lora_dropout"),
        # These act only through another option, which is checked.
        *("eva_config", "loftq_config", "megatron_core", "qalora_group_size", "ensure_weight_tying"),
    ]
)
_PLAIN_VALUES: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none", "all", "lora_only"),  # a trained bias shows among the weights
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),  # the others change the base's weights too
}
_UNSET: tuple[Any, ...] = (None, False, [])  # which any other option must be, even one that peft has yet to add


@dataclass(frozen=True)
class EmbeddingRecipe:
    """How a text becomes a row of tokens, and its hidden states a vector, as sentence-transformers has recorded it.

    Attributes:
        prompt: goes before each text.
        unpooled_tokens: at the start of a text's row, which are the prompt's.
        most_tokens: beyond which sentence-transformers would cut a text.
        dimensions: the leading ones that are kept. None is all.
    """

    pooling: str = "mean"
    prompt: str = ""
    unpooled_tokens: int = 0
    lowers_case: bool = False
    most_tokens: int | None = None
    dimensions: int | None = None

    def text_for(self, text: str) -> str:
        text = self.prompt + text
        return text.lower() if self.lowers_case else text


def _read_recipe(
    source: str, read_json: Callable[[str], Any], tokenizer: PreTrainedTokenizerBase, pooling: str | None
) -> EmbeddingRecipe:
    """`read_json` gives None for a file that the source lacks. A `pooling` replaces all steps after the transformer."""
    steps = {step["type"].rpartition(".")[2]: step["path"] for step in read_json("modules.json") or ()}
    of_pooling = (read_json(f"{steps['Pooling']}/config.json") if "Pooling" in steps else None) or {}
    of_transformer = (read_json("sentence_bert_config.json") if steps else None) or {}
    of_model = read_json("config_sentence_transformers.json") or {}

    modes = [key.removeprefix("pooling_mode_") for key, on in of_pooling.items() if on and "pooling_mode_" in key]
    modes = modes or [str(of_pooling.get("pooling_mode", "mean"))]
    lacking = [*steps.keys() - _STEPS, *modes[1:], *{modes[0]} - _POOLING.keys(), *_unknown(of_transformer)]
    if lacking and not pooling:
        raise ValueError(
            f"{source} makes embeddings with {lacking[0]}, which oslo lacks. To do without, give --pooling."
        )

    prompt = _default_prompt(source, of_model)
    lowers_case = bool(of_transformer.get("do_lower_case"))
    unpooled_tokens = 0
    if prompt and not of_pooling.get("include_prompt", True):
        tokens = tokenizer(prompt.lower() if lowers_case else prompt)["input_ids"]
        unpooled_tokens = len(tokens) - 1 if tokens[-1] in tokenizer.all_special_ids else len(tokens)
    return EmbeddingRecipe(
        pooling=pooling or _POOLING[modes[0]],
        prompt=prompt,
        unpooled_tokens=unpooled_tokens,
        lowers_case=lowers_case,
        most_tokens=of_transformer.get("max_seq_length"),
        dimensions=of_model.get("truncate_dim"),
    )


def _unknown(settings: dict[str, Any]) -> list[str]:
    return [
        name
        for name, value in settings.items()
        if value and name not in _KNOWN_SETTINGS and value != _PLAIN_SETTINGS.get(name)
    ]


def _default_prompt(source: str, settings: dict[str, Any]) -> str:
    name, prompts = settings.get("default_prompt_name"), settings.get("prompts") or {}
    if name is None:
        return ""
    if name not in prompts:
        raise ValueError(f"{source} has the default_prompt_name {name!r}, which is not among its prompts.")
    return prompts[name] or ""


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
        return _read_recipe(place.source, place.read_json, tokenizer, self._config.pooling)

    def generation_config(self) -> GenerationConfig:
        """As far as the files show it before the model has loaded."""
        config = GenerationConfig()
        stored = {} if "generation_config" in self.model_args else self.base.generation_fields()
        given = {name: value for name, value in self.model_args.items() if name in vars(config)}
        vars(config).update(stored | given | self._config.generation_config)
        return config


def check_adapter(name: str, place: Place) -> None:
    """Refuses an adapter that cannot run beside others on one base."""
    config = place.read_json(ADAPTER_CONFIG_NAME)
    weights_file = first_file(place.source, ADAPTER_WEIGHTS, place.hub)
    if config is None or weights_file is None:
        raise ValueError(f"adapters.{name} is {place.source}, which has no {ADAPTER_CONFIG_NAME} with its weights.")

    obstacles = [
        f"{option}={value!r}" if option in _PLAIN_VALUES else option
        for option, value in ({"peft_type": None} | config).items()
        if option not in PLAIN_OPTIONS and value not in _PLAIN_VALUES.get(option, _UNSET)
    ]
    for key, shape in Reader([weights_file]).shapes.items():
        is_lora_of_linear = (".lora_A." in key or ".lora_B." in key) and len(shape) <= 2
        if not is_lora_of_linear:
            obstacles.append(f"the weight {key}")
    if obstacles:
        raise ValueError(
            f"Only plain LoRA on linear layers can share a base, and adapters.{name} has {obstacles[0]}. "
            f"Serve it alone: oslo serve {place.source}"
        )


def check_base(name: str, place: Place, base: str, model_args: Mapping[str, Any]) -> None:
    """Refuses an adapter whose record shows that it was trained on other weights than those of `base`."""
    record_file = locate(place.source, FILE, place.hub)
    changed_base = BaseRecord.read(Path(record_file)).changed_base if record_file else None
    if changed_base and os.path.realpath(changed_base) == os.path.realpath(base):
        raise ValueError(
            f"adapters.{name} was trained after another adapter had been merged into {changed_base}. "
            "Save that merged model, and serve it as the base."
        )
    trained_with = arguments_for_base(place.source, model_args, base)
    for argument in LOCATION:
        value = trained_with.get(argument)
        if value and argument not in model_args and (argument, value) != ("revision", "main"):
            raise ValueError(
                f"adapters.{name} was trained on the {argument} {value!r} of {base}. Name the {argument} in model_args."
            )
