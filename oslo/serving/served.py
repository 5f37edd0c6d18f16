"""What the server's own process knows of the model, which is all but its weights."""

import json
import os
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto import modeling_auto
from transformers.utils import cached_file

import oslo
from oslo.adapters.base import arguments_for_base
from oslo.checkpoint.source import read_tokenizer
from oslo.data.chat_template import ChatTemplate
from oslo.data.template_source import read_chat_template
from oslo.modeling import build, deployed
from oslo.serving import protocol, worker
from oslo.serving.config import DeployConfig
from oslo.serving.errors import ApiError
from oslo.workers.group import packed

_LONGEST = 4096  # tokens, for a model that states no limit
_POOLING = {"mean": "mean", "mean_tokens": "mean", "cls": "cls", "cls_token": "cls", "lasttoken": "last"}


class Served:
    def __init__(self, config: DeployConfig) -> None:
        if not config.model:
            raise ValueError("Give a model, or a config file that has one.")
        self.name, self._aliases = config.name or config.model, {config.name, config.model}
        self._hub = {key: value for key, value in config.model_args.items() if key in build.HUB_OPTIONS}
        source, adapter = self._source(config.model)
        model_args = arguments_for_base(adapter, config.model_args) if adapter else config.model_args
        base_hub = {key: value for key, value in model_args.items() if key in build.HUB_OPTIONS}
        model_config = build.read_config(source, base_hub, model_args.get("variant"), {})[0]
        auto = _auto_class(model_config, config.service_type)
        self.tokenizer = self._tokenizer((config.tokenizer or config.model, self._hub), (source, base_hub))
        if config.chat_template:
            self.tokenizer.chat_template = read_chat_template(config.chat_template)
        self._templates: dict[bool, ChatTemplate] = {}  # by whether a request has tools
        self.routes = self._routes(auto, config.service_type)
        self.pooling = (config.pooling or self._pooling(source)) if "embedding" in self.routes else "mean"
        self.is_encoder_decoder = model_config.is_encoder_decoder
        text = build.outline(auto._class_for, source, model_args).config.get_text_config()  # with the overrides
        self.vocabulary, self.context = text.vocab_size, _context(text, self.tokenizer, config.max_context)
        self.generation_config: Any = None  # once a replica has loaded it

        sizes = {name: getattr(config, name) for name in ("tensor_parallel_size", "pipeline_parallel_size")}
        arguments = {"dtype": config.dtype, **model_args, **sizes}
        load, self.ranks = deployed.loading_call(auto, "from_pretrained_with_parallel", source, arguments)
        self.setup = [load, packed(worker.prepare, adapter, config.fuse, self.routes != {"embedding"})]

    def _json(self, source: str, name: str) -> Any:
        try:
            path = cached_file(source, name, **self._hub)
            return path and json.loads(Path(path).read_bytes())
        except OSError:
            return None

    def _source(self, model: str) -> tuple[str, str | None]:
        """The weights, and any adapter for them."""
        adapter = None if self._json(model, "config.json") else self._json(model, "adapter_config.json")
        if not adapter:
            return model, None
        if adapter.get("num_virtual_tokens") or not adapter.get("base_model_name_or_path"):
            raise ValueError(f"The server takes an adapter that names its base and can be merged, as {model} cannot.")
        return adapter["base_model_name_or_path"], os.path.abspath(model) if os.path.exists(model) else model

    def _tokenizer(self, *sources: tuple[str, dict[str, Any]]) -> Any:
        """From the first that has one. Each source comes with its hub options."""
        for source, hub in sources:
            if (tokenizer := read_tokenizer(source, hub)) is not None:
                tokenizer("a")  # its first call changes its settings, which two threads must not do at once
                return tokenizer
        raise ValueError(f"{sources[0][0]} has no tokenizer. Save one there, or give --tokenizer.")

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

    def _pooling(self, source: str) -> str:
        """As sentence-transformers has recorded it."""
        steps = {step["type"].rpartition(".")[2]: step["path"] for step in self._json(source, "modules.json") or ()}
        stored = (self._json(source, f"{steps['Pooling']}/config.json") if "Pooling" in steps else None) or {}
        modes = [
            key.removeprefix("pooling_mode_")
            for key, value in stored.items()
            if key.startswith("pooling_mode_") and value
        ]
        modes = modes or [str(stored.get("pooling_mode", "mean"))]
        others = [*steps.keys() - {"Transformer", "Pooling", "Normalize"}, *modes[1:], *{modes[0]} - _POOLING.keys()]
        if others:
            raise ValueError(
                f"{source} makes embeddings with {others[0]}, which oslo lacks. To do without, give --pooling."
            )
        return _POOLING[modes[0]]

    def chat_template(self, has_tools: bool) -> ChatTemplate:
        if has_tools not in self._templates:
            self._templates[has_tools] = ChatTemplate(self.tokenizer, has_tools)
        return self._templates[has_tools]

    def check_name(self, request: protocol.Request) -> None:
        if request.model is not None and request.model not in self._aliases:
            raise ApiError(f"This server has only the model {self.name!r}.", "model", 404, "model_not_found")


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
    if rope.get("rope_type") == "longrope":  # past this, one long row would change the frequencies of all
        limit = rope.get("original_max_position_embeddings", limit)
    if limit and limit - 2 == tokenizer.model_max_length:  # RoBERTa's positions start at 2
        limit -= 2
    if wanted and limit and wanted > limit:
        raise ValueError(f"max_context is {wanted}, but the model has {limit} positions.")
    return wanted or limit or _LONGEST
