"""A run's optimizer and schedule, and the three ways to take a step: torch's, DeepSpeed's and LOMO's."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple, cast

import torch
import transformers
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from oslo.call_context import Batch
from oslo.distributed import ds_config
from oslo.distributed.collectives import failing_together
from oslo.distributed.shard import local_shards
from oslo.kernels.weight_casts import sharing_casts
from oslo.modeling.step import forward_backward
from oslo.optim import finite, rounding, sixteen_bits
from oslo.optim.lomo import AdaLomo, Lomo
from oslo.optim.muon import NOT_WITH_DEEPSPEED, Muon
from oslo.optim.slices import check_optimizer
from oslo.parallel.balancing import uncounted
from oslo.parallel.data import deepspeed_setup
from oslo.parallel.data.choice import engine_of, replicate
from oslo.parallel.data.deepspeed import DeepSpeedEngine
from oslo.parallel.data.engine import Engine, mesh_of
from oslo.runtime.scaler import GradScaler
from oslo.runtime.scoring import LossFunction
from oslo.training import precision
from oslo.training.config import TrainConfig
from oslo.training.loops import all_reduce_mean
from oslo.training.loss import GPTLMLoss
from oslo.training.state import TrainedModel

GivenOptimizer = Optimizer | Callable[[list[nn.Parameter]], Optimizer] | None
GivenScheduler = LRScheduler | Callable[[Optimizer], LRScheduler] | None


class Weighted(NamedTuple):
    """One of a step's batches. The mean over the replicas of each one's weighted sum of losses is the step's loss."""

    batch: Batch
    weight: float
    is_filler: bool  # it only keeps its replica in step with the others


class Updater:
    """Takes the gradients of a step's batches through a data-parallel engine, and updates the weights."""

    engine: Engine
    optimizer: Optimizer
    optimizer_held_by = "torch"  # as a checkpoint names it
    held_precision: str | None = None  # of the state, if the engine holds the optimizer
    scaler: GradScaler | None = None
    grad_norm: Tensor | float | None = None  # of the last step, if it is known
    # Whether the last step's update was left out, because a gradient was not finite. It may still be on the device.
    is_rejected: Tensor | bool = False

    def __init__(self, model: TrainedModel, config: TrainConfig, loss_fn: LossFunction | None) -> None:
        self.model = model
        self.config = config
        self.mesh = mesh_of(model)
        self._loss_fn = loss_fn

    def step(self, batches: Sequence[Weighted]) -> Tensor:
        """Returns this replica's weighted sum of losses."""
        raise NotImplementedError

    @property
    def scales_loss(self) -> bool:
        """In fp16 an overflow is routine: the step is skipped, the loss scale falls, and the run goes on."""
        return self.scaler is not None

    def after_loading(self) -> None:
        """The weights have been replaced."""

    def _backward(self, weighted: Weighted, factor: float = 1.0) -> Tensor:
        batch, weight, is_filler = weighted
        options: dict[str, Any] = {"loss_fn": self._loss_fn, "loss_weight": weight * factor, "scaler": self.scaler}
        if type(self._loss_fn) is GPTLMLoss:  # any other must see the whole batch
            options["mean_over"] = "tokens"
        with precision.autocast(self.config, self.model), uncounted(self.engine.model, is_filler):
            return weight * forward_backward(self.engine.module, **options, **batch)


class TorchUpdater(Updater):
    grad_norm: Tensor | None = None

    def __init__(
        self, model: TrainedModel, config: TrainConfig, loss_fn: LossFunction | None, optimizer: Optimizer
    ) -> None:
        super().__init__(model, config, loss_fn)
        self.optimizer = optimizer
        model.zero_grad()
        check_optimizer(optimizer, model)
        if precision.chosen(config) == "fp16":
            _refuse_fp16_gradients(model)
            self.scaler = GradScaler(model)
        # Under DDP, gradients live in its buckets. Those are small from the start, so rebuilding them takes no room.
        self.engine = replicate(model, gradient_as_bucket_view=True, bucket_cap_mb_list=[25])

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
        self.model.zero_grad()  # to None, by which the next step tells an idle weight
        return loss

    def _loss_for_lbfgs(self, batches: Sequence[Weighted]) -> Tensor:
        self.model.zero_grad()
        loss = all_reduce_mean(self._gradients(batches), self.mesh)
        if self._has_bad_gradient():
            raise FloatingPointError("A gradient is not finite, so LBFGS stops before it uses it. Try a lower rate.")
        return loss

    def _has_bad_gradient(self) -> Tensor:
        if not self.config.max_grad_norm:
            return finite.has_bad_gradient(self.model.parameters(), self.engine)
        # The norm vouches for all but the copies, which it does not count.
        copies = [parameter for parameter, shard in local_shards(self.model).items() if not shard.is_primary]
        return finite.has_bad_gradient(copies, self.engine, self.grad_norm)

    def _gradients(self, batches: Sequence[Weighted]) -> Tensor:
        # Under autocast, the step's batches share one 16-bit copy of the weights, unless memory is what is short.
        saves_memory = self.engine.partitions_weights or self.config.gradient_checkpointing
        with nullcontext() if saves_memory or len(batches) == 1 else sharing_casts({}):
            with self.engine.no_sync():
                losses = [self._backward(weighted) for weighted in batches[:-1]]
            losses.append(self._backward(batches[-1]))
        if self.scaler:
            self.scaler.unscale_(self.optimizer)
        if self.config.max_grad_norm:
            self.grad_norm = self.model.clip_grad_norm_(self.config.max_grad_norm)
        return torch.stack(losses).sum()


