"""torch's FSDP2 as an engine, which `fsdp=True` builds into the model.

Without stages, each block's weights are gathered for its forward pass and again for its backward pass. With stages
they stay gathered while the micro-batches run, and the gradients are reduced once, after the last.
"""

import copy
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from oslo.compat.tags import ignoring_tags, untagged
from oslo.compat.torch_private import finish_fsdp_backward
from oslo.distributed.collectives import all_gather
from oslo.distributed.mesh import Mesh, sharding_meshes
from oslo.distributed.shard import Partition, expert_parameters, local_shards, swap_parameters
from oslo.parallel.data import fsdp_weights
from oslo.parallel.data.engine import Engine, Result
from oslo.parallel.data.fsdp_units import GatheredBlock, Units
from oslo.parallel.data.idle import drop_idle_gradients
from oslo.parallel.pipeline.stage import Stage


class FsdpEngine(Engine):
    """Each call reduces its gradients and adds them to the sharded ones, so accumulation takes no more memory."""

    reduces_gradients = True
    partitions_weights = True
    accumulates_micro_batches = True

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self._units: Units = self._placement.units
        self._tied: _TiedSum | None = None
        self._tied_weight: Tensor | None = None  # its sharded parameter
        self._has_reduced = False  # the gradients of the present micro-batches
        self._has_failed = False

    def distribute(self) -> None:
        """Makes DTensors of the parameters that are still plain, once they have their values."""
        options = self._units.options
        fsdp_weights.cut_rows(self.model, options)
        device = torch.device("cpu") if options.cpu_offload else self.mesh.device
        fsdp_weights.distribute(self.model, options, device)

    @contextmanager
    def plain_parameters(self, with_values: Container[nn.Parameter]) -> Iterator[None]:
        """For adding modules to the model. In the body it has plain parameters, as it would without FSDP2.

        They are zeros that take no memory, but for those in `with_values`. Afterwards the model has its own
        parameters again, and the new ones are sharded too. Call it on every rank.
        """
        self._units.drop()
        shards = local_shards(self.model)
        plain = {}
        for parameter in shards:
            zeros = torch.zeros((), dtype=parameter.dtype, device=self.mesh.device).expand(parameter.shape)
            value = self.gathered_value(parameter) if parameter in with_values else zeros
            plain[parameter] = nn.Parameter(value, parameter.requires_grad)
        fsdp_weights.record_rows(self.model, dict.fromkeys(shards, Partition()))
        swap_parameters(self.model, plain)
        try:
            yield
        finally:
            for parameter, stand_in in plain.items():
                parameter.requires_grad_(stand_in.requires_grad)
            swap_parameters(self.model, {stand_in: parameter for parameter, stand_in in plain.items()})
            fsdp_weights.record_rows(self.model, {parameter: shard.data for parameter, shard in shards.items()})
        self.distribute()

    def before_call(self) -> None:
        if not self._units.is_running:
            self._units.refresh()

    def with_weights(self, forward: Callable[[], Result], backward_follows: bool = False) -> Result:
        units = self._units
        if units.is_running:
            return forward()
        if not units.is_held:
            # The head is the first layer that a backward pass needs.
            for unit in units.outer:
                unit.set_reshard_after_forward(not backward_follows, recurse=False)
        try:
            return units.run(forward)
        except BaseException:
            # FSDP2 is still in the middle of the pass. A schedule has transfers left to make, and drops it afterwards.
            self._has_failed = True
            if not units.is_held:
                units.drop()
            raise

    def with_whole_weights(self, run: Callable[[], Result]) -> Result:
        self.before_call()
        return self.with_weights(lambda: self._units.run_gathered(run))

    @property
    def gathers_in_calls(self) -> bool:
        return not self._units.is_gathered

    def backward(self, loss: Tensor, scaler: torch.amp.GradScaler | None = None) -> None:
        try:
            super().backward(loss, scaler)
        except BaseException:
            if not self._units.is_held:
                self._units.drop()
            raise

    def _drop_fillers(self) -> None:
        units = self._units
        units.idle -= {self._tied_weight}  # the other end has added its gradient
        drop_idle_gradients(units.trained, units.idle, self.mesh.gradient)
        units.idle.clear()

    def begin_micro_batches(self) -> None:
        units = self._units
        tied_layer = self._placement.stage.tied_layer
        if tied_layer is not None and tied_layer.weight.requires_grad:
            self._tied_weight = tied_layer.weight
            self._tied = _TiedSum(tied_layer.weight, self._placement.stage)
        units.is_held = True
        self._set_reduces(False)
        for unit in units.all:
            unit.set_reshard_after_forward(False, recurse=False)
        units.run(lambda: None)  # gathers the outer units, which a backward pass of an earlier stage would not
        self._has_reduced = False
        self._has_failed = False

    def before_backward(self, losses: Sequence[Tensor], is_final: bool) -> None:
        # The final pass reduces each block's gradients as soon as it has them.
        self._set_reduces(is_final)
        self._has_reduced = is_final
        super().before_backward(losses, is_final)

    def finish_gradients(self, is_complete: bool) -> None:
        if is_complete and not self._has_reduced:
            self._set_reduces(True)
            finish_fsdp_backward(self._units.root)
        if self._tied is not None:
            self._tied.join()
        self._has_failed |= not is_complete

    def end_micro_batches(self) -> None:
        if self._tied is not None:
            self._tied.close()
            self._tied = None
        self._units.is_held = False
        self._set_reduces(True)
        for unit in self._units.all:
            unit.set_reshard_after_forward(True, recurse=False)
            unit.reshard()
        if self._has_failed:
            self._units.drop()

    def _set_reduces(self, reduces: bool) -> None:
        """Whether a backward pass reduces the gradients and frees the gathered weights, or leaves both as they are."""
        for unit in self._units.all:
            unit.set_requires_gradient_sync(reduces, recurse=False)
            unit.set_reshard_after_backward(reduces, recurse=False)
            unit.set_is_last_backward(reduces)

    def gathered_value(self, tensor: Tensor) -> Tensor:
        return fsdp_weights.gather_rows(tensor) if isinstance(tensor, DTensor) else untagged(tensor)

    def stored_value(self, tensor: Tensor) -> Tensor:
        return fsdp_weights.stored_part(tensor)

    def local_value(self, parameter: Tensor) -> Tensor:
        return self.stored_value(parameter)

    def sum_over_parts_(self, own: Tensor, parameter: Tensor) -> None:
        if isinstance(parameter, DTensor):
            dist.all_reduce(own, group=fsdp_weights.shard_axis(parameter.device_mesh).group)

    def own_part(self, parameter: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        return self.stored_value(parameter), value

    def clip_gradients(self, max_norm: float, norm: Tensor) -> None:
        # One multiplication takes DTensors of one mesh, and divided experts have another.
        experts = expert_parameters(self.model)
        for group in (set(self.model.parameters()) - experts, experts):
            with ignoring_tags():
                nn.utils.clip_grads_with_norm_(group, max_norm, norm)

    def _norm_of(self, tensors: Sequence[Tensor], order: float, of_experts: bool = False) -> Tensor:
        own_rows = super()._norm_of(tensors, order).to(self.mesh.device, torch.float32)
        axis = fsdp_weights.shard_axis(self._units.options.mesh_for(of_experts))
        return torch.linalg.vector_norm(all_gather(own_rows, axis), order)

    def copy_model(self) -> PreTrainedModel:
        self._units.drop()  # FSDP2's hooks cannot be copied. The model makes them again at its next call.
        copies: dict[int, object] = {id(self._units): None}  # deepcopy's memo, by the original's id
        for parameter in self.model.parameters():
            copies[id(parameter)] = nn.Parameter(parameter.detach().clone(), parameter.requires_grad)
        copied = copy.deepcopy(self.model, copies)
        blocks = [module for module in copied.modules() if isinstance(module, GatheredBlock)]
        Engine(copied)._placement.units = Units(copied, blocks, self._units.options)
        return copied

    def loading_arguments(self) -> dict[str, Any]:
        options = self._units.options
        return {
            "fsdp": True,
            "fsdp_shard_size": options.device_mesh.shape[-1] // self.mesh.context.size,
            "fsdp_param_dtype": options.param_dtype,
            "fsdp_cpu_offload": options.cpu_offload,
        }

    def snapshot(self, tensor: Tensor, host: Mesh) -> Tensor:
        if not isinstance(tensor, DTensor):
            return super().snapshot(tensor, host)
        rows = self.stored_value(tensor).to("cpu", copy=True)
        # Both meshes on every rank, since one may need new groups, and a stage may have no experts.
        options = self._units.options
        dense, experts = sharding_meshes(host, options.device_mesh.shape[-1])
        on_host = experts if experts is not None and tensor.device_mesh == options.expert_mesh else dense
        return fsdp_weights.as_dtensor(rows, on_host, tuple(tensor.shape))

    def _like_parameter(self, stored: Tensor, parameter: Tensor) -> Tensor:
        assert isinstance(parameter, DTensor)
        rows = stored.to(parameter.device)
        return fsdp_weights.as_dtensor(rows, parameter.device_mesh, tuple(parameter.shape))


class _TiedSum:
    """Adds up one call's gradients of a tied weight over the stages that have it, which hold the same rows."""

    def __init__(self, weight: Tensor, stage: Stage) -> None:
        self._weight = weight
        self._stage = stage
        self._earlier = weight.grad  # of earlier calls, and summed already
        self._is_summed = False
        weight.grad = None
        # Inside the final backward pass, since the caller need not come back to the schedule after that.
        self._hook = weight.register_post_accumulate_grad_hook(lambda _: self.join())

    @torch.no_grad()
    def join(self) -> None:
        """Takes part in the sum, for which the other end may be waiting, unless this end has."""
        if self._is_summed:
            return
        self._is_summed = True
        if self._weight.grad is None:
            self._weight.grad = torch.zeros_like(self._weight)
        rows = fsdp_weights.stored_part(self._weight.grad)
        total = rows.to(self._stage.mesh.device)  # they may be offloaded
        self._stage.sum_over_tied(total)
        rows.copy_(total)
        if self._earlier is not None:
            self._weight.grad += self._earlier

    def close(self) -> None:
        self._hook.remove()
        if not self._is_summed:
            self._weight.grad = self._earlier
