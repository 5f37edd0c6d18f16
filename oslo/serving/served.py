"""What the server's own process knows of the model, which is all but its weights."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

import oslo
from oslo.data.chat_template import read_chat_template
from oslo.inference import generation_settings
from oslo.inference.cache_size import fixed_rope_length
from oslo.inference.grammar import Constraints
from oslo.inference.remote import GenerationConfigs, Setup
from oslo.modeling import build, deployed
from oslo.modeling.adapted_source import language_class
from oslo.modeling.classes import AutoMixin
from oslo.modeling.configs import read_config
from oslo.quantization.config import with_quantization
from oslo.serving import protocol
from oslo.serving.chat import ChatFormat
from oslo.serving.config import DeployConfig
from oslo.serving.errors import ApiError
from oslo.serving.model_files import EmbeddingRecipe, ModelFiles, Place, check_adapter, check_base
from oslo.serving.replies import LogprobWriter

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
        files = ModelFiles(config)
        source = files.base.source
        model_config = read_config(*files.base, files.model_args.get("variant"), {})[0]
        dtype = model_config.dtype if config.dtype == "auto" else config.dtype
        model_args = with_quantization(files.model_args, config.quantization, dtype)
        self.tokenizer = files.tokenizer()
        if config.chat_template:
            self.tokenizer.chat_template = read_chat_template(config.chat_template)
        self.special_tokens = _special_tokens(self.tokenizer)
        base = Variant(self.name, None, ChatFormat(self.tokenizer), self.tokenizer.eos_token_id)
        self._by_name = {None: base, config.model: base, self.name: base}
        adapters = {name: files.elsewhere(given) for name, given in config.adapters.items()}
        for name, place in adapters.items():
            check_adapter(name, place)
            if files.adapter is None:  # on a model that is itself an adapter, the base is not the one in any record
                check_base(name, place, source, model_args)
            self._by_name[name] = self._adapter_variant(name, place, keeps_template=bool(config.chat_template))
        self.names = [self.name, *config.adapters]
        folders = [place.adapter_folder() for place in (files.adapter, *adapters.values()) if place]
        auto = _auto_class(model_config, config.service_type, folders)
        self.routes = self._routes(auto, config.service_type)
        self.recipe = files.embedding_recipe(self.tokenizer) if "embedding" in self.routes else EmbeddingRecipe()
        self.is_encoder_decoder = model_config.is_encoder_decoder
        text = build.outline(auto._class_for, source, model_args).config.get_text_config()  # with the overrides
        self.vocabulary = text.vocab_size
        self.context = _context(text, self.tokenizer, config.max_context)  # a small cache may lower it
        self.width = self.recipe.dimensions or getattr(text, "hidden_size", None)  # of an embedding
        self.most_embedded_tokens = config.max_context or self.recipe.most_tokens or self.context
        self.generates = self.routes != {"embedding"}
        if self.generates:  # those that the workers find are checked too, but only after the wait for the weights
            generation_settings.check(files.generation_config(), self.vocabulary)
        # These two are known once a replica has loaded the model.
        self.generation_configs: GenerationConfigs = {None: transformers.GenerationConfig()}
        self.pads_embeddings = True

        sizes = {name: getattr(config, name) for name in ("tensor_parallel_size", "pipeline_parallel_size")}
        arguments = {"dtype": config.dtype, **model_args, **sizes}
        # Gives the call with which a replica's workers load the model, and how many it has. It downloads the weights.
        self.loading_call = partial(deployed.loading_call, auto, "from_pretrained_with_parallel", source, arguments)
        can_constrain = "chat" in self.routes and hasattr(self.tokenizer, "backend_tokenizer")
        self.constraints = Constraints(self.tokenizer, self.vocabulary) if can_constrain else None
        if config.weights is not None and not config.fuse:
            raise ValueError(f"weights={config.weights} is for the fused decoding step. Leave it out, or fuse.")
        self.setup = Setup(
            merged_adapter=files.adapter.adapter_folder() if files.adapter else None,
            adapters={name: place.adapter_folder() for name, place in adapters.items()},
            fuses=config.fuse,
            generates=self.generates,
            constraints=self.constraints,
            weights=config.weights,
            generation_changes=_generation_changes(config, adapters),
        )

    @cached_property
    def logprob_writer(self) -> LogprobWriter:
        return LogprobWriter(self.tokenizer)

    def variant(self, request: protocol.ModelRequest) -> Variant:
        if request.model not in self._by_name:
            models = f"the model {self.name!r}" if len(self.names) == 1 else f"the models {self.names}"
            raise ApiError(f"This server has only {models}.", "model", 404, "model_not_found")
        return self._by_name[request.model]

    def _adapter_variant(self, name: str, place: Place, keeps_template: bool) -> Variant:
        """An adapter that was saved with a tokenizer has that one's chat template and end token."""
        if name in self._by_name:
            raise ValueError(f"adapters.{name} has the name of the model itself. Give it another.")
        own = place.adapter_tokenizer()
        if own is None:
            return Variant(name, name, self._by_name[None].chat_format, self.tokenizer.eos_token_id)
        if own.get_vocab() != self.tokenizer.get_vocab():
            advice = f"Serve it alone: oslo serve {place.source}"
            raise ValueError(f"adapters.{name} has other tokens than the model. {advice}")
        if keeps_template or not own.chat_template:
            own.chat_template = self.tokenizer.chat_template
        return Variant(name, name, ChatFormat(own), own.eos_token_id)

    def _routes(self, auto: type, wanted: str | None) -> set[str]:
        possible = {"embedding"} if auto is not oslo.AutoModelForSeq2SeqLM else set()
        if auto is not oslo.AutoModel:
            possible |= {"completions", "chat"} if self.tokenizer.chat_template else {"completions"}
        if wanted and wanted not in possible:
            lacks_template = "completions" in possible and wanted == "chat"
            reason = "its tokenizer has no chat template" if lacks_template else "of its kind"
            raise ValueError(
                f"{self.name} cannot serve {wanted}, because {reason}. It can serve {' and '.join(sorted(possible))}."
            )
        return {wanted} if wanted else possible


