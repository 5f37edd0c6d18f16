"""The base that a saved adapter needs: the one that it was trained on, with the same overrides and added tokens."""

import dataclasses
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from transformers import GenerationConfig, PreTrainedConfig
from transformers.utils import GENERATION_CONFIG_NAME

from oslo.adapters.record import FILE, LOCATION, BaseRecord
from oslo.checkpoint.generation import add_stop_tokens, stop_tokens
from oslo.checkpoint.reader import Reader
from oslo.checkpoint.source import locate
from oslo.families.vision import vision_of
from oslo.modeling.build import HUB_OPTIONS, outline
from oslo.modeling.classes import lookup
from oslo.modeling.config_changes import CONFIG_CHANGES, fields_of
from oslo.modeling.layout import Layout
from oslo.settings import read_mapping

_ADAPTER_CONFIG = "adapter_config.json"
_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_HEADS = {"CAUSAL_LM": "CausalLM", "SEQ_2_SEQ_LM": "Seq2SeqLM", "SEQ_CLS": "SequenceClassification"}
# Fields that act only in training, or only name things. A model may differ in them and give the same logits.
_KEEP_THE_LOGITS = re.compile(
    r".*(drop|jitter|loss).*|.*_token_id|output_.*|id2label|label2id|problem_type|initializer_range|pretraining_tp"
    r"|gradient_checkpointing"
    r"|quantization_config"  # which does change them, but an adapter is commonly used on its 16-bit base
)


def auto_class(task_type: str | None) -> Any:
    """The `AutoModel*` class for one of peft's tasks. None if oslo merges no adapter for it."""
    head = _HEADS.get(task_type or "CAUSAL_LM")
    return lookup(f"AutoModelFor{head}") if head else None


def auto_class_for_merging(adapter: str, task_type: str | None, base: PreTrainedConfig) -> Any:
    """As `auto_class`, but with the image tower if the adapter's names show that its model had one."""
    auto = auto_class(task_type)
    if auto is not lookup("AutoModelForCausalLM") or vision_of(base) is None:
        return auto
    path = next(filter(None, (locate(adapter, name, {}) for name in _WEIGHT_FILES)), None)
    is_of_text_form = path is not None and any(".model.model.layers." in name for name in Reader([path]).shapes)
    return auto if is_of_text_form else lookup("AutoModelForImageTextToText")


def arguments_for_base(adapter: str, given: Mapping[str, Any], base: str | None = None) -> dict[str, Any]:
    """The arguments of `from_pretrained_with_parallel` that load an adapter's base as it was trained.

    Args:
        adapter: a folder or a hub name.
        given: the user's own arguments, which prevail. Their `revision` and `subfolder` are the base's.
        base: the checkpoint to be loaded. By default, the one that the adapter names.
    """
    hub = {name: given[name] for name in HUB_OPTIONS if name in given and name not in ("revision", "subfolder")}
    config_file = locate(adapter, _ADAPTER_CONFIG, hub)
    if config_file is None:
        raise FileNotFoundError(f"{adapter} is not an adapter: it has no {_ADAPTER_CONFIG}.")
    peft_config = json.loads(Path(config_file).read_bytes())
    named_base = peft_config.get("base_model_name_or_path")
    base = base or named_base
    record = _record(adapter, hub)
    if record.changed_base and record.changed_base == base:
        raise ValueError(
            f"{adapter} was trained after another adapter had been merged into {record.changed_base}. Save that "
            f"merged model, and name it as base_model_name_or_path in {_ADAPTER_CONFIG}."
        )

    arguments = {} if locate(adapter, FILE, hub) else _arguments_of_run(adapter, hub)
    if peft_config.get("revision"):
        arguments["revision"] = peft_config["revision"]
    arguments |= record.location
    if base != named_base:  # a copy of it, or a relative, has revisions and folders of its own
        arguments = {name: value for name, value in arguments.items() if name not in LOCATION}
    if generation_config := _generation_config(adapter, hub):
        arguments["generation_config"] = generation_config
    arguments |= given

    named = set(_names_in(given))
    changes = {name: value for name, value in record.config.items() if _field(name) not in named}
    tokens = changes.get("vocab_size") or changes.get("text_config.vocab_size")
    if not record.config:  # stock peft leaves no record, but its file shows whether tokens were added
        tokens = _added_vocabulary(adapter, hub, auto_class(peft_config.get("task_type")), base, arguments)
    if tokens:
        arguments.setdefault("resize_token_embeddings", tokens)
    if any(_field(name) == "id2label" for name in changes):  # the adapter brings a head of another size
        arguments.setdefault("ignore_mismatched_sizes", True)
    return arguments | {CONFIG_CHANGES: changes}


