"""One trainer's `Accelerator`, to which a "process" is a replica."""

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NoReturn, Self, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from accelerate import Accelerator, PartialState
from accelerate.utils import convert_to_fp32, recursively_apply
from torch import Tensor, nn
from torch.utils.data import DataLoader

from oslo.compat.fields import overriding
from oslo.compat.trainer_private import note_prepared
from oslo.distributed.axis import Axis
from oslo.distributed.collectives import all_gather, all_gather_objects
from oslo.integrations import loaders
from oslo.modeling.mixin import ParallelMixin
from oslo.parallel.data.choice import engine_of, replicate
from oslo.parallel.data.engine import Engine
from oslo.runtime.scaler import GradScaler

_AUTOCAST_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_REDUCTIONS = {"max": dist.ReduceOp.MAX}


class ReplicaAccelerator(Accelerator):
    """Counts, gathers and reduces over the replicas. `is_main_process` and the barriers remain the world's.

    Attributes:
        engine: the trained model's data-parallel engine.
        loss_weight: what `backward` multiplies a loss by.
    """

    engine: Engine
    loss_weight: Tensor | float = 1.0
    scaler: GradScaler | None
    flag_tensor: Tensor | None  # accelerate's, which `set_trigger` sets
    _replicas: Axis
    _ddp_options: dict[str, Any]
    _needs_even_batches: bool
    _drops_filler = False

    @classmethod
    def from_accelerator(
        cls, stock: Accelerator, model: nn.Module, ddp_options: dict[str, Any], needs_even_batches: bool
    ) -> Self:
        """Has the settings of the accelerator that the Trainer has just made."""
        accelerator = cls.__new__(cls)
        accelerator.__dict__.update(vars(stock))
        accelerator.engine = engine_of(model)
        accelerator._replicas = accelerator.engine.mesh.data
        accelerator._ddp_options = ddp_options
        accelerator._needs_even_batches = needs_even_batches
        return accelerator

    @property
    def num_processes(self) -> int:
        return self._replicas.size

    @property
    def process_index(self) -> int:
        return self._replicas.rank

    def split_between_processes(self, inputs: Any, apply_padding: bool = False) -> AbstractContextManager[Any]:
        return PartialState.split_between_processes(self, inputs, apply_padding)

    # Preparing

    def prepare_data_loader(self, data_loader: DataLoader, *args: Any, **kwargs: Any) -> Any:
        return loaders.for_replica(data_loader, self, self._needs_even_batches)

    def prepare_model(self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False) -> nn.Module:
        """A model that is only evaluated, such as a reference or a reward model, need not be parallel."""
        _set_autocast(model, self.device, _AUTOCAST_DTYPES[self.mixed_precision] if self.native_amp else None)
        note_prepared(self, model)
        if evaluation_mode:
            return model if getattr(model, "mpu", None) else model.to(self.device)
        if self.engine.model not in model.modules():
            raise ValueError(
                "A trainer with a parallel model trains that model alone. Prepare others with evaluation_mode=True."
            )
        return self._replicate(model)

    def _replicate(self, model: nn.Module) -> nn.Module:
        if self.native_amp and self.mixed_precision == "fp16":
            self.scaler = GradScaler(model)
        self.engine = replicate(model, **self._ddp_options)
        self.engine.allow_direct_calls()  # in one process `trainer.model` is what a loss is given, so it may call that
        return self.engine.module

    def end_training(self) -> None:
        """Leaves the process group, without which the model could neither save nor generate."""
        for tracker in self.trackers:
            tracker.finish()

    # Gradients

    def no_sync(self, model: nn.Module) -> AbstractContextManager[Any]:
        return self.engine.no_sync()

    def weighting_loss(self, weight: Tensor | None) -> AbstractContextManager[None]:
        return overriding(self, loss_weight=1.0 if weight is None else weight)

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        self.engine.expect_backward(loss)
        super().backward(loss * self.loss_weight, **kwargs)

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Tensor:
        model = cast(ParallelMixin, self.engine.model)
        trained = {parameter for parameter in model.parameters() if parameter.grad is not None}
        if norm_type != 2 or not trained <= set(parameters):
            raise ValueError("A parallel model is clipped by the L2 norm of all its parameters. Pass them all.")
        self.unscale_gradients()
        return model.clip_grad_norm_(max_norm)

    # The last batch of an epoch, in which replicas may have different numbers of records, or none

    @property
    def _is_in_last_batch(self) -> bool:
        # A step's batches are all read before the first runs, and only the last of them syncs the gradients.
        return self.gradient_state.end_of_dataloader and self.sync_gradients

    @property
    def ends_with_filler(self) -> bool:
        return loaders.ends_with_filler(self.gradient_state.active_dataloader)

    @property
    def has_filler(self) -> bool:
        """Whether this replica's present batch only keeps it in step with the others, and must not count."""
        return self._is_in_last_batch and self.ends_with_filler

    def without_filler(self) -> AbstractContextManager[None]:
        """In the body, gathers leave out the replicas that have a filler batch."""
        return overriding(self, _drops_filler=True)

    # Collectives

    def as_one_process(self) -> AbstractContextManager[None]:
        """In the body this replica is the only one, for code that has been given the global batch."""
        replicas = self._replicas
        return overriding(self, _replicas=replace(replicas, ranks=(replicas.ranks[replicas.rank],), rank=0))

    def gather(self, tensor: Any) -> Any:
        if self._replicas.size == 1:
            return tensor
        return recursively_apply(self._gather_rows, tensor, error_on_other_type=True)

    def _gather_rows(self, tensor: Tensor) -> Tensor:
        """(rows, ...) on each replica -> (all their rows, ...)."""
        rows = torch.atleast_1d(tensor.detach())
        if not self._is_in_last_batch:
            return all_gather(rows, self._replicas).flatten(0, 1)
        if self._drops_filler and self.has_filler:
            rows = rows[:0]
        counts = all_gather_objects(len(rows), self._replicas)
        padded = F.pad(rows, (0, 0) * (rows.ndim - 1) + (0, max(counts) - len(rows)))
        parts = zip(all_gather(padded, self._replicas), counts, strict=True)
        return torch.cat([part[:count] for part, count in parts])

    def gather_object(self, items: Any) -> Any:
        """Joins the replicas' lists."""
        if self._replicas.size == 1:
            return items
        own = [] if self._drops_filler and self.has_filler else items
        return [item for part in all_gather_objects(own, self._replicas) for item in part]

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        has_objects = use_gather_object or not _has_only_tensors(input_data)
        with self.without_filler():
            gathered = self.gather_object(input_data) if has_objects else self.gather(input_data)
        records = self.gradient_state.remainder
        if not self._is_in_last_batch or records <= 0:
            return gathered
        # The Trainer repeats a batch's loss once for each row that a full batch would have.
        if has_objects:
            return gathered[:records] if isinstance(gathered, list | tuple | Tensor) else gathered
        return recursively_apply(lambda tensor: tensor[:records] if tensor.ndim else tensor, gathered)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        def reduced(own: Tensor) -> Tensor:
            total = own.clone()
            if self._replicas.size > 1:
                dist.all_reduce(total, _REDUCTIONS.get(reduction, dist.ReduceOp.SUM), self._replicas.group)
            return total / self._replicas.size if reduction == "mean" else total

        return recursively_apply(reduced, tensor, error_on_other_type=True)

    def check_trigger(self) -> bool:
        """Whether any rank has called `set_trigger` since the last check."""
        is_set = self.flag_tensor is not None
        self.flag_tensor = None
        return any(all_gather_objects(is_set, self.engine.mesh.world))

    def save_state(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(
            "accelerate would take this rank's part of the model for the whole. Use trainer.save_model, and the "
            "trainer's own checkpoints."
        )

    load_state = save_model = get_state_dict = save_state


def _has_only_tensors(nested: Any) -> bool:
    try:
        recursively_apply(torch.numel, nested, error_on_other_type=True)
    except TypeError:
        return False
    return True


class _Autocast:
    """Mixed precision as accelerate gives it: autocast inside the model's call, and fp32 outputs.

    It is a pair of hooks. accelerate replaces `forward`, after which oslo could not tell what loss the model computes.
    """

    def __init__(self, model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        self._device = device
        self._dtype = dtype
        self._open: list[torch.autocast] = []
        self.handles = [
            model.register_forward_pre_hook(self._enter, prepend=True),
            model.register_forward_hook(self._leave, always_call=True),
        ]

    def _enter(self, model: nn.Module, args: Any) -> None:
        self._open.append(torch.autocast(self._device.type, self._dtype).__enter__())

    def _leave(self, model: nn.Module, args: Any, output: Any) -> Any:
        if self._open:  # an earlier hook may have raised
            self._open.pop().__exit__(None, None, None)
        return convert_to_fp32(output)


def _set_autocast(model: nn.Module, device: torch.device, dtype: torch.dtype | None) -> None:
    """Makes the model's calls compute in `dtype` from now on, or with None in the dtype of its weights."""
    if earlier := vars(model).pop("_autocast", None):
        for handle in earlier.handles:
            handle.remove()
    if dtype is not None:
        vars(model)["_autocast"] = _Autocast(model, device, dtype)
