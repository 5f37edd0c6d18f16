"""The model that a config describes."""

import copy
import warnings
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from oslo.adapters.targets import first_release_targets
from oslo.compat.wrapped import model_in
from oslo.distributed import ds_config, startup
from oslo.distributed.collectives import all_gather_objects
from oslo.distributed.layout import Layout
from oslo.modeling.adapted_source import (
    adapter_folder,
    arguments_for_base,
    checkpoint_behind,
    has_adapter,
    options_for_adapter,
)
from oslo.modeling.build import outline
from oslo.modeling.classes import parallelize
from oslo.modeling.low_precision import dequantize_for, dequantize_for_saved
from oslo.modeling.mixin import ParallelMixin
from oslo.modeling.passes import check_layout
from oslo.parallel.activations.offload import OffloadingBlock
from oslo.parallel.activations.tiles import Tiled
from oslo.quantization.config import is_quantized, with_quantization
from oslo.training import precision, vision
from oslo.training.adapter_config import adapter_config, image_parts
from oslo.training.checkpoints import state_file
from oslo.training.data import tokenizer_setup
from oslo.training.presets import PeftType
from oslo.training.state import TrainedModel

if TYPE_CHECKING:
    from peft import PeftModel

    from oslo.training.config import TrainConfig

LONGEST = 4096  # tokens in a record, unless the config says


def layout_arguments(config: "TrainConfig") -> dict[str, Any]:
    return config.layout.arguments() | {"seed": config.seed, "fsdp_param_dtype": precision.gathered_dtype(config)}


def model_arguments(config: "TrainConfig") -> dict[str, Any]:
    """`model_args`, on top of those with which a saved adapter's base was loaded."""
    given = with_quantization(config.model_args, config.quantization, precision.weight_dtype(config))
    return arguments_for_base(config.adapter, given, config.model) if config.adapter else given


def check_process_count(config: "TrainConfig") -> None:
    needed = config.layout.replica_size * (config.dp_size or 0)
    running = startup.world_size()
    if needed and needed != running:
        with_context = " x cp_size" if config.cp_size > 1 else ""
        raise ValueError(
            f"tp_size x pp_size{with_context} x dp_size needs {needed} processes, but there are {running}. "
            f"Start it with `torchrun --nproc-per-node {needed}`, or leave dp_size out."
        )


def check_source(config: "TrainConfig") -> None:
    if not config.model:
        raise ValueError("The config names no model. Use TrainConfig.from_pretrained(name), or set config.model.")
    if not config.adapter and has_adapter(config.model, config.model_args):
        base, _ = checkpoint_behind(config.model, config.model_args)
        raise ValueError(
            f"{config.model} has an adapter. To train that further, set model to {base} and adapter to {config.model}. "
            "To train the result in full, run oslo merge first."
        )


def checked_outline(config: "TrainConfig") -> PreTrainedModel:
    """The whole model without weights, once it has shown no fault in the layout or the adapter's arguments."""
    check_source(config)
    arguments = layout_arguments(config) | model_arguments(config)
    layout = Layout.take_from(arguments)
    model = outline(lambda found: vision.auto_class(config, found)._class_for(found), config.model, arguments)
    check_layout(model, layout)
    if is_quantized(model.config) and config.peft_type == PeftType.ALL:
        raise ValueError(f"{config.model} is quantized, so only an adapter can be trained. Set peft_type to LoRA.")
    return model


def with_resumed_targets(config: "TrainConfig", whole: PreTrainedModel, folder: Path) -> "TrainConfig":
    """With oslo 0.1's default LoRA targets, if the config names none and the folder's latest checkpoint has those."""
    if config.peft_type != PeftType.LoRA or config.adapter or (config.peft_config or {}).get("target_modules"):
        return config
    try:
        saved = state_file.read(state_file.find(folder)).record.get("adapter_config", {}).get("target_modules")
    except OSError:  # there is no checkpoint, or the trainer will say what is wrong with it
        return config
    from oslo.adapters.outline import Outline

    targets = first_release_targets(whole, image_parts(config))
    earlier = config.model_copy(update={"peft_config": (config.peft_config or {}) | targets})
    if not isinstance(saved, list):
        return earlier if saved == targets["target_modules"] else config
    with suppress(ValueError), warnings.catch_warnings(action="ignore"):  # for some types peft lists a pattern's names
        resolved = Outline(whole, adapter_config(earlier, whole), "default", copy.deepcopy(whole)).config
        if set(saved) == set(vars(resolved)["target_modules"] or ()):
            return earlier
    return config


