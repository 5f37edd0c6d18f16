"""Prepares a process and a model for `deepspeed.initialize`, whether a user calls that or the trainer does."""

import contextlib
import gc
import io
import logging
import os
import shutil
import sys
import sysconfig
import warnings
from typing import Any

import torch
from torch import nn

from oslo.distributed.mesh import Mesh
from oslo.distributed.shard import local_shards
from oslo.parallel.data import detect
from oslo.parallel.data.deepspeed import DeepSpeedEngine


def initialize(model: Any, settings: dict[str, Any], **arguments: Any) -> DeepSpeedEngine:
    """Calls `deepspeed.initialize` on a parallel model, with a complete config and any more of its arguments."""
    with contextlib.redirect_stdout(io.StringIO()):  # DeepSpeed's greetings, from every rank
        import deepspeed

        deepspeed.logger.setLevel(max(deepspeed.logger.level, logging.ERROR))
        skip_inference_all_reduce()
        forget_last_mpu()
        module = model.gpu_modules()
        if model._placement.is_on_host and settings.get("zero_optimization", {}).get("stage") == 3:
            _partition(module, settings)
        engine, *_ = deepspeed.initialize(model=module, mpu=model.mpu, config=settings, **arguments)
    return DeepSpeedEngine(engine)


def _partition(model: Any, settings: dict[str, Any]) -> None:
    """Moves one weight at a time to the device, and keeps its partition. The engine would move them all at once."""
    dtypes = {"bf16": torch.bfloat16, "fp16": torch.float16}
    dtype = next((dtypes[name] for name in dtypes if settings.get(name, {}).get("enabled")), torch.float32)
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)
    group = model.mpu.gradient.group
    sys.modules["deepspeed"].zero.Init(model, data_parallel_group=group, config_dict_or_path=settings, mpu=model.mpu)


def mark_parameters(model: nn.Module) -> None:
    """Tells DeepSpeed which parameters count towards the gradient norm: each element of the model, once."""
    for parameter, shard in local_shards(model).items():
        vars(parameter).update(model_parallel=shard.is_primary, ds_pipe_replicated=shard.pipeline.is_copy)
    _watch_for_loads(model)


def _watch_for_loads(model: nn.Module) -> None:
    if not vars(model).get("_refreshes_engine"):
        vars(model)["_refreshes_engine"] = True
        model.register_load_state_dict_post_hook(_refresh_master_weights)


def _refresh_master_weights(model: nn.Module, incompatible_keys: object) -> None:
    """An engine updates its own fp32 copy of the weights, so its next step would undo a `load_state_dict`."""
    if detect.is_deepspeed_loading():  # which restores that copy itself
        return
    for engine in _engines_around(model):
        if engine.zero_optimization_stage() == 3:
            # The loaded values reach the partitions only when the caller's GatheredParameters block ends.
            warnings.warn(
                "ZeRO 3 keeps its own fp32 copy of the weights, so the next step will undo this load_state_dict. Load "
                "before deepspeed.initialize, or call engine.optimizer.refresh_fp32_params() on every rank once the "
                "GatheredParameters block has ended.",
                stacklevel=2,
            )
        else:
            engine.optimizer.refresh_fp32_params()


def _engines_around(model: nn.Module) -> list[Any]:
    """The engines that keep a copy of this model's weights. A model has no reference to them, so this searches."""
    engine_class = getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", None)
    if engine_class is None:
        return []
    engines = [found for found in gc.get_objects() if issubclass(type(found), engine_class)]
    with_copy = [engine for engine in engines if hasattr(vars(engine).get("optimizer"), "refresh_fp32_params")]
    return [engine for engine in with_copy if model in engine.modules()]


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
