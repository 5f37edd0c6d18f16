"""A source that has an adapter stands for its base with that adapter on top, as it does in transformers.

The base is the one that the adapter was trained on, with the same overrides and added tokens.
"""

import dataclasses
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import transformers
from torch import nn
from transformers import GenerationConfig, PreTrainedConfig
from transformers.utils import ADAPTER_CONFIG_NAME, GENERATION_CONFIG_NAME

import oslo
from oslo.checkpoint.adapter_record import FILE, LOCATION, BaseRecord
from oslo.checkpoint.generation import add_stop_tokens, stop_tokens
from oslo.checkpoint.hub import HubOptions, hub_options_in, locate, pinned, without
from oslo.checkpoint.reader import Reader
from oslo.checkpoint.source import ADAPTER_WEIGHTS, base_of_adapter, first_file
from oslo.compat.transformers_private import auto_model_class
from oslo.distributed.axis import Axis
from oslo.distributed.layout import Layout
from oslo.families.vision import takes_images
from oslo.modeling.build import outline
from oslo.modeling.configs import AS_BASE, fields_of
from oslo.modeling.downloads import once_on_each_machine, patiently
from oslo.settings import read_mapping

if TYPE_CHECKING:
    from oslo.modeling.classes import AutoMixin

_RUN_CONFIG = "train_config.yaml"
_PLACE = ("revision", "subfolder")  # the hub options that differ between an adapter and its base
_HEADS = {"CAUSAL_LM": "CausalLM", "SEQ_2_SEQ_LM": "Seq2SeqLM", "SEQ_CLS": "SequenceClassification"}
# Fields that act only in training, or only name things. A model may differ in them and give the same logits.
_KEEP_THE_LOGITS = re.compile(
    r".*(drop|jitter|loss).*|.*_token_id|output_.*|id2label|label2id|problem_type|initializer_range|pretraining_tp"
    r"|gradient_checkpointing"
    r"|quantization_config"  # which does change them, but an adapter is commonly used on its 16-bit base
)


def auto_class(task_type: str | None) -> "type[AutoMixin] | None":
    """The `AutoModel*` class for one of peft's tasks. None if oslo merges no adapter for it."""
    head = _HEADS.get(task_type or "CAUSAL_LM")
    return getattr(oslo, f"AutoModelFor{head}") if head else None


def language_class(config: PreTrainedConfig, adapters: Iterable[str] = ()) -> "type[AutoMixin]":
    """The `AutoModel*` class that continues a text, and in which the adapters in these folders have their names."""
    if not takes_images(config):
        return oslo.AutoModelForCausalLM
    has_text_form = auto_model_class(transformers.AutoModelForCausalLM, config) is not None
    are_of_text_form = all(any(".model.model.layers." in name for name in stored_shapes(one)) for one in adapters)
    return oslo.AutoModelForCausalLM if has_text_form and are_of_text_form else oslo.AutoModelForImageTextToText


def has_adapter(source: str, arguments: Mapping[str, Any]) -> bool:
    """Whether `from_pretrained_with_parallel` puts an adapter on the model, given these arguments."""
    hub = without(hub_options_in(arguments), "force_download")
    return AS_BASE not in arguments and base_of_adapter(source, hub) is not None