def grown_vocabulary(
    config: "TrainConfig", whole: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None
) -> int | None:
    """The size to which the embedding is resized while it is loaded, if it is. Spare rows are used up first."""
    needed = tokenizer_setup.vocabulary_size(tokenizer) if tokenizer is not None and config.add_tokens else 0
    chosen = model_arguments(config).get("resize_token_embeddings")
    if chosen and chosen < needed:
        fixed_by = "The adapter's vocabulary" if config.adapter else "resize_token_embeddings"
        raise ValueError(f"{fixed_by} is {chosen}, but with add_tokens there are {needed} tokens.")
    return chosen or (needed if needed > whole.config.get_text_config().vocab_size else None)


def _embedding_names(whole: PreTrainedModel) -> list[str]:
    """Of the embedding and the head, as `modules_to_save` takes them."""
    ends = (whole.get_input_embeddings(), whole.get_output_embeddings())
    return [name for name, module in whole.named_modules() if any(module is end for end in ends)]


def check_added_tokens(model: nn.Module, base: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
    """Checks that a model, however it was built, has rows for the tokenizer's added tokens and trains them."""
    needed = tokenizer_setup.vocabulary_size(tokenizer)
    rows = base.config.get_text_config().vocab_size
    if needed > rows:
        raise ValueError(
            f"With add_tokens there are {needed} tokens, and the model has {rows}. Make it with config.build_model(), "
            f"or load it with resize_token_embeddings={needed}."
        )
    adapter = getattr(model, "active_peft_config", None)
    trained = getattr(adapter, "modules_to_save", None) or getattr(adapter, "trainable_token_indices", None)
    if adapter is not None and not trained:
        raise ValueError(
            "This adapter leaves the embedding as it is, so it cannot train add_tokens. Start a new one with "
            "config.build_model(), or name the embedding and the head in its modules_to_save."
        )


def _must_load_on_host(config: "TrainConfig", whole: PreTrainedModel) -> bool:
    """Whether ZeRO 3 is to partition weights of which a rank's share would crowd its GPU before that."""
    if ds_config.section(config.ds_config, "zero_optimization").get("stage") != 3 or not torch.cuda.is_available():
        return False
    share = whole.num_parameters() * precision.weight_dtype(config).itemsize / config.tp_size
    return share > torch.cuda.get_device_properties(0).total_memory / 2


def build_model(config: "TrainConfig") -> TrainedModel:
    check_process_count(config)
    whole = checked_outline(config)
    config = with_resumed_targets(config, whole, Path(config.output_dir))
    adapter = None if config.adapter else adapter_config(config, whole)
    arguments = {"dtype": precision.weight_dtype(config)} | layout_arguments(config) | model_arguments(config)
    if _must_load_on_host(config, whole):
        arguments.setdefault("device_map", "cpu")
    if config.add_tokens:
        tokenizer = tokenizer_setup.build_tokenizer(config)
        if size := grown_vocabulary(config, whole, tokenizer):
            arguments["resize_token_embeddings"] = size
        if adapter is not None:
            own = list(adapter.modules_to_save or ())
            missing = [name for name in _embedding_names(whole) if not name.endswith(tuple(own))]
            adapter.modules_to_save = own + missing
    if config.adapter:
        arguments.setdefault(
            "dequantize", dequantize_for_saved(adapter_folder(config.adapter, options_for_adapter(arguments)))
        )
    elif adapter is not None:
        arguments.setdefault("dequantize", dequantize_for(adapter.to_dict()))
    model = vision.auto_class(config, whole.config).from_pretrained_with_parallel(config.model, **arguments)
    if config.fuse:
        try:
            model.fuse()
        except ValueError as error:
            if "fuse" in config.model_fields_set:
                raise
            warnings.warn(f"The model trains unfused. {error}", stacklevel=3)
    if config.adapter or adapter:
        from oslo.adapters import attach
        from oslo.adapters.lora import multiply_in_input_dtype

        if config.adapter and config.peft_config:
            warnings.warn(f"peft_config has no effect: {config.adapter} keeps its own settings.", stacklevel=3)
        if config.adapter:
            model = attach.load_peft_model(model, config.adapter, is_trainable=True, **options_for_adapter(arguments))
        elif adapter is not None:
            model = attach.get_peft_model(model, adapter)
        multiply_in_input_dtype(model)
    if config.freeze_tower:
        vision.freeze_tower(model_in(model))
    return model.train()


def virtual_tokens(model: nn.Module) -> int:
    """How many an adapter puts before each row of inputs."""
    adapter = getattr(model, "active_peft_config", None)
    return adapter.num_virtual_tokens if adapter is not None and adapter.is_prompt_learning else 0


def positions(model: "PreTrainedModel | PeftModel") -> int:
    """For the tokens of a row."""
    return (getattr(model.config.get_text_config(), "max_position_embeddings", None) or LONGEST) - virtual_tokens(model)


def length_limit(config: "TrainConfig", model: "PreTrainedModel | PeftModel", reserved: int = 0) -> int:
    """Tokens in a record. Rotary positions go on past the config's number, but a table of them ends."""
    text = model.config.get_text_config()
    room = positions(model) - reserved
    has_table = hasattr(text, "max_position_embeddings") and not getattr(text, "rope_parameters", None)
    if config.max_seq_len and config.max_seq_len > room and has_table:
        raise ValueError(f"max_seq_len is {config.max_seq_len}, but this model has positions for {room} tokens.")
    return config.max_seq_len or min(room, LONGEST)


def parallel_base(model: nn.Module, config: "TrainConfig") -> ParallelMixin:
    """The transformers model itself, inside any adapter."""
    if not isinstance(model, PreTrainedModel) and not hasattr(type(model), "gather_adapter"):
        raise TypeError(
            f"The Trainer takes a transformers model, or one from oslo.get_peft_model on a parallel model, not this "
            f"{type(model).__name__}. config.build_model() makes either."
        )
    if isinstance(model, PreTrainedModel) and getattr(model, "mpu", None) is None:
        check_process_count(config)
        parallelize(model, **layout_arguments(config))
    base: ParallelMixin = model_in(model)
    mesh = base._placed().mesh
    axes = {"tp": mesh.tensor, "pp": mesh.pipeline, "cp": mesh.context, "ep": mesh.expert, "dp": mesh.data}
    for kind, axis in axes.items():
        name = f"{kind}_size"
        if name in config.model_fields_set and getattr(config, name) not in (None, axis.size):
            raise ValueError(
                f"The config has {name}={getattr(config, name)}, but the model was built with {axis.size}."
            )
    if config.fsdp and not base._has_fsdp:
        raise ValueError("The config has fsdp, but the model was built without it. Load it with fsdp=True.")
    for name, mixin in (("offload_activations", OffloadingBlock), ("mlp_tile_size", Tiled)):
        has_it = any(isinstance(module, mixin) for module in base.modules())
        if getattr(config, name) and not any(all_gather_objects(has_it, mesh.world)):
            raise ValueError(f"The config has {name}, but the model was built without it. Pass it while loading.")
    biases = base._placed().router_biases
    if "router_bias_rate" in config.model_fields_set and config.router_bias_rate != (biases.rate if biases else 0):
        raise ValueError(
            f"The config has router_bias_rate={config.router_bias_rate}, but the model was built with "
            f"{biases.rate if biases else 0}. Pass it while loading."
        )
    if config.freeze_tower:  # for a model that the user has built
        vision.freeze_tower(base)
    if config.quantization and not is_quantized(base.config):
        raise ValueError("The config has quantization, but the model was built without. Use config.build_model().")
    if is_quantized(base.config) and base is model:
        raise ValueError("The model is quantized, so only an adapter can be trained. Add one with oslo.get_peft_model.")
    return base
