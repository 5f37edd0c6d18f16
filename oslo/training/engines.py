"""The three ways to take a step: with a torch optimizer, under DeepSpeed, and with LOMO."""

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from oslo.distributed.collectives import failing_together
from oslo.distributed.mesh import Mesh
from oslo.distributed.shard import local_shards, stored_buffers
from oslo.modeling.step import forward_backward
from oslo.parallel.data.deepspeed import (
    checks_gradients,
    drop_gathered,
    forget_last_mpu,
    scales_loss,
    skip_inference_all_reduce,
)
from oslo.runtime.scaler import GradScaler
from oslo.training import ds_config, precision
from oslo.training.config import TrainConfig
from oslo.training.loops import all_reduce_mean
from oslo.training.optimizers import choice, finite
from oslo.training.optimizers.lomo import Lomo

# A batch, and the factor on its loss. The mean over the replicas of each one's sum is the step's loss.
Weighted = tuple[dict[str, Any], float]


class Engine:
    optimizer: Any
    deepspeed: Any = None  # its engine, if that holds the optimizer's state
    scaler: GradScaler | None = None
    grad_norm: Any = None  # of the last step, if it is known
    # Whether the last step's update was left out, because a gradient was not finite. It may still be on the device.
    is_rejected: Tensor | bool = False

    def __init__(self, model: Any, config: TrainConfig, loss_fn: Callable[..., Tensor] | None) -> None:
        self.model, self.wrapped, self.config, self.loss_fn = model, model, config, loss_fn
        self.mesh: Mesh = model.mpu

    def step(self, batches: Sequence[Weighted]) -> Tensor:
        """Returns this replica's weighted sum of losses."""
        raise NotImplementedError

    @property
    def scales_loss(self) -> bool:
        """In fp16 an overflow is routine: the step is skipped, the loss scale falls, and the run goes on."""
        return self.scaler is not None

    def after_loading(self) -> None:
        """The weights have been replaced."""

    def _backward(self, batch: dict[str, Any], weight: float, factor: float = 1.0) -> Tensor:
        options: dict[str, Any] = {"loss_fn": self.loss_fn, "loss_weight": weight * factor, "scaler": self.scaler}
        with precision.autocast(self.config, self.model):
            return weight * forward_backward(self.wrapped, **options, **batch)


class TorchEngine(Engine):
    def __init__(self, model: Any, config: TrainConfig, loss_fn: Any, optimizer: Optimizer) -> None:
        super().__init__(model, config, loss_fn)
        self.optimizer, self._is_checked = optimizer, self.mesh.tensor.size == 1
        model.zero_grad()
        choice.check_on_slices(optimizer, self.mesh.tensor.size > 1, self.mesh.pipeline.size > 1)
        if precision.chosen(config) == "fp16":
            self.scaler = GradScaler(model)
        if self.mesh.data.size > 1:
            # Gradients live in its buckets. Those are small from the start, so that rebuilding them takes no room.
            options: dict[str, Any] = {"gradient_as_bucket_view": True, "bucket_cap_mb_list": [25]}
            options["forward_sync_buffers"] = bool(stored_buffers(model))  # the others follow from the config
            self.wrapped = DistributedDataParallel(model.gpu_modules(), process_group=self.mesh.data.group, **options)

    def step(self, batches: Sequence[Weighted]) -> Tensor:
        if isinstance(self.optimizer, torch.optim.LBFGS):  # which evaluates the loss many times, and steers by it
            return self.optimizer.step(partial(self._loss_for_lbfgs, batches))
        loss = self._gradients(batches)
        if self.scaler:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:
            self.is_rejected = self._has_bad_gradient()
            finite.step_unless(self.is_rejected, self.optimizer)
        self.model.zero_grad(set_to_none=self.mesh.data.size == 1)
        if not self._is_checked:
            self._is_checked = True
            with failing_together(self.mesh.world):
                choice.check_state(self.optimizer, local_shards(self.model))
        return loss

    def _loss_for_lbfgs(self, batches: Sequence[Weighted]) -> Tensor:
        self.model.zero_grad()
        loss = all_reduce_mean(self._gradients(batches), self.mesh)
        if self._has_bad_gradient():
            raise FloatingPointError("A gradient is not finite, so LBFGS stops before it uses it. Try a lower rate.")
        return loss

    def _has_bad_gradient(self) -> Tensor:
        if not self.config.max_grad_norm:
            return finite.has_bad_gradient(self.model.parameters(), self.mesh)
        # The norm vouches for all but the copies, which it does not count.
        copies = [parameter for parameter, shard in local_shards(self.model).items() if not shard.is_primary]
        return finite.has_bad_gradient(copies, self.mesh, self.grad_norm)

    def _gradients(self, batches: Sequence[Weighted]) -> Tensor:
        with self.wrapped.no_sync() if self.mesh.data.size > 1 else contextlib.nullcontext():
            losses = [self._backward(*weighted) for weighted in batches[:-1]]
        losses.append(self._backward(*batches[-1]))
        if self.scaler:
            self.scaler.unscale_(self.optimizer)
        if self.config.max_grad_norm:
            self.grad_norm = self.model.clip_grad_norm_(self.config.max_grad_norm)
        return torch.stack(losses).sum()