def checkpoint_behind(source: str, arguments: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """The source and the arguments that load the model without its adapter, if it has one."""
    return base_and_arguments(source, arguments) if has_adapter(source, arguments) else (source, dict(arguments))


def adapter_folder(adapter: str, hub: HubOptions, world: Axis | None = None) -> str:
    """A local folder with the files of an adapter, which is a folder or a hub name.

    Args:
        world: the ranks that all make this call. The first of each machine downloads.
    """
    hub = pinned(adapter, hub)
    if world is None or os.path.exists(adapter):
        return _download(adapter, hub)
    once_on_each_machine(partial(_download, adapter, hub), world)
    return patiently(partial(_download, adapter, without(hub, "force_download")), world)


def _download(adapter: str, hub: HubOptions) -> str:
    config_file = locate(adapter, ADAPTER_CONFIG_NAME, hub)
    if config_file is None:
        raise FileNotFoundError(f"{adapter} is not an adapter: it has no {ADAPTER_CONFIG_NAME}.")
    if first_file(adapter, ADAPTER_WEIGHTS, hub) is None:
        raise FileNotFoundError(f"The adapter {adapter} has no weights: it has no {' or '.join(ADAPTER_WEIGHTS)}.")
    for name in (FILE, _RUN_CONFIG, GENERATION_CONFIG_NAME):
        locate(adapter, name, hub)
    return os.path.dirname(config_file)


def base_and_arguments(adapter: str, given: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """The adapter's base, and `arguments_for_base`.

    Here the `subfolder` given is the adapter's, and so is the `revision` unless the adapter is a folder.
    """
    hub = without(hub_options_in(given), "force_download")
    folder = adapter_folder(adapter, hub)
    base = str(base_of_adapter(adapter, hub))
    if base != adapter:
        given = without(dict(given), *(["subfolder"] if os.path.isdir(adapter) else _PLACE))
    return base, arguments_for_base(folder, given, base)


def arguments_for_base(adapter: str, given: Mapping[str, Any], base: str | None = None) -> dict[str, Any]:
    """The arguments of `from_pretrained_with_parallel` that load an adapter's base as it was trained.

    Args:
        adapter: a folder or a hub name.
        given: the user's own arguments, which prevail. Their `revision` and `subfolder` are the base's.
        base: the checkpoint to be loaded. By default, the one that the adapter names.
    """
    folder = Path(adapter_folder(adapter, options_for_adapter(given)))
    peft_config = json.loads((folder / ADAPTER_CONFIG_NAME).read_bytes())
    named_base = peft_config.get("base_model_name_or_path")
    base = base or named_base
    record = _record(folder)
    if record.changed_base and record.changed_base == base:
        raise ValueError(
            f"{adapter} was trained after another adapter had been merged into {record.changed_base}. Save that "
            f"merged model, and name it as base_model_name_or_path in {ADAPTER_CONFIG_NAME}."
        )

    arguments = {} if (folder / FILE).is_file() else _arguments_of_run(folder)
    if peft_config.get("revision"):
        arguments["revision"] = peft_config["revision"]
    arguments |= record.location
    if base != named_base:  # a copy of it, or a relative, has revisions and folders of its own
        arguments = without(arguments, *LOCATION)
    if generation_config := _generation_config(folder):
        arguments["generation_config"] = generation_config
    arguments |= given

    named = set(_names_in(given))
    changes = {name: value for name, value in record.config.items() if _field(name) not in named}
    tokens = changes.get("vocab_size") or changes.get("text_config.vocab_size")
    if not record.config:  # stock peft leaves no record, but its file shows whether tokens were added
        tokens = _added_vocabulary(folder, peft_config.get("task_type"), base, arguments)
    if tokens:
        arguments.setdefault("resize_token_embeddings", tokens)
    if any(_field(name) == "id2label" for name in changes):  # the adapter brings a head of another size
        arguments.setdefault("ignore_mismatched_sizes", True)
    return arguments | {AS_BASE: changes}


def options_for_adapter(base_arguments: Mapping[str, Any]) -> HubOptions:
    """Those of a base's hub options that serve to find its adapter too, such as the token."""
    return without(hub_options_in(base_arguments), *_PLACE, "force_download")


def prepare_for_adapter(model: nn.Module, folder: str) -> None:
    """Refuses a model whose logits would not be the trained model's, and gives it the adapter's stop tokens."""
    config = getattr(model, "config", None)
    if not isinstance(config, PreTrainedConfig):
        return
    fields = fields_of(config)
    for name, value in _record(Path(folder)).config.items():
        if fields.get(name) != value and _changes_logits(name, config):
            argument = "resize_token_embeddings" if _field(name).startswith("vocab_size") else name
            raise ValueError(
                f"The adapter {folder} was trained with {name}={value!r}, and this model has {fields.get(name)!r}. "
                f"Load the model with {argument}={value!r}. To do without it, remove it from the adapter's {FILE}."
            )
    generation_config = _generation_config(Path(folder))
    if generation_config and (own := getattr(model, "generation_config", None)):
        add_stop_tokens(own, stop_tokens(generation_config))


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


def _record(folder: Path) -> BaseRecord:
    return BaseRecord.read(folder / FILE) if (folder / FILE).is_file() else BaseRecord()


def _arguments_of_run(folder: Path) -> dict[str, Any]:
    """For an adapter that `oslo train` left without a record: the run's `model_args` that describe the model."""
    path = folder / _RUN_CONFIG
    model_args = (read_mapping(path).get("model_args") or {}) if path.is_file() else {}
    of_process = {field.name for field in dataclasses.fields(Layout)} - {"resize_token_embeddings"}
    of_process |= {"dtype", "torch_dtype", "attn_implementation", "cache_dir", "force_download"}
    return without(model_args, *of_process)


def _generation_config(folder: Path) -> GenerationConfig | None:
    return GenerationConfig.from_pretrained(folder) if (folder / GENERATION_CONFIG_NAME).is_file() else None


def stored_shapes(folder: str | Path) -> dict[str, tuple[int, ...]]:
    return Reader([str(first_file(str(folder), ADAPTER_WEIGHTS, {}))]).shapes


def _added_vocabulary(folder: Path, task_type: str | None, base: str | None, arguments: dict[str, Any]) -> int | None:
    """The rows of an embedding or a language-model head in the adapter's file, if the base has another number."""
    shapes = {name.replace(".base_layer.", "."): shape for name, shape in stored_shapes(folder).items()}
    auto = auto_class(task_type)
    if not (base and auto) or all("lora_" in name for name in shapes):
        return None
    model = outline(auto._class_for, base, arguments)
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    for name, module in model.named_modules():
        shape = shapes.get(f"base_model.model.{name}.weight")
        if module in ends and shape and shape[0] != len(module.get_parameter("weight")):
            return shape[0]
    return None
