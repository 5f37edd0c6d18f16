"""What the server's own process knows of the model, which is all but its weights."""

import functools
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

import oslo
from oslo.adapters.base import arguments_for_base
from oslo.checkpoint.source import locate, naming_what_is_missing, read_tokenizer
from oslo.data.template_source import read_chat_template
from oslo.modeling import build, deployed
from oslo.quantization.config import with_quantization
from oslo.serving import generation_settings, protocol, worker
from oslo.serving.adapter_folders import check_adapter, check_base
from oslo.serving.chat import ChatFormat
from oslo.serving.config import DeployConfig
from oslo.serving.embedding_recipe import EmbeddingRecipe, read_recipe
from oslo.serving.errors import ApiError
from oslo.serving.grammar import Constraints
from oslo.serving.logprobs import LogprobWriter
from oslo.workers.group import packed

Hub = dict[str, Any]  # the options with which files are found

_LONGEST = 4096  # tokens, for a model that states no limit


@dataclass(frozen=True)
class Variant:
    """What a request's `model` picks: the base, or one of its adapters."""

    name: str
    adapter: str | None
    chat_format: ChatFormat
    end_of_turn: int | None  # its tokenizer's end token, which a generation config may lack


class Served:
    def __init__(self, config: DeployConfig) -> None:
        if not config.model:
            raise ValueError("Give a model, or a config file that has one.")
        self.name = config.name or config.model
        hub = {key: value for key, value in config.model_args.items() if key in build.HUB_OPTIONS}
        source, adapter = _source(config.model, hub)
        model_args = arguments_for_base(adapter, config.model_args) if adapter else config.model_args
        base_hub = {key: value for key, value in model_args.items() if key in build.HUB_OPTIONS}
        model_config = build.read_config(source, base_hub, model_args.get("variant"), {})[0]
        dtype = model_config.dtype if config.dtype == "auto" else config.dtype
        model_args = with_quantization(model_args, config.quantization, dtype)
        auto = _auto_class(model_config, config.service_type)
        places = [(adapter, _anywhere(hub)), (source, base_hub)] if adapter else [(source, base_hub)]
        self.tokenizer = _tokenizer(config, hub, places)
        if config.chat_template:
            self.tokenizer.chat_template = read_chat_template(config.chat_template)
        self.special_tokens = _special_tokens(self.tokenizer)
        base = Variant(self.name, None, ChatFormat(self.tokenizer), self.tokenizer.eos_token_id)
        self._by_name = {None: base, config.model: base, self.name: base}
        for name, folder in config.adapters.items():
            self._by_name[name] = self._adapter_variant(name, folder, keeps_template=bool(config.chat_template))
            if not adapter:  # on a model that is itself an adapter, the base is no longer the one in any record
                check_base(name, folder, source, model_args)
        self.names = [self.name, *config.adapters]
        self.routes = self._routes(auto, config.service_type)
        self.recipe = (
            _recipe(places, self.tokenizer, config.pooling) if "embedding" in self.routes else EmbeddingRecipe()
        )
        self.is_encoder_decoder = model_config.is_encoder_decoder
        text = build.outline(auto._class_for, source, model_args).config.get_text_config()  # with the overrides
        self.vocabulary = text.vocab_size
        self.context = _context(text, self.tokenizer, config.max_context)  # a small cache may lower it
        self.width = self.recipe.dimensions or getattr(text, "hidden_size", None)  # of an embedding
        self.most_embedded_tokens = config.max_context or self.recipe.most_tokens or self.context
        self.generates = self.routes != {"embedding"}
        if self.generates:
            _check_generation_config(config, source, model_args, self.vocabulary)
        # These two are known once a replica has loaded the model.
        self.generation_configs = {name: transformers.GenerationConfig() for name in (None, *config.adapters)}
        self.pads_embeddings = True

        sizes = {name: getattr(config, name) for name in ("tensor_parallel_size", "pipeline_parallel_size")}
        arguments = {"dtype": config.dtype, **model_args, **sizes}
        load, self.ranks = deployed.loading_call(auto, "from_pretrained_with_parallel", source, arguments)
        can_constrain = "chat" in self.routes and hasattr(self.tokenizer, "backend_tokenizer")
        self.constraints = Constraints(self.tokenizer, self.vocabulary) if can_constrain else None
        if config.weights is not None and not config.fuse:
            raise ValueError(f"weights={config.weights} is for the fused decoding step. Leave it out, or fuse.")
        setup = worker.Setup(
            adapter,
            config.adapters,
            config.fuse,
            self.generates,
            self.constraints,
            config.weights,
            config.generation_config,
        )
        self.setup = [load, packed(worker.prepare, setup)]

    @functools.cached_property
    def logprob_writer(self) -> LogprobWriter:
        return LogprobWriter(self.tokenizer)

    def variant(self, request: protocol.ModelRequest) -> Variant:
        if request.model not in self._by_name:
            models = f"the model {self.name!r}" if len(self.names) == 1 else f"the models {self.names}"
            raise ApiError(f"This server has only {models}.", "model", 404, "model_not_found")
        return self._by_name[request.model]

    def _adapter_variant(self, name: str, folder: str, keeps_template: bool) -> Variant:
        """An adapter that was saved with a tokenizer has that one's chat template and end token."""
        if name in self._by_name:
            raise ValueError(f"adapters.{name} has the name of the model itself. Give it another.")
        check_adapter(name, folder)
        own = _adapter_tokenizer(folder, {})
        if own is None:
            return Variant(name, name, self._by_name[None].chat_format, self.tokenizer.eos_token_id)
        if own.get_vocab() != self.tokenizer.get_vocab():
            raise ValueError(f"adapters.{name} has other tokens than the model. Serve it alone: oslo serve {folder}")
        if keeps_template or not own.chat_template:
            own.chat_template = self.tokenizer.chat_template
        return Variant(name, name, ChatFormat(own), own.eos_token_id)

    def _routes(self, auto: Any, wanted: str | None) -> set[str]:
        possible = {"embedding"} if auto is not oslo.AutoModelForSeq2SeqLM else set()
        if auto is not oslo.AutoModel:
            possible |= {"completions", "chat"} if self.tokenizer.chat_template else {"completions"}
        if wanted and wanted not in possible:
            reason = (
                "its tokenizer has no chat template"
                if "completions" in possible and wanted == "chat"
                else "of its kind"
            )
            raise ValueError(
                f"{self.name} cannot serve {wanted}, because {reason}. It can serve {' and '.join(sorted(possible))}."
            )
        return {wanted} if wanted else possible