def prepare_for_adapter(model: Any, adapter: str, options: Mapping[str, Any]) -> None:
    """Refuses a model whose logits would not be the trained model's, and gives it the adapter's stop tokens."""
    if not isinstance(getattr(model, "config", None), PreTrainedConfig):
        return
    hub = {name: value for name, value in options.items() if name in HUB_OPTIONS}
    if locate(adapter, _ADAPTER_CONFIG, hub) is None:
        return  # for peft to report
    fields = fields_of(model.config)
    for name, value in _record(adapter, hub).config.items():
        if fields.get(name) != value and _changes_logits(name, model.config):
            argument = "resize_token_embeddings" if _field(name) == "vocab_size" else name
            raise ValueError(
                f"The adapter {adapter} was trained with {name}={value!r}, and this model has {fields.get(name)!r}. "
                f"Load the model with {argument}={value!r}. To do without it, remove it from the adapter's {FILE}."
            )
    generation_config = _generation_config(adapter, hub)
    if generation_config and getattr(model, "generation_config", None):
        add_stop_tokens(model.generation_config, stop_tokens(generation_config))


def _field(name: str) -> str:
    return name.rpartition(".")[2]


def _names_in(arguments: Mapping[str, Any]) -> Iterator[str]:
    """The fields that some overrides set, at any depth."""
    for name, value in arguments.items():
        yield "rope_parameters" if name == "rope_scaling" else name
        if isinstance(value, Mapping):
            yield from _names_in(value)


def _changes_logits(name: str, config: PreTrainedConfig) -> bool:
    if _field(name) == "max_position_embeddings":  # only scaled RoPE reads it
        rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
        return rope.get("rope_type") != "default"
    return not _KEEP_THE_LOGITS.fullmatch(_field(name))


def _record(adapter: str, hub: dict[str, Any]) -> BaseRecord:
    path = locate(adapter, FILE, hub)
    return BaseRecord.read(Path(path)) if path else BaseRecord()


def _arguments_of_run(adapter: str, hub: dict[str, Any]) -> dict[str, Any]:
    """For an adapter that `oslo train` left without a record: the run's `model_args` that describe the model."""
    path = locate(adapter, "train_config.yaml", hub)
    model_args = (read_mapping(path).get("model_args") or {}) if path else {}
    of_process = {field.name for field in dataclasses.fields(Layout)} - {"resize_token_embeddings"}
    of_process |= {"dtype", "torch_dtype", "attn_implementation", "cache_dir", "force_download"}
    return {name: value for name, value in model_args.items() if name not in of_process}


def _generation_config(adapter: str, hub: dict[str, Any]) -> GenerationConfig | None:
    path = locate(adapter, GENERATION_CONFIG_NAME, hub)
    return GenerationConfig.from_pretrained(Path(path).parent) if path else None


def _added_vocabulary(
    adapter: str, hub: dict[str, Any], auto: Any, base: str | None, arguments: dict[str, Any]
) -> int | None:
    """The rows of an embedding or a language-model head in the adapter's file, if the base has another number."""
    path = next(filter(None, (locate(adapter, name, hub) for name in _WEIGHT_FILES)), None)
    if not (base and auto and path):
        return None
    shapes = {name.replace(".base_layer.", "."): shape for name, shape in Reader([path]).shapes.items()}
    if all("lora_" in name for name in shapes):
        return None
    model = outline(auto._class_for, base, arguments)
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    for name, module in model.named_modules():
        shape = shapes.get(f"base_model.model.{name}.weight")
        if module in ends and shape and shape[0] != len(module.weight):
            return shape[0]
    return None