def _generation_changes(config: DeployConfig, adapters: dict[str, Place]) -> dict[str | None, dict[str, Any]]:
    """What each adapter, and the base under None, sets in the base's generation config."""
    changes: dict[str | None, dict[str, Any]] = {None: config.generation_config}
    for name, place in adapters.items():
        own = place.generation_fields()
        own.pop("eos_token_id", None)  # loading the adapter adds them to the base's
        changes[name] = own | config.generation_config
    return changes


def _special_tokens(tokenizer: transformers.PreTrainedTokenizerBase) -> dict[int, str]:
    """The text of each token that decoding skips."""
    named = dict(zip(tokenizer.all_special_ids, tokenizer.all_special_tokens, strict=False))
    added = {token: one.content for token, one in tokenizer.added_tokens_decoder.items() if one.special}
    return added if hasattr(tokenizer, "backend_tokenizer") else named


def _auto_class(
    config: transformers.PreTrainedConfig, service_type: str | None, adapters: list[str]
) -> type[AutoMixin]:
    if config.is_encoder_decoder:
        return oslo.AutoModelForSeq2SeqLM
    is_encoder = config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(
        config, "is_decoder", False
    )
    has_head = any(
        "Causal" in name or "LMHead" in name or "Generation" in name for name in config.architectures or ["Causal"]
    )
    generates = has_head or service_type in ("chat", "completions")
    return language_class(config, adapters) if generates and not is_encoder else oslo.AutoModel


def _context(
    config: transformers.PreTrainedConfig, tokenizer: transformers.PreTrainedTokenizerBase, wanted: int | None
) -> int:
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    if fixed := fixed_rope_length(config):
        limit = min(limit or fixed, fixed)
    if limit and limit - 2 == tokenizer.model_max_length:  # RoBERTa's positions start at 2
        limit -= 2
    if wanted and limit and wanted > limit:
        raise ValueError(f"max_context is {wanted}, but the model has {limit} positions.")
    return wanted or limit or _LONGEST