def _json(source: str, hub: Hub, name: str) -> Any:
    path = locate(source, name, hub)
    return json.loads(Path(path).read_bytes()) if path else None


def _anywhere(hub: Hub) -> Hub:
    """The options that also hold for another repository than the model's."""
    return {key: value for key, value in hub.items() if key not in ("revision", "subfolder")}


def _source(model: str, hub: Hub) -> tuple[str, str | None]:
    """The weights, and any adapter for them."""
    with naming_what_is_missing(model):
        adapter = None if locate(model, "config.json", hub) else _json(model, hub, "adapter_config.json")
    if not adapter:
        return model, None
    if adapter.get("num_virtual_tokens") or not adapter.get("base_model_name_or_path"):
        raise ValueError(f"The server takes an adapter that names its base and can be merged, as {model} cannot.")
    return adapter["base_model_name_or_path"], os.path.abspath(model) if os.path.exists(model) else model


def _tokenizer(config: DeployConfig, hub: Hub, places: list[tuple[str, Hub]]) -> Any:
    """The one that the config names, or else the adapter's, or else the base's."""
    *adapters, base = places
    if config.tokenizer and config.tokenizer != config.model:
        with naming_what_is_missing(config.tokenizer):
            tokenizer = read_tokenizer(config.tokenizer, _anywhere(hub))
        if tokenizer is None:
            raise ValueError(f"tokenizer is {config.tokenizer}, which is neither a folder nor a hub name with one.")
    else:
        tokenizer = _adapter_tokenizer(*adapters[0]) if adapters else None
        tokenizer = read_tokenizer(*base) if tokenizer is None else tokenizer
        if tokenizer is None:
            raise ValueError(f"{config.model} has no tokenizer. Save one there, or give --tokenizer.")
    tokenizer("a")  # its first call changes its settings, which two threads must not do at once
    return tokenizer


def _adapter_tokenizer(adapter: str, hub: Hub) -> Any:
    """None if it was saved without one."""
    if not locate(adapter, "tokenizer_config.json", hub):
        return None
    tokenizer = read_tokenizer(adapter, hub)
    if tokenizer is None:
        raise ValueError(f"The adapter {adapter} was saved with a tokenizer, which does not load.")
    return tokenizer


def _recipe(places: list[tuple[str, Hub]], tokenizer: Any, pooling: str | None) -> EmbeddingRecipe:
    """An adapter's own, if it has one."""
    source, hub = next((place for place in places[:-1] if _json(*place, "modules.json")), places[-1])
    return read_recipe(source, functools.partial(_json, source, hub), tokenizer, pooling)


def _check_generation_config(config: DeployConfig, source: str, model_args: dict[str, Any], vocabulary: int) -> None:
    """The workers check the one that they get. This spares the wait for the weights."""
    hub = {key: value for key, value in model_args.items() if key in build.HUB_OPTIONS}
    stored = {} if "generation_config" in model_args else generation_settings.stored_in(source, hub)
    settings = transformers.GenerationConfig()
    given = {name: value for name, value in model_args.items() if name in vars(settings)}
    generation_settings.override(settings, stored | given | config.generation_config)
    generation_settings.check(settings, vocabulary)


def _special_tokens(tokenizer: transformers.PreTrainedTokenizerBase) -> dict[int, str]:
    """The text of each token that decoding skips."""
    named = dict(zip(tokenizer.all_special_ids, tokenizer.all_special_tokens, strict=False))
    added = {token: one.content for token, one in tokenizer.added_tokens_decoder.items() if one.special}
    return added if hasattr(tokenizer, "backend_tokenizer") else named


def _auto_class(config: transformers.PreTrainedConfig, service_type: str | None) -> Any:
    if config.is_encoder_decoder:
        return oslo.AutoModelForSeq2SeqLM
    is_encoder = config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(
        config, "is_decoder", False
    )
    has_head = any(
        "Causal" in name or "LMHead" in name or "Generation" in name for name in config.architectures or ["Causal"]
    )
    generates = has_head or service_type in ("chat", "completions")
    return oslo.AutoModelForCausalLM if generates and not is_encoder else oslo.AutoModel


def _context(config: Any, tokenizer: Any, wanted: int | None) -> int:
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    rope = getattr(config, "rope_parameters", None) or {}
    for own in (rope, *rope.values()):  # it may have some for each type of layer
        switches = isinstance(own, dict) and (own.get("rope_type") == "longrope" or "long_mscale" in own)
        if switches and (original := own.get("original_max_position_embeddings")):
            limit = min(limit or original, original)  # past this, one long row would change the frequencies of all
    if limit and limit - 2 == tokenizer.model_max_length:  # RoBERTa's positions start at 2
        limit -= 2
    if wanted and limit and wanted > limit:
        raise ValueError(f"max_context is {wanted}, but the model has {limit} positions.")
    return wanted or limit or _LONGEST
