"""The arguments and optimizers that cannot work with a parallel model. Every rank raises, before any of them waits."""

import os
from pathlib import Path

import torch.distributed as dist
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import parse_flag_from_env
from torch import nn
from torch.optim import Optimizer
from transformers import TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from oslo.distributed.mesh import Mesh
from oslo.integrations.checkpoints import RECORD_FILE
from oslo.optim.slices import Reach, check_optimizer, held_reach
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
# Each element's update depends on that element's gradient and state alone, so these are right on slices.
ELEMENTWISE = frozenset(
    {
        *("adamw_torch", "adamw_torch_fused", "adamw_anyprecision", "paged_adamw_32bit"),
        *("lion_32bit", "paged_lion_32bit"),
        *("sgd", "adagrad", "rmsprop", "rmsprop_bnb", "rmsprop_bnb_32bit"),
        *("schedule_free_adamw", "schedule_free_radam", "schedule_free_sgd"),
    }
)
# These keep statistics of a whole tensor, of its rows or of blocks of it, or state with a shape of its own.
PER_TENSOR = frozenset(
    {
        *("adafactor", "stable_adamw", "ademamix", "paged_ademamix_32bit"),
        *("adamw_bnb_8bit", "adamw_8bit", "paged_adamw_8bit", "ademamix_8bit", "paged_ademamix_8bit"),
        *("lion_8bit", "paged_lion_8bit", "rmsprop_bnb_8bit"),
    }
)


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
    _check_optimizer_name(getattr(args.optim, "value", args.optim), model)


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


def _check_optimizer_name(name: str, model: nn.Module) -> None:
    """Applies the rule of optim/slices.py to `TrainingArguments.optim`."""
    if name in PER_TENSOR and held_reach(model) == Reach.ELEMENT:
        raise ValueError(
            f'optim="{name}" needs whole tensors, and with tensor ranks or fsdp=True each rank holds slices. Use an '
            'element-wise optimizer such as "adamw_torch_fused", or only pipeline stages and replicas.'
        )
    if name not in ELEMENTWISE | PER_TENSOR:
        raise ValueError(
            f'optim="{name}" does not work with a parallel model. Use one such as "adamw_torch_fused"; '
            "docs/trainers.md lists them. For LOMO, use oslo.training.Trainer."
        )


def check_built_optimizer(optimizer: Optimizer, model: nn.Module) -> None:
    """For the optimizer that the trainer ends up with, which may be the user's own."""
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    if any(cls.__name__ in ("Lomo", "AdaLomo") for cls in type(optimizer).__mro__):  # oslo's, or lomo-optim's
        raise ValueError("LOMO stores no gradients for this trainer to clip and apply. Use oslo.training.Trainer.")
    check_optimizer(optimizer, model)