def _refuse_fp16_gradients(model: TrainedModel) -> None:
    with failing_together(mesh_of(model).world):
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and parameter.dtype == torch.float16:
                raise ValueError(
                    f"{name} is trained in fp16, where its gradient would underflow once the loss scale is taken off. "
                    "Use precision bf16, or load the model in fp32 with model_args: {dtype: float32}."
                )


def _start_deepspeed(
    model: TrainedModel, config: TrainConfig, settings: dict[str, Any], **arguments: Any
) -> DeepSpeedEngine:
    chosen = precision.chosen(config)
    if config.precision == "auto" and ds_config.precision(settings) is None:
        chosen = next((name for name, dtype in precision.DTYPES.items() if dtype == model.dtype), chosen)
    rows, accumulated = config.train_micro_batch_size, config.gradient_accumulation_steps
    settings = ds_config.completed(settings, rows, accumulated, chosen)
    if (given := settings.get("train_batch_size")) not in (None, rows * accumulated * mesh_of(model).data.size):
        raise ValueError(f"ds_config has train_batch_size={given}, which is not this run's global batch. Remove it.")
    return deepspeed_setup.initialize(model, settings, **arguments)


class DeepSpeedUpdater(Updater):
    engine: DeepSpeedEngine

    def __init__(
        self, model: TrainedModel, config: TrainConfig, loss_fn: LossFunction | None, optimizer: Optimizer | None
    ) -> None:
        """Without an optimizer, DeepSpeed builds the one in its config."""
        super().__init__(model, config, loss_fn)
        settings = ds_config.engine_settings(config.ds_config)
        settings["gradient_clipping"] = config.max_grad_norm
        if optimizer is None:
            given = ds_config.section(settings, "optimizer", "params")
            settings["optimizer"]["params"] = {"lr": config.learning_rate, "weight_decay": config.weight_decay} | given
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.engine = _start_deepspeed(model, config, settings, optimizer=optimizer, model_parameters=trained)
        self.optimizer_held_by = f"ZeRO {self.engine.zero_stage}"
        self.held_precision = self.engine.precision
        self.optimizer = self.engine.module.basic_optimizer

    @property
    def scales_loss(self) -> bool:
        return self.engine.scales_loss

    def step(self, batches: Sequence[Weighted]) -> Tensor:
        losses = []
        for weighted in batches:
            losses.append(self._backward(weighted, len(batches)))  # the engine divides by as many
            if len(losses) < len(batches):
                self.engine.module.step()  # which only counts the micro-batch
        if not self.engine.checks_gradients and finite.has_bad_gradient(self.model.parameters(), self.engine):
            self.is_rejected = True
            self.model.zero_grad()
            self.engine.skip_step()
        else:
            self.engine.module.step()
            self.is_rejected = not (self.scales_loss or self.engine.module.was_step_applied())
            self.grad_norm = self.engine.module.get_global_grad_norm()
        return torch.stack(losses).sum()


class LomoUpdater(Updater):
    """ZeRO has no gradients and no optimizer state to partition or offload here, so only its stage 3 does anything."""

    optimizer: Lomo

    def __init__(self, model: TrainedModel, config: TrainConfig, loss_fn: LossFunction | None, optimizer: Lomo) -> None:
        super().__init__(model, config, loss_fn)
        config.check_for_lomo(self.mesh.pipeline.size)
        self.optimizer = optimizer
        self._partitioner: DeepSpeedEngine | None = None
        settings = ds_config.engine_settings(config.ds_config)
        is_given = "max_grad_norm" in config.model_fields_set or "gradient_clipping" in settings
        if optimizer.clip_grad_norm is None:
            optimizer.clip_grad_norm = config.max_grad_norm
        elif is_given and optimizer.clip_grad_norm != config.max_grad_norm:
            raise ValueError(
                f"The optimizer has clip_grad_norm={optimizer.clip_grad_norm}, and the config clips at "
                f"{config.max_grad_norm}. Leave one of them out."
            )
        if unusable := {"optimizer", "scheduler"} & settings.keys():
            raise ValueError(f"LOMO takes its own steps, so it cannot use the {min(unusable)} in ds_config. Remove it.")
        if ds_config.zero_stage(settings) == 3:
            settings["zero_optimization"].pop("offload_optimizer", None)
            # Its hooks on the modules gather the weights. The engine itself is never called.
            self._partitioner = _start_deepspeed(model, config, settings)
        self.engine = engine_of(model)

    def step(self, batches: Sequence[Weighted]) -> Tensor:
        try:
            loss = self.optimizer.step(partial(self._backward, batches[0]))
        except FloatingPointError:  # a gradient is not finite
            self.after_loading()
            raise
        self.grad_norm = self.optimizer.grad_norm
        self.after_loading()
        return loss

    def after_loading(self) -> None:
        if self._partitioner is not None:
            self._partitioner.drop_gathered()


