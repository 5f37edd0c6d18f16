"""torch's DistributedDataParallel as an engine."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from oslo.compat.torch_private import backward_pass_id, ddp_parameters, is_joining
from oslo.compat.torch_versions import ddp_buffer_option
from oslo.distributed.axis import Axis
from oslo.distributed.shard import expert_parameters, stored_buffers
from oslo.parallel.data import idle
from oslo.parallel.data.engine import Engine, mesh_of

# Wrappers whose reduction is switched off until their loop begins, which it never does if the caller drops it.
_paused: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()


def names_outside_ddp(wrapped: nn.Module, model: nn.Module) -> list[str]:
    """Divided experts differ between replicas, so DDP must leave them alone. `wrapped` is the model or its adapter."""
    if getattr(model, "mpu", None) is None or mesh_of(model).expert.size == 1:
        return []
    experts = expert_parameters(model)
    return [name for name, parameter in wrapped.named_parameters(remove_duplicate=False) if parameter in experts]


def check_ddp(ddp: DistributedDataParallel, model: nn.Module) -> None:
    """Refuses a wrapper over other ranks than the replicas. It works on one that is still being built."""
    mesh = mesh_of(model)
    if mesh.expert.size > 1 and expert_parameters(model).intersection(ddp_parameters(ddp)):
        raise ValueError(
            "DistributedDataParallel would overwrite every replica's experts with the first one's. Put it directly "
            "around the model or its adapter, which tell it to leave those alone."
        )
    group = vars(ddp).get("process_group")
    if group is not None and Axis.of(group).ranks not in (mesh.gradient.ranks, mesh.data.ranks):
        raise ValueError(
            "DistributedDataParallel spans ranks that hold different parts of the model, and would overwrite them "
            "with rank 0's. Pass process_group=model.mpu.get_data_parallel_group()."
        )


class _Arrivals:
    """Notes which parameters each backward pass reaches, since DDP waits for all of them.

    DDP's own `find_unused_parameters` walks the graph in every step, waits for the device, and sees neither a
    pipeline's micro-batches nor the inside of a reentrant checkpoint.
    """

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        self.parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self.idle: set[Tensor] = set()  # on this rank, since their gradients were cleared
        self._last_pass: dict[nn.Parameter, int] = {}
        for parameter in self.parameters:
            get_gradient_edge(parameter).node.register_prehook(partial(self._note, parameter))

    def _note(self, parameter: nn.Parameter, grads: tuple[Tensor | None, ...]) -> None:
        self._last_pass[parameter] = backward_pass_id()
        if grads[0] is None and parameter.grad is None:
            self.idle.add(parameter)
        else:
            self.idle.discard(parameter)

    def fill(self, backward_pass: int) -> None:
        """Brings zeros to the parameters that neither that pass nor one inside it has reached."""
        missed = [one for one in self.parameters if self._last_pass.get(one, -1) < backward_pass and one.requires_grad]
        without_gradient = [parameter for parameter in missed if parameter.grad is None]
        if missed:
            torch.autograd.backward(missed, list(map(idle.filler, missed)))
        self.idle.update(without_gradient)

    def has_any(self, backward_pass: int) -> bool:
        """False after `torch.autograd.grad`, which leaves `.grad` alone."""
        return any(last >= backward_pass for last in self._last_pass.values())


_arrivals: weakref.WeakKeyDictionary[DistributedDataParallel, _Arrivals] = weakref.WeakKeyDictionary()


class DdpEngine(Engine):
    """DDP reduces gradients in the first backward pass after a call. With stages it has to be the last."""

    module: DistributedDataParallel
    reduces_gradients = True

    def __init__(self, ddp: DistributedDataParallel) -> None:
        super().__init__(ddp)
        self._syncs = True  # in this call; False under no_sync()
        self._has_filled = False  # in the backward pass that is ending
        self._has_called_wrapper = False  # with a graph, since the last `expect_backward`
        self.finds_unused_parameters = ddp.find_unused_parameters
        if self._placement is None or not self._placement.is_sharded:
            return
        check_ddp(ddp, self.model)
        if self.mesh.pipeline.size > 1 and (ddp.find_unused_parameters or ddp.static_graph):
            raise ValueError("With pipeline stages, turn off DDP's find_unused_parameters and static_graph.")

    @classmethod
    def wrap(cls, model: nn.Module, **options: Any) -> Self:
        """Takes a parallel model, with or without an adapter, and options of DistributedDataParallel."""
        # Buffers that a checkpoint does not hold follow from the config, so they are the same on all replicas.
        if "broadcast_buffers" not in options:
            options.setdefault(ddp_buffer_option(), bool(stored_buffers(model)))
        module = model.gpu_modules()  # type: ignore[operator]  # oslo adds it to a model and to an adapter
        return cls(DistributedDataParallel(module, process_group=mesh_of(model).gradient.group, **options))

    def no_sync(self) -> AbstractContextManager[Any]:
        return self.module.no_sync()

    def _axes_left_to_average(self) -> tuple[Axis | None, Axis] | None:
        if not self.module.require_backward_grad_sync:
            return None
        return (None if self._spans_context_ranks else self.mesh.context), self.mesh.expert_gradient

    def _filling(self) -> Callable[[int], None] | None:
        ddp = self.module
        if not ddp.require_backward_grad_sync or ddp.find_unused_parameters or ddp.static_graph or is_joining(ddp):
            return None
        if ddp.process_group.size() != self._axis.size:  # the user's own choice of some replicas
            return None
        if ddp not in _arrivals:
            _arrivals[ddp] = _Arrivals(ddp_parameters(ddp))
        return self._fill

    def _fill(self, backward_pass: int) -> None:
        arrivals = _arrivals[self.module]
        self._has_filled = self.mesh.pipeline.size > 1 or arrivals.has_any(backward_pass)
        if self._has_filled:
            arrivals.fill(backward_pass)

    def _drop_fillers(self) -> None:
        if self._has_filled:
            self._has_filled = False
            arrivals = _arrivals[self.module]
            idle.drop_idle_gradients(arrivals.parameters, arrivals.idle, self._axis)

    @property
    def _axis(self) -> Axis:
        """The wrapper's ranks, in a group that also carries tensors on the host."""
        return self.mesh.gradient if self._spans_context_ranks else self.mesh.data

    @property
    def _spans_context_ranks(self) -> bool:
        return self.module.process_group.size() == self.mesh.gradient.size

    def allow_direct_calls(self) -> None:
        self.module.register_forward_pre_hook(self._note_call)

    def _note_call(self, wrapper: nn.Module, args: object) -> None:
        self._has_called_wrapper |= torch.is_grad_enabled()

    def expect_backward(self, loss: Tensor) -> None:
        if self._has_called_wrapper:  # which has prepared the reducer itself
            self._has_called_wrapper = False
            return
        if self.module.static_graph:
            raise ValueError("With static_graph, call the DistributedDataParallel wrapper and not the model inside it.")
        if self.module.require_backward_grad_sync:
            self.module.reducer.prepare_for_backward([loss])

    def expect_micro_batches(self) -> None:
        self._syncs = self.module.require_backward_grad_sync or self.module in _paused
        if self._syncs:
            self.module.require_backward_grad_sync = False
            _paused.add(self.module)

    def begin_micro_batches(self) -> None:
        if self._syncs:
            self.module.require_backward_grad_sync = True
            _paused.discard(self.module)

    def before_backward(self, losses: Sequence[Tensor], is_final: bool) -> None:
        if is_final and self._syncs:
            self.module.reducer.prepare_for_backward([])
        super().before_backward(losses, is_final)
