"""DeepSpeed around a sharded model, and every use of its private attributes. Nothing here imports it."""

import gc
import os
import shutil
import sys
import sysconfig
import warnings
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from oslo.compat.callers import callers
from oslo.distributed.mesh import Mesh
from oslo.distributed.shard import local_shards


@dataclass
class Echo:
    """Given to the model in place of a batch, it comes straight back."""

    losses: list[Tensor]


def is_engine(module: Any) -> bool:
    return isinstance(module, getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", ()))


def check_engine(engine: Any, mesh: Mesh) -> None:
    """Works on an engine that is still being built."""
    mpu = vars(engine).get("mpu", mesh)
    if not isinstance(mpu, Mesh) or mpu.data.ranks != mesh.data.ranks:
        raise ValueError(
            "deepspeed.initialize was not given this model's mpu, and would overwrite every rank's part of the "
            "model with rank 0's. Pass mpu=model.mpu."
        )
    if mesh.pipeline.size > 1 and vars(engine).get("_config") and engine.zero_optimization_stage() == 3:
        raise ValueError("ZeRO stage 3 does not work with pipeline stages. Use stage 0, 1 or 2, or one stage.")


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
    if any(map(is_engine, callers("load_checkpoint"))):  # which restores that copy itself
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


def scales_loss(engine: Any) -> bool:
    """Whether the engine computes in fp16, where it skips a step that overflows and lowers its loss scale."""
    return engine.fp16_enabled() or (engine.torch_autocast_enabled() and engine.torch_autocast_dtype() == torch.float16)


def checks_gradients(engine: Any) -> bool:
    """Whether the engine skips an update whose gradient is not finite. In fp32 without ZeRO, it does not look."""
    return engine.optimizer is not engine.basic_optimizer or scales_loss(engine)


def reset_clipping(engine: Any) -> None:
    """Applies the config's gradient_clipping again, since `load_checkpoint` replaces it with the checkpoint's."""
    if hasattr(engine.optimizer, "clip_grad"):
        engine.optimizer.clip_grad = engine.gradient_clipping()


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
    """Or a new engine would go by that of an earlier one in this process."""
    sys.modules["deepspeed"].utils.groups.mpu = None


def is_partitioned(parameter: nn.Parameter) -> bool:
    """Whether ZeRO 3 has spread the parameter over the replicas."""
    return hasattr(parameter, "ds_id")


def local_value(parameter: nn.Parameter) -> Tensor:
    """This rank's whole shard. Call on every replica."""
    if not is_partitioned(parameter):
        return parameter.detach()
    with sys.modules["deepspeed"].zero.GatheredParameters([parameter]):
        return parameter.detach().clone()


def own_part(parameter: Any, whole: Tensor) -> tuple[Tensor, Tensor]:
    """The values of a parameter that this replica stores, to change in place, and the same elements of `whole`."""
    if not is_partitioned(parameter):
        return parameter.detach(), whole
    stored = parameter.ds_tensor.detach()
    part = whole.reshape(-1)[len(stored) * dist.get_rank(parameter.ds_process_group) :][: len(stored)]
    return stored[: len(part)], part.to(stored.device)


def drop_gathered(engine: Any) -> None:
    """ZeRO 3 keeps small parameters whole from step to step. Call this once their partitions have changed."""
    offload = getattr(engine.optimizer, "parameter_offload", engine.optimizer)
    offload.partition_all_parameters()


def _mark_gradient(parameter: Any) -> None:
    if parameter.grad is not None:
        vars(parameter.grad).update(
            model_parallel=parameter.model_parallel, ds_pipe_replicated=parameter.ds_pipe_replicated
        )


class DeepSpeedReplicas:
    """Makes the micro-batches of one call count as one batch for the engine."""

    def __init__(self, engine: Any, mesh: Mesh) -> None:
        check_engine(engine, mesh)
        self._engine = engine
        if not engine.zero_optimization() and not vars(engine).get("_marks_gradients"):
            # Without ZeRO, the 16-bit optimizers look for the marks on the gradients.
            vars(engine)["_marks_gradients"] = True
            for parameter in engine.module.parameters():
                if parameter.requires_grad:
                    parameter.register_post_accumulate_grad_hook(_mark_gradient)

    def expect_micro_batches(self) -> None: ...

    def begin(self) -> None:
        self._callers_choice = self._engine._is_gradient_accumulation_boundary
        self._is_boundary = self._engine.is_gradient_accumulation_boundary()

    def before_backward(self, losses: list[Tensor], is_final: bool) -> None:
        # The engine starts its backward bookkeeping from hooks on what its `forward` returned.
        self._engine(Echo(losses))
        if self._engine.managed_gradient_accumulation():
            self._engine.set_gradient_accumulation_boundary(self._is_boundary and is_final)

    def end(self) -> None:
        self._engine._is_gradient_accumulation_boundary = self._callers_choice
