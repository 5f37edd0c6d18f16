"""The Trainer's arguments that cannot work with a parallel model. Every rank raises, before any of them waits."""

import os
from pathlib import Path

import torch.distributed as dist
from accelerate.utils import parse_flag_from_env
from torch import nn
from transformers import TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from oslo.distributed.mesh import Mesh
from oslo.integrations import optimizers
from oslo.integrations.training_state import RECORD_FILE
from oslo.parallel.data.choice import engine_of
from oslo.parallel.data.engine import mesh_of

_USE_FSDP = "Pass fsdp=True to from_pretrained_with_parallel"
_USE_LAYOUT = "Give the layout to from_pretrained_with_parallel"
_USE_FUSE = "Call model.fuse()"

# For each argument that is refused whenever it is set: the reason, and the way out.
_ARGUMENTS = {
    "deepspeed": ("accelerate cannot tell DeepSpeed the layout", f"{_USE_FSDP}, or use oslo.training.Trainer for ZeRO"),
    "fsdp": ("accelerate would shard over ranks that hold different weights", _USE_FSDP),
    "parallelism_config": ("the model has a layout already", _USE_LAYOUT),
    "torch_compile": ("the exchanges between ranks cannot be traced", _USE_FUSE),
    "use_liger_kernel": ("Liger would replace the sharded layers' code", _USE_FUSE),
    "auto_find_batch_size": ("only some ranks would run out of memory and retry", "Set the batch size"),
    "enable_jit_checkpoint": ("the ranks would begin to save at different steps", "Set save_steps"),
    "save_on_each_node": ("the ranks write a checkpoint together", "Use an output_dir that all machines share"),
    "debug": ("its checks would stop only some ranks", "Debug in one process"),
}
# The same, for what `accelerate launch` asks for through the environment.
_VARIABLES = {
    "ACCELERATE_USE_DEEPSPEED": _ARGUMENTS["deepspeed"],
    "ACCELERATE_USE_FSDP": _ARGUMENTS["fsdp"],
    "ACCELERATE_USE_PARALLELISM_CONFIG": _ARGUMENTS["parallelism_config"],
    "ACCELERATE_USE_MEGATRON_LM": _ARGUMENTS["parallelism_config"],
}


def _refusal(what: str, reason: str, way_out: str) -> ValueError:
    return ValueError(f"{what} does not work with this parallel model: {reason}. {way_out}, and leave it out.")


def check_arguments(args: TrainingArguments, model: nn.Module) -> None:
    for name, why in _ARGUMENTS.items():
        if getattr(args, name):
            raise _refusal(f"The argument {name}", *why)
    for name, why in _VARIABLES.items():
        if parse_flag_from_env(name):
            raise _refusal(f"{name}, which accelerate's config sets,", *why)
    if os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no").lower() != "no":
        raise _refusal("accelerate's dynamo_backend", *_ARGUMENTS["torch_compile"])
    if args.mixed_precision == "fp8":
        raise _refusal("fp8", "accelerate would replace the sharded layers", "Set bf16=True")
    if getattr(args.accelerator_config, "dispatch_batches", None):
        raise _refusal("dispatch_batches", "it gives every rank different rows", "Let each rank read the data")
    if not args.dataloader_in_order and args.dataloader_num_workers > 1:
        raise _refusal("dataloader_in_order=False", "the ranks would get different batches", "Keep the order")

    for name in ("bf16_full_eval", "fp16_full_eval"):
        if getattr(args, name) and engine_of(model).partitions_weights:
            raise _refusal(f"The argument {name}", "FSDP2's weights cannot be cast", "Load the model in that dtype")
    for name in ("ddp_find_unused_parameters", "ddp_static_graph"):
        if getattr(args, name) and mesh_of(model).pipeline.size > 1 and mesh_of(model).gradient.size > 1:
            raise _refusal(f"The argument {name}", "a step of a pipeline has many graphs", "Freeze unused weights")
    optimizers.check_name(getattr(args.optim, "value", args.optim), model)


def check_processes(args: TrainingArguments, mesh: Mesh) -> None:
    """accelerate learns of the processes from the environment, and oslo from the process group."""
    if args.world_size != mesh.world.size:
        raise ValueError(
            f"The model spans {mesh.world.size} processes, but accelerate sees {args.world_size}. Launch with "
            "torchrun, or set RANK, LOCAL_RANK and WORLD_SIZE before making the TrainingArguments."
        )
    if args.ddp_backend is not None and args.ddp_backend not in dist.get_backend_config():
        reason = f"its process groups use {dist.get_backend_config()}"
        raise _refusal(f'ddp_backend="{args.ddp_backend}"', reason, "Call init_process_group before loading the model")
    if args.device.type != mesh.device.type:
        raise ValueError(
            f"The model is on {mesh.device}, but the TrainingArguments ask for {args.device}. Leave use_cpu out, or "
            'set CUDA_VISIBLE_DEVICES="" to run on CPUs.'
        )


def check_forward(model: nn.Module) -> None:
    """TRL's trainers replace `forward` with one that passes by the stages, and takes a slice for the whole head."""
    forward = getattr(vars(model).get("forward"), "__func__", None)
    is_trls = getattr(forward, "__globals__", {}).get("__name__", "").startswith("trl.")
    if is_trls and (model._is_sharded or engine_of(model).partitions_weights):
        raise ValueError(
            "TRL's language-model head does not work on a sharded model. Derive the trainer from one in oslo.trl, or "
            "put oslo.trl.TrlMixin directly before TRL's class among its bases."
        )


def check_plain_resume(checkpoint: str | bool, output_dir: str) -> None:
    """For a trainer whose model is not parallel."""
    folder = get_last_checkpoint(output_dir) if checkpoint is True and os.path.isdir(output_dir) else checkpoint
    if isinstance(folder, str | Path) and Path(folder, RECORD_FILE).is_file():
        raise ValueError(
            f"{folder} has the optimizer's state of a parallel model. To resume from it, load the model with "
            "from_pretrained_with_parallel, which also works in one process."
        )
