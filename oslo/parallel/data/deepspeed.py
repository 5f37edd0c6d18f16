"""DeepSpeed as an engine. The files whose names begin so hold every use of its private attributes."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from oslo.distributed.layout import Layout
from oslo.distributed.mesh import Mesh
from oslo.parallel.data.engine import Engine, Result

if TYPE_CHECKING:
    import deepspeed

_CHECKPOINT_TAG = "zero"  # DeepSpeed's subfolder in a checkpoint
_HOLDER = -1  # the id of no module


@dataclass
class PassThrough:
    """Given to the model in place of a batch, its losses come straight back as the model's output."""

    losses: list[Tensor]


def is_deepspeed(module: object) -> bool:
    """Whether this is what `deepspeed.initialize` returns. It does not import DeepSpeed."""
    return isinstance(module, getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", ()))


def check_deepspeed(engine: "deepspeed.DeepSpeedEngine", mesh: Mesh) -> None:
    """Refuses an engine that does not know the layout. It works on one that is still being built."""
    mpu = vars(engine).get("mpu", mesh)
    if not isinstance(mpu, Mesh) or mpu.gradient.ranks != mesh.gradient.ranks:
        raise ValueError(
            "deepspeed.initialize was not given this model's mpu, and would overwrite every rank's part of the "
            "model with rank 0's. Pass mpu=model.mpu."
        )
    stage = engine.zero_optimization_stage() if vars(engine).get("_config") else 0
    Layout(pipeline_parallel_size=mesh.pipeline.size, expert_parallel_size=mesh.expert.size).check(zero_stage=stage)


def is_partitioner(caller: object) -> bool:
    """Whether this is ZeRO 3's `zero.Init`."""
    return "deepspeed" in sys.modules and isinstance(caller, sys.modules["deepspeed"].zero.Init)


def partition_over_context_ranks(partitioner: "deepspeed.zero.Init", mesh: Mesh) -> None:
    """ZeRO 3 reduces gradients over replicas and context ranks, but would cut the weights over the replicas alone."""
    if mesh.context.size == 1 or vars(partitioner).get("ds_process_group") is not mesh.data.group:
        return
    axis = mesh.gradient
    vars(partitioner).update(ds_process_group=axis.group, rank=axis.rank, dp_world_size=axis.size)
    if partitioner.zero_param_process_group is None:  # ZeRO++'s second partition
        vars(partitioner).update(num_ranks_in_param_group=axis.size, rank_in_group=axis.rank)


def is_partitioned(parameter: Tensor) -> bool:
    """Whether ZeRO 3 has spread the parameter over the replicas."""
    return hasattr(parameter, "ds_id")


def _gatherer(engine: "deepspeed.DeepSpeedEngine") -> Any:
    """What gathers and frees ZeRO 3's weights. An engine that only infers has it in its optimizer's place."""
    return getattr(engine.optimizer, "parameter_offload", engine.optimizer)


def order_gathers(engine: "deepspeed.DeepSpeedEngine") -> None:
    """Makes ZeRO 3's later gathers wait for the work so far. Their stream would read weights that are being updated."""
    if engine.zero_optimization_stage() < 3:
        return
    stream = _gatherer(engine)._DeepSpeedZeRoOffload__allgather_stream
    if stream is not None:  # a CPU has none
        stream.wait_stream(sys.modules["deepspeed"].get_accelerator().current_stream())


class Zero3Engine(Engine):
    """Reads and writes weights that ZeRO 3 may have partitioned. Their marks say all that this needs."""

    @property
    def partitions_weights(self) -> bool:  # type: ignore[override]
        return any(map(is_partitioned, self.model.parameters()))

    flattens_weights = partitions_weights

    def with_whole_weights(self, run: Callable[[], Result]) -> Result:
        """DeepSpeed's hooks go on running, but free no parameter that a module is still said to use."""
        partitioned: list[Any] = list(filter(is_partitioned, self.model.parameters()))
        parameters = [one for one in partitioned if _HOLDER not in one.ds_active_sub_modules]
        with sys.modules["deepspeed"].zero.GatheredParameters(parameters, enabled=bool(parameters)):
            try:
                for parameter in parameters:
                    parameter.ds_active_sub_modules.add(_HOLDER)
                return run()
            finally:
                for parameter in parameters:
                    parameter.ds_active_sub_modules.discard(_HOLDER)

    def gathered_value(self, tensor: Tensor) -> Tensor:
        if not is_partitioned(tensor):
            return tensor.detach()
        with sys.modules["deepspeed"].zero.GatheredParameters([tensor]):
            return tensor.detach().clone()

    def sum_over_parts_(self, own: Tensor, parameter: Tensor) -> None:
        if is_partitioned(parameter):
            dist.all_reduce(own, group=vars(parameter)["ds_process_group"])

    def own_part(self, parameter: Any, value: Tensor) -> tuple[Tensor, Tensor]:
        if not is_partitioned(parameter):
            return parameter.detach(), value
        # A partition is a run of the flattened parameter. All have one length, so the last ones end in padding.
        stored = parameter.ds_tensor.detach()
        start = len(stored) * dist.get_rank(parameter.ds_process_group)
        part = value.reshape(-1)[start : start + len(stored)]
        return stored[: len(part)], part.to(stored.device)


class DeepSpeedEngine(Zero3Engine):
    """Makes the micro-batches of one call count as one batch for DeepSpeed, which also holds the optimizer."""

    module: "deepspeed.DeepSpeedEngine"
    reduces_gradients = True
    holds_optimizer = True
    _has_called_wrapper = False  # with a graph, since the last `expect_backward`

    def __init__(self, engine: "deepspeed.DeepSpeedEngine") -> None:
        super().__init__(engine)
        if self._placement is None or not self._placement.is_sharded:
            return
        check_deepspeed(engine, self.mesh)
        if not engine.zero_optimization() and not vars(engine).get("_marks_gradients"):
            # Without ZeRO, the 16-bit optimizers look for the parameters' marks on their gradients.
            vars(engine)["_marks_gradients"] = True
            for parameter in engine.module.parameters():
                if parameter.requires_grad:
                    parameter.register_post_accumulate_grad_hook(_mark_gradient)

    def backward(self, loss: Tensor, scaler: torch.amp.GradScaler | None = None) -> None:
        self.module.backward(loss)

    def allow_direct_calls(self) -> None:
        self.module.register_forward_pre_hook(self._note_call)

    def _note_call(self, wrapper: object, args: tuple[object, ...]) -> None:
        self._has_called_wrapper |= torch.is_grad_enabled() and not (args and isinstance(args[0], PassThrough))

    def expect_backward(self, loss: Tensor) -> None:
        if not self._has_called_wrapper:  # whose outputs would have this hook
            loss.register_hook(lambda grad: self.module._backward_prologue())
        self._has_called_wrapper = False

    @property
    def leaves_gradients(self) -> bool:  # type: ignore[override]
        return not self.module.zero_optimization()

    def begin_micro_batches(self) -> None:
        self._callers_choice = self.module._is_gradient_accumulation_boundary
        self._is_boundary = self.module.is_gradient_accumulation_boundary()

    def before_backward(self, losses: Sequence[Tensor], is_final: bool) -> None:
        # DeepSpeed starts its backward bookkeeping from hooks on what its `forward` returned.
        self.module(PassThrough(list(losses)))
        if self.module.managed_gradient_accumulation():
            self.module.set_gradient_accumulation_boundary(self._is_boundary and is_final)
        super().before_backward(losses, is_final)

    def end_micro_batches(self) -> None:
        self.module._is_gradient_accumulation_boundary = self._callers_choice

    def save_optimizer(self, optimizer: Optimizer, folder: Path) -> None:
        self.module.save_checkpoint(folder, _CHECKPOINT_TAG, save_latest=False, exclude_frozen_parameters=True)

    def read_optimizer(self, optimizer: Optimizer, folder: Path) -> Callable[[], None]:
        """DeepSpeed's files also have the trained weights, in fp32."""

        def load() -> None:
            self.module.load_checkpoint(folder, _CHECKPOINT_TAG, load_module_strict=False)
            if hasattr(self.module.optimizer, "clip_grad"):  # which is the checkpoint's now, and not the config's
                self.module.optimizer.clip_grad = self.module.gradient_clipping()

        return load

    @property
    def zero_stage(self) -> int:
        return self.module.zero_optimization_stage()

    @property
    def precision(self) -> str:
        if self.module.fp16_enabled():
            return "fp16"
        return "bf16" if self.module.bfloat16_enabled() else "fp32"

    @property
    def scales_loss(self) -> bool:
        """Whether it computes in fp16, where it skips a step that overflows and lowers its loss scale."""
        autocasts_to_fp16 = self.module.torch_autocast_enabled() and self.module.torch_autocast_dtype() == torch.float16
        return self.module.fp16_enabled() or autocasts_to_fp16

    @property
    def checks_gradients(self) -> bool:
        """Whether it skips an update whose gradient is not finite. In fp32 without ZeRO, it does not look."""
        return self.module.optimizer is not self.module.basic_optimizer or self.scales_loss

    def skip_step(self) -> None:
        """Counts a step without an update, so that the next batch starts a new global batch."""
        self.module.micro_steps += 1

    def drop_gathered(self) -> None:
        """ZeRO 3 keeps small parameters whole from step to step. Call this once their partitions have changed."""
        _gatherer(self.module).partition_all_parameters()
        order_gathers(self.module)


def _mark_gradient(parameter: Any) -> None:
    if parameter.grad is not None:
        vars(parameter.grad).update(
            model_parallel=parameter.model_parallel, ds_pipe_replicated=parameter.ds_pipe_replicated
        )
