"""Which settings may change when a run resumes, and how the stored ones are compared with the present ones.

A field that is not listed here may not change, so a new one fails closed.
"""

import json
from collections.abc import Collection, Mapping
from enum import Enum
from typing import Any

from oslo.distributed import ds_config
from oslo.training.config import TrainConfig

# A change takes effect from the resumed step on. Some are bound further: the global batch must stay, DeepSpeed's state
# holds the layout and the precision, and not every scheduler can follow a new rate.
APPLIED = frozenset(
    {
        *("tp_size", "pp_size", "dp_size", "pipeline_micro_batch_size", "pipeline_schedule", "sequence_parallel"),
        *("train_micro_batch_size", "gradient_accumulation_steps", "fuse", "gradient_checkpointing", "precision"),
        *("train_epochs", "max_steps", "learning_rate", "lr_scheduler_type", "warmup_steps", "max_grad_norm"),
        *("eval_data", "eval_batch_size", "eval_on_start", "eval_per_n_steps", "eval_per_n_epochs", "best_metric"),
        *("output_dir", "save_per_n_steps", "keep_checkpoints", "load_best_at_end", "save_dtype", "report_to"),
        *("fsdp", "fsdp_shard_size", "fsdp_cpu_offload", "async_save", "log_per_n_steps"),
        *("cp_size", "ep_size", "offload_activations", "mlp_tile_size", "device_tflops", "profile_steps"),
        *("strict_limits", "extras"),
    }
)
# What these lead to is compared in their place, so that a file or a folder may move.
DATA_SOURCES = frozenset(
    {
        *("data", "data_format", "data_encoding", "ignore_fields", "trainset_rate"),
        *("tokenizer", "chat_template", "template_date", "max_seq_len"),
    }
)
MODEL_SOURCES = frozenset({"model", "model_args", "adapter", "peft_type", "peft_config", "ds_config", "quantization"})

# Keys of ds_config, at any depth, that change only speed, memory or reporting, or that mirror a field of the config.
_APPLIED_IN_DEEPSPEED = frozenset(
    {
        *("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"),
        *("stage", "bf16", "lr", "compute_grad_norm", "zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer"),
        *("reduce_bucket_size", "allgather_bucket_size", "allgather_partitions", "reduce_scatter", "overlap_comm"),
        *("contiguous_gradients", "offload_optimizer", "offload_param", "aio", "stage3_prefetch_bucket_size"),
        *("stage3_param_persistence_threshold", "stage3_max_live_parameters", "stage3_max_reuse_distance"),
        *("stage3_gather_16bit_weights_on_model_save", "steps_per_print", "wall_clock_breakdown", "memory_breakdown"),
        *("dump_state", "flops_profiler", "comms_logger", "tensorboard", "wandb", "csv_monitor", "comet"),
    }
)
# Of a transformers config and a peft config: where it was loaded from, and what has no effect on the next step.
IGNORED_IN_MODEL = frozenset(
    {
        *("_name_or_path", "transformers_version", "architectures", "dtype", "torch_dtype", "use_cache"),
        *("return_dict", "output_attentions", "output_hidden_states", "bos_token_id", "eos_token_id", "pad_token_id"),
        "problem_type",  # which a classifier fills in at its first call
    }
)
IGNORED_IN_ADAPTER = frozenset(
    {"base_model_name_or_path", "revision", "peft_version", "auto_mapping", "inference_mode", "tokenizer_name_or_path"}
)


def fixed_settings(config: TrainConfig) -> dict[str, Any]:
    """The fields that a resume must leave as they are."""
    names = TrainConfig.model_fields.keys() - APPLIED - DATA_SOURCES - MODEL_SOURCES
    return config.model_dump(mode="json", include=names)


def data_sources(config: TrainConfig) -> dict[str, Any]:
    """The fields to name when the data turns out to be different."""
    return config.model_dump(mode="json", include=set(DATA_SOURCES))


def fixed_deepspeed_settings(config: TrainConfig) -> dict[str, Any]:
    """The rest of ds_config, under dotted names."""
    settings = flattened(comparable(ds_config.engine_settings(config.ds_config), _APPLIED_IN_DEEPSPEED))
    settings.pop("fp16.enabled", None)  # the precision is compared, wherever it was given
    if ds_config.section(config.ds_config, "scheduler"):  # which restores its rates, and follows no new one
        given = ds_config.section(config.ds_config, "optimizer", "params")
        settings["scheduler.learning_rate"] = given.get("lr", config.learning_rate)
    return settings


def comparable(value: Any, without: Collection[str] = ()) -> Any:
    """The value as JSON returns it, less the keys in `without` at any depth. Of an unknown object, only its type."""
    if isinstance(value, Enum):
        value = value.value
    if isinstance(value, Mapping):
        return {str(key): comparable(item, without) for key, item in value.items() if key not in without}
    if isinstance(value, set | frozenset):
        return sorted((comparable(item, without) for item in value), key=json.dumps)
    if isinstance(value, list | tuple):
        return [comparable(item, without) for item in value]
    if isinstance(value, bool | int | float | str | None):
        return value
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__


def flattened(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested mappings as one, with dotted names."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat |= flattened(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def changes(saved: Mapping[str, Any], present: Mapping[str, Any], prefix: str = "") -> list[str]:
    """A phrase for each key whose value has changed.

    A key that only one side has is passed over, since releases of other libraries add and drop some.
    """
    changed = [key for key in saved if key in present and saved[key] != present[key]]
    return [f"{prefix}{key}={saved[key]}, not {present[key]}" for key in changed]
