"""Prepares a process and a model for `deepspeed.initialize`, whether a user calls that or the trainer does."""

import contextlib
import io
import logging
import os
import shutil
import sys
import sysconfig
from typing import Any

import torch
from torch import nn

from oslo.compat.wrapped import model_in
from oslo.distributed.mesh import Mesh
from oslo.distributed.shard import local_shards
from oslo.parallel.data.deepspeed import DeepSpeedEngine
from oslo.parallel.data.engine import mesh_of
from oslo.parallel.data.precise import precise_parameters


def initialize(model: nn.Module, settings: dict[str, Any], **arguments: Any) -> DeepSpeedEngine:
    """Calls `deepspeed.initialize` on a parallel model, with a complete config and any more of its arguments."""
    mesh = mesh_of(model)
    with contextlib.redirect_stdout(io.StringIO()):  # DeepSpeed's greetings, from every rank
        import deepspeed

        _show_only_warnings(deepspeed.logger, mesh)
        skip_inference_all_reduce()
        forget_last_mpu()
        module = model.gpu_modules()  # type: ignore[operator]  # oslo adds it to a model and to an adapter
        if model_in(model)._placement.is_on_host and settings.get("zero_optimization", {}).get("stage") == 3:
            _partition(module, settings)
        engine, *_ = deepspeed.initialize(model=module, mpu=mesh, config=settings, **arguments)
    return DeepSpeedEngine(engine)


def _show_only_warnings(logger: logging.Logger, mesh: Mesh) -> None:
    """On stderr, since its handler keeps the stdout of the moment when it was imported. One replica speaks for all."""
    logger.setLevel(max(logger.level, logging.ERROR if mesh.gradient.rank else logging.WARNING))
    logger.addFilter(_is_news)
    for handler in logger.handlers:
        if type(handler) is logging.StreamHandler:
            handler.stream = sys.stderr


def _is_news(record: logging.LogRecord) -> bool:
    return "untested optimizer" not in record.getMessage()  # oslo has its own rule for those


def _partition(model: nn.Module, settings: dict[str, Any]) -> None:
    """Moves one weight at a time to the device, and keeps its partition. The engine would move them all at once."""
    dtypes = {"bf16": torch.bfloat16, "fp16": torch.float16}
    dtype = next((dtypes[name] for name in dtypes if settings.get(name, {}).get("enabled")), torch.float32)
    follows_transformers = settings.get("data_types", {}).get("keep_in_fp32_modules", "auto") == "auto"
    precise = precise_parameters(model_in(model), dtype) if follows_transformers else {}
    for parameter in model.parameters():
        if parameter.is_floating_point() and parameter not in precise:
            parameter.data = parameter.data.to(dtype)
    mesh = mesh_of(model)
    sys.modules["deepspeed"].zero.Init(
        model, data_parallel_group=mesh.gradient.group, config_dict_or_path=settings, mpu=mesh
    )


def mark_parameters(model: nn.Module) -> None:
    """Tells DeepSpeed which parameters count towards the gradient norm: each element of the model, once."""
    for parameter, shard in local_shards(model).items():
        vars(parameter).update(model_parallel=shard.is_primary, ds_pipe_replicated=shard.pipeline.is_copy)


def prepare_process(mesh: Mesh) -> None:
    """Supplies what `deepspeed.initialize` expects from its own launcher, whichever one started this process."""
    if "deepspeed" not in sys.modules:
        return
    os.environ.setdefault("LOCAL_RANK", str(mesh.device.index or 0))
    os.environ.setdefault("LOCAL_SIZE", os.environ.get("LOCAL_WORLD_SIZE", "1"))
    # DeepSpeed builds its operators on first use, with the ninja of an environment that may not be activated.
    if not shutil.which("ninja"):
        os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", ""), sysconfig.get_path("scripts")])
    if not shutil.which(os.environ.get("CXX", "c++")):
        skip_inference_all_reduce()


def skip_inference_all_reduce() -> None:
    """On a CPU, `deepspeed.initialize` compiles a shared-memory all-reduce that training never calls."""
    sys.modules["deepspeed"].ops.__compatible_ops__["deepspeed_shm_comm"] = False


def forget_last_mpu() -> None:
    """DeepSpeed keeps the mpu in a global, so a new engine would go by that of an earlier one in this process."""
    sys.modules["deepspeed"].utils.groups.mpu = None
