"""The accelerator of a trainer whose `deepspeed=` config runs in DeepSpeed: ZeRO 0 to 2, over the replicas."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn
from torch.optim import Optimizer

from oslo.compat.trainer_private import mark_as_prepared
from oslo.compat.wrapped import model_in
from oslo.distributed import ds_config
from oslo.integrations.accelerator import ReplicaAccelerator
from oslo.parallel.data import deepspeed_setup
from oslo.parallel.data.deepspeed import DeepSpeedEngine
from oslo.parallel.data.precise import precise_parameters

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_started: weakref.WeakSet[Any] = weakref.WeakSet()  # DeepSpeed's engines


class _SteppedOptimizer(AcceleratedOptimizer):
    """Shows the Trainer and its scheduler the groups of an optimizer whose steps DeepSpeed takes."""

    step_was_skipped = False

    def step(self, closure: object = None) -> None:
        pass

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        pass


class ZeroAccelerator(ReplicaAccelerator):
    """As under accelerate's own plugin, the update follows a step's last backward pass at once."""

    _zero: DeepSpeedEngine | None = None
    _optimizer: _SteppedOptimizer
    _grad_norm: Tensor

    @property
    def has_started(self) -> bool:
        return self._zero is not None

    def start(
        self, model: nn.Module, optimizer: Optimizer, settings: dict[str, Any], rows: int, batches: int
    ) -> Optimizer:
        """Starts DeepSpeed for steps of `batches` x `rows` on each replica. Returns the optimizer for the Trainer."""
        trained = next(parameter.dtype for parameter in model.parameters() if parameter.requires_grad)
        of_weights = next((name for name, dtype in _DTYPES.items() if dtype == trained), "fp32")
        precision = self.mixed_precision if self.mixed_precision in _DTYPES else of_weights
        settings = ds_config.completed(settings, rows, batches, precision)
        self._zero = self.engine = deepspeed_setup.initialize(model, settings, optimizer=optimizer)
        self._zero.allow_direct_calls()
        _started.add(self._zero.module)
        self.scaler = None  # DeepSpeed scales the loss itself
        self._optimizer = _SteppedOptimizer(optimizer, device_placement=False)
        mark_as_prepared(self._optimizer)
        return self._optimizer

    def prepare_model(self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False) -> nn.Module:
        """Other models get the 16-bit weights that DeepSpeed gives the trained one, as in TRL."""
        dtype = _DTYPES.get(self.mixed_precision)
        other = model_in(model)
        if dtype is not None and other is not self.engine.model and getattr(other, "mpu", None) is not None:
            precise = precise_parameters(other, dtype)
            for parameter in other.parameters():
                if parameter.dtype == torch.float32 and parameter not in precise:
                    parameter.data = parameter.data.to(dtype)
        return super().prepare_model(model, device_placement, evaluation_mode)

    def _replicate(self, model: nn.Module) -> nn.Module:
        return self._started().module

    def _started(self) -> DeepSpeedEngine:
        if self._zero is None:
            raise ValueError("With a deepspeed config, the model is prepared and trained by trainer.train() alone.")
        return self._zero

    @contextmanager
    def weighting_loss(self, weight: Tensor | None) -> Iterator[None]:
        """Surrounds one batch's passes."""
        zero = self._started().module
        zero.set_gradient_accumulation_boundary(self.sync_gradients)
        with super().weighting_loss(weight):
            self.loss_weight = self.loss_weight * zero.gradient_accumulation_steps()  # DeepSpeed divides by as many
            yield
        if self.sync_gradients:
            self._step()

    def _step(self) -> None:
        engine = self._started()
        norm = None if engine.checks_gradients else engine.grad_norm()  # only its own optimizers report one
        engine.module.step()
        self._grad_norm = torch.as_tensor(engine.module.get_global_grad_norm() or 0.0) if norm is None else norm
        self._optimizer.step_was_skipped = not engine.module.was_step_applied()

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        engine = self._started()
        engine.expect_backward(loss)
        engine.module.backward(loss * self.loss_weight, **kwargs)

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Tensor:
        """DeepSpeed has clipped by its config. This is the norm that it found."""
        return self._grad_norm


def stop_earlier_engines(model: nn.Module) -> None:
    """An earlier trainer's engine would go on taking the model's gradients, through its hooks."""
    for engine in list(_started):
        if model_in(engine) is model:
            _started.discard(engine)
            engine.destroy()
