"""The model that a config describes."""

import warnings
from typing import Any

import transformers

import oslo
from oslo.distributed import startup
from oslo.families import anatomy_of, verified
from oslo.modeling.build import outline
from oslo.modeling.classes import parallelize
from oslo.modeling.layout import Layout
from oslo.modeling.mixin import model_in
from oslo.training import precision
from oslo.training.adapter_config import adapter_config
from oslo.training.options import TrainOptions

LONGEST = 4096  # tokens in a record, unless the config says


def layout_arguments(config: TrainOptions) -> dict[str, Any]:
    return {
        "tensor_parallel_size": config.tp_size,
        "pipeline_parallel_size": config.pp_size,
        "micro_batch_size": config.pipeline_micro_batch_size,
        "pipeline_schedule": config.pipeline_schedule,
        "sequence_parallel": config.sequence_parallel,
        "seed": config.seed,
    }


def check_process_count(config: TrainOptions) -> None:
    needed, running = config.tp_size * config.pp_size * (config.dp_size or 0), startup.world_size()
    if needed and needed != running:
        raise ValueError(
            f"tp_size x pp_size x dp_size needs {needed} processes, but there are {running}. "
            f"Start it with `torchrun --nproc-per-node {needed}`, or leave dp_size out."
        )


def checked_outline(config: TrainOptions) -> transformers.PreTrainedModel:
    """The whole model without weights, once it has shown no fault in the layout or the adapter's arguments."""
    if not config.model:
        raise ValueError("The config names no model. Use TrainConfig.from_pretrained(name), or set config.model.")
    arguments = layout_arguments(config) | config.model_args
    layout = Layout.take_from(arguments)
    model = outline(oslo.AutoModelForCausalLM._class_for, config.model, arguments)
    layout.check_model(model)
    return model


def build_model(config: TrainOptions) -> Any:
    check_process_count(config)
    whole = checked_outline(config)
    adapter = None if config.adapter else adapter_config(config, whole)
    arguments = {"dtype": precision.weight_dtype(config)} | layout_arguments(config) | config.model_args
    model = oslo.AutoModelForCausalLM.from_pretrained_with_parallel(config.model, **arguments)
    if config.fuse:
        try:
            verified.require(anatomy_of(whole), ["fused"])
        except ValueError as error:
            if "fuse" in config.model_fields_set:
                raise
            warnings.warn(f"The model trains unfused. {error}", stacklevel=3)
        else:
            model.fuse()
    if config.adapter or adapter:
        from oslo.adapters import attach
        from oslo.adapters.lora import read_inputs_as_they_are

        if config.adapter:
            model = attach.load_peft_model(model, config.adapter, is_trainable=True)
        else:
            model = attach.get_peft_model(model, adapter)
        read_inputs_as_they_are(model)
    return model.train()


def virtual_tokens(model: Any) -> int:
    """How many an adapter puts before each row of inputs."""
    adapter = getattr(model, "active_peft_config", None)
    return adapter.num_virtual_tokens if adapter is not None and adapter.is_prompt_learning else 0


def positions(model: Any) -> int:
    """For the tokens of a row."""
    return (getattr(model.config.get_text_config(), "max_position_embeddings", None) or LONGEST) - virtual_tokens(model)


def length_limit(config: TrainOptions, model: Any, reserved: int = 0) -> int:
    """Tokens in a record. Rotary positions go on past the config's number, but a table of them ends."""
    text, room = model.config.get_text_config(), positions(model) - reserved
    has_table = hasattr(text, "max_position_embeddings") and not getattr(text, "rope_parameters", None)
    if config.max_seq_len and config.max_seq_len > room and has_table:
        raise ValueError(f"max_seq_len is {config.max_seq_len}, but this model has positions for {room} tokens.")
    return config.max_seq_len or min(room, LONGEST)


def parallel_base(model: Any, config: TrainOptions) -> Any:
    """The transformers model itself, inside any adapter."""
    if not isinstance(model, transformers.PreTrainedModel) and not hasattr(type(model), "gather_adapter"):
        raise TypeError(
            f"The Trainer takes a transformers model, or one from oslo.get_peft_model on a parallel model, not this "
            f"{type(model).__name__}. config.build_model() makes either."
        )
    if getattr(model, "mpu", None) is None:
        check_process_count(config)
        parallelize(model, **layout_arguments(config))
    for name, axis in (("tp_size", model.mpu.tensor), ("pp_size", model.mpu.pipeline), ("dp_size", model.mpu.data)):
        if name in config.model_fields_set and getattr(config, name) not in (None, axis.size):
            raise ValueError(
                f"The config has {name}={getattr(config, name)}, but the model was built with {axis.size}."
            )
    return model_in(model)