def make_updater(
    model: TrainedModel, config: TrainConfig, loss_fn: LossFunction | None, optimizer: GivenOptimizer
) -> Updater:
    settings = ds_config.engine_settings(config.ds_config)
    with failing_together(mesh_of(model).world):
        if optimizer is not None and not isinstance(optimizer, Optimizer):
            optimizer = optimizer([parameter for parameter in model.parameters() if parameter.requires_grad])
        elif optimizer is None and "optimizer" not in settings:
            optimizer = _make_optimizer(model, config)
        groups = optimizer.param_groups if optimizer is not None else ()
        if not {parameter for group in groups for parameter in group["params"]} <= {*model.parameters()}:
            raise ValueError("The optimizer has parameters that the model has not. Make it after sharding.")
    if settings and isinstance(optimizer, Muon):
        raise ValueError(NOT_WITH_DEEPSPEED)
    if isinstance(optimizer, Lomo):
        return LomoUpdater(model, config, loss_fn, optimizer)
    if settings and optimizer is not None and "optimizer" in settings:
        raise ValueError("The Trainer was given an optimizer, and ds_config has one too. Leave one of them out.")
    if settings or optimizer is None:
        return DeepSpeedUpdater(model, config, loss_fn, optimizer)
    return TorchUpdater(model, config, loss_fn, optimizer)


def _make_optimizer(model: nn.Module, config: TrainConfig) -> Optimizer:
    if config.optimizer == "muon":
        return Muon(model, config.learning_rate, config.weight_decay)
    if config.optimizer.endswith("lomo"):
        cls = Lomo if config.optimizer == "lomo" else AdaLomo
        optimizer: Optimizer = cls(model, config.learning_rate)
    else:
        optimizer = _by_element(model, config)
    (group,) = optimizer.param_groups
    matrices, others = ([p for p in group["params"] if (p.ndim > 1) == wanted] for wanted in (True, False))
    if config.weight_decay and matrices:
        group.update(params=matrices, weight_decay=config.weight_decay)
        if others:
            optimizer.add_param_group({"params": others})
    return optimizer


def _by_element(model: nn.Module, config: TrainConfig) -> Optimizer:
    """AdamW or SGD."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not trained:
        raise ValueError("This rank has no parameter that requires a gradient. Leave each stage one to train.")
    is_adam = config.optimizer == "adamw"
    has_fp32_copy = bool(ds_config.engine_settings(config.ds_config))
    # Frozen weights count too, so that all stages choose alike.
    if any(map(rounding.is_narrow, model.parameters())) and not has_fp32_copy:
        return (sixteen_bits.AdamW if is_adam else sixteen_bits.SGD)(model, trained, config.learning_rate)
    if is_adam:
        return torch.optim.AdamW(trained, config.learning_rate, weight_decay=0.0, fused=True)
    return torch.optim.SGD(trained, config.learning_rate)


def make_scheduler(
    optimizer: Optimizer, config: TrainConfig, given: GivenScheduler, is_users_optimizer: bool, steps: int
) -> LRScheduler | None:
    """None if ds_config has a scheduler, which DeepSpeed runs."""
    if "scheduler" in ds_config.engine_settings(config.ds_config):
        if given is not None:
            raise ValueError("The Trainer was given an lr_scheduler, and ds_config has one too. Leave one out.")
        return None
    if given is None:
        name = config.lr_scheduler_type or ("constant" if is_users_optimizer else "linear")
        kind = name.replace("constant", "constant_with_warmup")
        return transformers.get_scheduler(kind, optimizer, config.warmup_steps, max(steps, 1))
    is_maker = isinstance(given, type) or not hasattr(given, "step")
    scheduler = given(optimizer) if callable(given) and is_maker else cast(LRScheduler, given)
    if getattr(scheduler, "optimizer", optimizer) is not optimizer:
        raise ValueError("lr_scheduler is of another optimizer. Give the Trainer that optimizer as well.")
    return scheduler