def _initialize(model: Any, config: TrainConfig, settings: dict[str, Any], **arguments: Any) -> Any:
    with contextlib.redirect_stdout(io.StringIO()):  # DeepSpeed's greetings, from every rank
        import deepspeed

        deepspeed.logger.setLevel(max(deepspeed.logger.level, logging.ERROR))
        skip_inference_all_reduce()
        forget_last_mpu()
        chosen = precision.chosen(config)
        if config.precision == "auto" and ds_config.precision(settings) is None:
            chosen = next((name for name, dtype in precision.DTYPES.items() if dtype == model.dtype), chosen)
        sizes = config.train_micro_batch_size, config.gradient_accumulation_steps
        settings = ds_config.completed(settings, *sizes, chosen)
        if (rows := settings.get("train_batch_size")) not in (None, sizes[0] * sizes[1] * model.mpu.data.size):
            raise ValueError(f"ds_config has train_batch_size={rows}, which is not this run's global batch. Remove it.")
        return deepspeed.initialize(model=model.gpu_modules(), mpu=model.mpu, config=settings, **arguments)[0]


class DeepSpeedEngine(Engine):
    def __init__(self, model: Any, config: TrainConfig, loss_fn: Any, optimizer: Optimizer | None) -> None:
        """Without an optimizer, DeepSpeed builds the one in its config."""
        super().__init__(model, config, loss_fn)
        settings = ds_config.engine_settings(config.ds_config)
        settings["gradient_clipping"] = config.max_grad_norm
        if optimizer is None:
            given = ds_config.section(settings, "optimizer", "params")
            settings["optimizer"]["params"] = {"lr": config.learning_rate, "weight_decay": config.weight_decay} | given
        else:
            is_sliced = self.mesh.tensor.size > 1 or ds_config.zero_stage(settings) > 0
            choice.check_on_slices(optimizer, is_sliced, True)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.wrapped = self.deepspeed = _initialize(
            model, config, settings, optimizer=optimizer, model_parameters=trained
        )
        self.optimizer = self.deepspeed.basic_optimizer

    @property
    def scales_loss(self) -> bool:
        return scales_loss(self.deepspeed)

    def step(self, batches: Sequence[Weighted]) -> Tensor:
        losses = []
        for batch, weight in batches:
            losses.append(self._backward(batch, weight, len(batches)))  # the engine divides by as many
            if len(losses) < len(batches):
                self.deepspeed.step()  # which only counts the micro-batch
        self._update()
        return torch.stack(losses).sum()

    def _update(self) -> None:
        if not checks_gradients(self.deepspeed) and finite.has_bad_gradient(self.model.parameters(), self.mesh):
            self.is_rejected = True
            self.model.zero_grad()
            self.deepspeed.micro_steps += 1  # as its step would, so that the next one starts a new global batch
            return
        self.deepspeed.step()
        self.is_rejected = not (self.scales_loss or self.deepspeed.was_step_applied())
        self.grad_norm = self.deepspeed.get_global_grad_norm()


class LomoEngine(Engine):
    """ZeRO has no gradients and no optimizer state to partition or offload here, so only its stage 3 does anything."""

    def __init__(self, model: Any, config: TrainConfig, loss_fn: Any, optimizer: Lomo) -> None:
        super().__init__(model, config, loss_fn)
        config.check_for_lomo(self.mesh.pipeline.size)
        self.optimizer, self._partitioner = optimizer, None
        settings = ds_config.engine_settings(config.ds_config)
        if optimizer.clip_grad_norm is None and (
            "max_grad_norm" in config.model_fields_set or "gradient_clipping" in settings
        ):
            optimizer.clip_grad_norm = config.max_grad_norm
        if ignored := {"optimizer", "scheduler"} & settings.keys():
            warnings.warn(f"With LOMO, the {' and '.join(sorted(ignored))} in ds_config has no effect.", stacklevel=4)
        if ds_config.zero_stage(settings) == 3:
            settings["zero_optimization"].pop("offload_optimizer", None)
            # Its hooks on the modules gather the weights. The engine itself is never called.
            self._partitioner = _initialize(model, config, {k: v for k, v in settings.items() if k not in ignored})

    def step(self, batches: Sequence[Weighted]) -> Tensor:
        try:
            loss = self.optimizer.step(partial(self._backward, *batches[0]))
        except FloatingPointError:  # a gradient is not finite
            self.after_loading()
            raise
        self.grad_norm = self.optimizer.grad_norm
        self.after_loading()
        return loss

    def after_loading(self) -> None:
        if self._partitioner is not None:
            drop_gathered(self._partitioner)


def make_engine(model: Any, config: TrainConfig, loss_fn: Any, optimizer: Any) -> Engine:
    """`optimizer` may be None, or a function of the trained parameters."""
    settings = ds_config.engine_settings(config.ds_config)
    with failing_together(model.mpu.world):
        if optimizer is not None and not isinstance(optimizer, Optimizer):
            optimizer = optimizer([parameter for parameter in model.parameters() if parameter.requires_grad])
        elif optimizer is None and ("optimizer" not in settings or config.optimizer.endswith("lomo")):
            optimizer = choice.make_optimizer(model, config)
        groups = optimizer.param_groups if optimizer is not None else ()
        if not {parameter for group in groups for parameter in group["params"]} <= {*model.parameters()}:
            raise ValueError("The optimizer has parameters that the model has not. Make it after sharding.")
    if isinstance(optimizer, Lomo):
        return LomoEngine(model, config, loss_fn, optimizer)
    if settings and optimizer is not None and "optimizer" in settings:
        raise ValueError("The Trainer was given an optimizer, and ds_config has one too. Leave one of them out.")
    return (DeepSpeedEngine if settings else TorchEngine)(model, config, loss_fn, optimizer)
