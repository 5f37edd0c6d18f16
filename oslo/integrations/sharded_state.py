"""A script's own `fsdp=` setting or `deepspeed=` config, in the terms of oslo's engines.

accelerate would start either over all the processes, and so over ranks that hold different weights. Here ZeRO 0 to 2
run in DeepSpeed, over the replicas. ZeRO 3, and whatever DeepSpeed cannot do at the layout, runs in FSDP2, which
divides at least as much and loads by slices.
"""

import math
import os
from collections.abc import Iterable
from typing import Any

import torch
from accelerate.utils import str_to_bool
from torch import nn
from torch.optim import Optimizer
from transformers import TrainingArguments
from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig, unset_hf_deepspeed_config

from oslo.distributed import ds_config
from oslo.distributed.layout import Layout
from oslo.parallel.data.engine import mesh_of
from oslo.runtime.state import ParallelModel

# What a DeepSpeed config may ask for that oslo does otherwise, with the way out.
_OWN_WAYS = {
    "tensor_parallel.autotp_size": "Give the layout tensor_parallel_size",
    "sequence_parallel_size": "Give the layout context_parallel_size",
    "expert_parallel.autoep_size": "Give the layout expert_parallel_size",
    "torch_autocast.enabled": "Set bf16=True or fp16=True",
}
_OFFLOADS = ("offload_param", "offload_optimizer")


def read_deepspeed(args: TrainingArguments) -> HfTrainerDeepSpeedConfig:
    """A copy of the script's config, with its "auto" values still open."""
    config = HfTrainerDeepSpeedConfig(args.deepspeed)
    unset_hf_deepspeed_config()  # it has registered itself, for `from_pretrained` to find
    for key, way_out in _OWN_WAYS.items():
        value = config.get_value(key)
        if value is True or (isinstance(value, int) and value > 1):
            raise ValueError(f"The DeepSpeed config's {key} does not work with a layout. {way_out}, and leave it out.")
    return config


def _offload_devices(config: dict[str, Any]) -> set[str]:
    return {ds_config.section(config, "zero_optimization", name).get("device", "none") for name in _OFFLOADS}


def _is_on(value: object) -> bool:
    return bool(str_to_bool(str(value)))


def _fsdp_strategy(args: TrainingArguments) -> str:
    """FSDP1's name for it, or "true" or "false" for whether FSDP2 frees the weights after a forward pass."""
    return str((args.fsdp_config or {}).get("reshard_after_forward", True)).lower()  # type: ignore[union-attr]


def _runs_in_deepspeed(stage: int, layout: Layout) -> bool:
    """ZeRO 2 reduces after each micro-batch of a pipeline, and a trainer's replicas may not have equally many."""
    highest = 1 if layout.pipeline_parallel_size > 1 else 2
    return stage <= highest and not layout.fsdp and layout.expert_parallel_size == 1


def _fsdp_arguments(args: TrainingArguments, layout: Layout) -> dict[str, Any]:
    """Those of `from_pretrained_with_parallel` that the script's setting comes to. Empty unless it needs FSDP2."""
    if args.fsdp and args.deepspeed:
        raise ValueError("The arguments fsdp and deepspeed both shard the replicas' state. Leave one of them out.")
    if args.deepspeed:
        config = read_deepspeed(args).config
        if _runs_in_deepspeed(ds_config.zero_stage(config), layout):
            return {}
        if "nvme" in _offload_devices(config):
            raise ValueError(
                'With a layout this DeepSpeed config runs in FSDP2, which has no "nvme". Offload to "cpu".'
            )
        found: dict[str, Any] = {"fsdp_cpu_offload": "cpu" in _offload_devices(config)}
    elif args.fsdp and _fsdp_strategy(args) != "no_shard":
        config = dict(args.fsdp_config or {})  # type: ignore[arg-type]  # a file has been read by now
        if config.get("xla"):
            raise ValueError("oslo does not run on XLA. Leave xla out of fsdp_config.")
        found = {"fsdp_cpu_offload": _is_on(config.get("cpu_offload", False))}
        if _fsdp_strategy(args).startswith("hybrid_shard"):  # within each machine
            found["fsdp_shard_size"] = math.ceil(int(os.environ.get("LOCAL_WORLD_SIZE", 1)) / layout.replica_size)
    else:
        return {}
    return found | {"fsdp": True, "fsdp_param_dtype": torch.bfloat16 if args.bf16 else None}


def added_to(arguments: dict[str, Any], args: TrainingArguments) -> dict[str, Any]:
    """A layout's arguments, with those that the script's setting adds."""
    layout = Layout.take_from({name: value for name, value in arguments.items() if not name.startswith("fsdp_")})
    return _fsdp_arguments(args, layout) | arguments


def follow_setting(args: TrainingArguments, model: ParallelModel) -> None:
    """Raises if the setting needs FSDP2, and the parallel model was built without it."""
    mesh = mesh_of(model)
    layout = Layout(
        fsdp=model._has_fsdp, pipeline_parallel_size=mesh.pipeline.size, expert_parallel_size=mesh.expert.size
    )
    if _fsdp_arguments(args, layout) and not model._has_fsdp:
        raise ValueError(
            f"The argument {'fsdp' if args.fsdp else 'deepspeed'} needs FSDP2 here, and this parallel model was built "
            "without it. Pass fsdp=True when loading, or give the trainer a layout and a model that is not parallel."
        )
    if args.fsdp and _is_on(dict(args.fsdp_config or {}).get("activation_checkpointing", False)):  # type: ignore[arg-type]
        args.activation_checkpointing = True


def settled_deepspeed(args: TrainingArguments, model: nn.Module, steps: int) -> dict[str, Any]:
    """The config with its "auto" values filled by transformers, which also refuses any that contradict `args`.

    `args.world_size` must be the number of replicas.
    """
    config = read_deepspeed(args)
    config.trainer_config_process(args)
    config.trainer_config_finalize(args, model, steps)
    return ds_config.engine_settings(config.config)


def configured_optimizer(section: dict[str, Any], parameters: Iterable[nn.Parameter]) -> Optimizer:
    """The optimizer that DeepSpeed would build from that section of its config, as torch's, which needs no compiler."""
    kind, options = str(section.get("type")), ds_config.section(section, "params")
    if kind.lower() in ("adam", "adamw"):
        is_torchs = options.pop("torch_adam", False)
        is_decoupled = options.pop("adam_w_mode", True) or kind.lower() == "adamw"
        if not options.pop("bias_correction", True):
            raise ValueError("With a layout, the DeepSpeed config's Adam corrects its bias. Leave bias_correction out.")
        defaults = {"fused": True} if is_torchs else {"fused": True, "weight_decay": 0.0}
        return (torch.optim.AdamW if is_decoupled else torch.optim.Adam)(parameters, **defaults | options)
    if not hasattr(torch.optim, kind):
        raise ValueError(
            f"With a layout, the DeepSpeed config's optimizer must be one of torch's, and not {kind}. Leave it out, "
            "and choose one with the argument optim."
        )
    return getattr(torch.optim, kind)(parameters, **options)


def configured_scheduler(section: dict[str, Any], optimizer: Optimizer) -> Any:
    """The scheduler that DeepSpeed would build from that section. Its own work on any optimizer."""
    from deepspeed.runtime import lr_schedules

    kind = str(section.get("type"))
    cls = getattr(lr_schedules, kind, None) or getattr(torch.optim.lr_scheduler, kind, None)
    if cls is None:
        raise ValueError(f"The DeepSpeed config's scheduler is {kind}, which neither DeepSpeed nor torch has.")
    return cls(optimizer, **ds_config.section(section, "params"))
