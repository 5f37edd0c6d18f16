"""The interface of a data-parallel engine. The base class serves a model that nothing wraps."""

import copy
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import PreTrainedModel

from oslo import call_context
from oslo.checkpoint import optimizer_state
from oslo.checkpoint.reader import Reader
from oslo.compat.tags import ignoring_tags, untagged
from oslo.compat.wrapped import model_in
from oslo.distributed.axis import Axis
from oslo.distributed.collectives import all_gather_among
from oslo.distributed.mesh import Mesh
from oslo.distributed.shard import Shard, local_shards, stored_buffers
from oslo.kernels.arguments import wide_dtype
from oslo.nested import tensors_in
from oslo.parallel.data.averaging import average_gradients
from oslo.parallel.tensor import exposure

Result = TypeVar("Result")


def mesh_of(model: nn.Module) -> Mesh:
    """The mesh of a parallel model, or of the one inside an adapter."""
    if (mesh := getattr(model, "mpu", None)) is None:
        raise ValueError("This model is not parallel. Use from_pretrained_with_parallel or oslo.parallelize.")
    return mesh


class Engine:
    """Averages the replicas' gradients, and may spread the weights over the replicas too.

    Attributes:
        module: what a training loop calls: the model, or a wrapper around it.
        model: the transformers model inside that.
    """

    # Whether a backward pass communicates across replicas, so that none can stop in the middle without the others.
    reduces_gradients = False
    # Whether each replica stores only a part of the weights, so that all must make every call of the model together.
    partitions_weights = False
    # Whether the engine adds up the gradients of several backward passes and reduces them when it is told to. For any
    # other engine, a schedule makes its passes look like one.
    accumulates_micro_batches = False
    # Whether a backward pass leaves the gradients in `.grad`, for the caller to clip and to step with.
    leaves_gradients = True
    # Whether a replica's part of a weight is a run of its elements, which has lost the weight's shape.
    flattens_weights = False
    # Whether the engine scales the loss and takes the steps itself, and saves the trained weights with their state.
    holds_optimizer = False
    # Whether a backward pass may leave out trained weights that other replicas have used.
    finds_unused_parameters = False

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.model = cast(PreTrainedModel, model_in(module) or module)

    @property
    def mesh(self) -> Mesh:
        return mesh_of(self.model)

    @property
    def _placement(self) -> Any:
        """The model's `Placement`, whose class lies above this package. None if the model is not parallel."""
        return getattr(self.model, "_placement", None)

    # One call of the model

    def calling(self) -> AbstractContextManager[None]:
        """Tells the model that this engine is its caller in the body, so that it need not search the call stack."""
        may_hide_engine = not self.reduces_gradients and self.module is not self.model  # as torch.compile's wrapper can
        return nullcontext() if may_hide_engine else call_context.using(engine=self)

    def before_call(self) -> None:
        """Runs at the start of each call, while all of the model's modules are in place."""

    def with_weights(self, forward: Callable[[], Result], backward_follows: bool = False) -> Result:
        """Runs code that computes with the model's weights. `backward_follows` promises its backward pass at once."""
        return forward()

    def with_whole_weights(self, run: Callable[[], Result]) -> Result:
        """Runs many calls without a graph, for which all the weights are gathered once. Call it on every replica."""
        return run()

    @property
    def gathers_in_calls(self) -> bool:
        """Whether all the replicas must make the next call of the model together."""
        return self.partitions_weights

    def backward(self, loss: Tensor, scaler: torch.amp.GradScaler | None = None) -> None:
        (loss if scaler is None else scaler.scale(loss)).backward()

    def allow_direct_calls(self) -> None:
        """Lets a loss call `model` in place of `module`. The caller then runs `expect_backward` on every loss."""

    def expect_backward(self, loss: Tensor) -> None:
        """Has the loss's backward pass reduce the gradients, even if the calls behind it passed by `module`."""

    def no_sync(self) -> AbstractContextManager[Any]:
        """For all but the last batch of a step. The engine may then put off reducing their gradients."""
        return nullcontext()

    @torch.compiler.disable
    def watch_backward(self, output: object) -> None:
        """Has a backward pass from the output's tensors end with what the engine leaves undone."""
        roots = [tensor for tensor in tensors_in(output) if tensor.requires_grad]
        if roots and self._placement is not None:
            finish = partial(self._finish_backward, self._axes_left_to_average())
            self._placement.after_backward.watch(roots, finish, self._filling())

    def _filling(self) -> Callable[[int], None] | None:
        """What gives the engine the gradients that it still waits for when a backward pass, known by its id, ends."""
        return None

    def _drop_fillers(self) -> None:
        """Takes back the zeros that the engine has reduced for idle weights."""

    def _finish_backward(self, axes: tuple[Axis | None, Axis] | None) -> None:
        """Runs after the engine's own reduction."""
        self._drop_fillers()
        if axes is not None and self.mesh.context.size * self.mesh.expert.size > 1:
            with ignoring_tags():
                self._average(*axes)
        if self._placement.gradients is not None and self.leaves_gradients:
            self._placement.gradients.tag_new()

    def _axes_left_to_average(self) -> tuple[Axis | None, Axis] | None:
        """The ranks over which dense weights' gradients, and divided experts', are still to be averaged."""
        if self.reduces_gradients:
            return None
        # The replicas are the caller's to average, unless they have computed for each other's tokens.
        mesh = self.mesh
        return (mesh.gradient if mesh.expert.size > 1 else mesh.context), mesh.expert_gradient

    def _average(self, dense_axis: Axis | None, expert_axis: Axis) -> None:
        trained = {parameter: shard for parameter, shard in local_shards(self.model).items() if parameter.requires_grad}
        if dense_axis is not None:
            average_gradients([parameter for parameter in trained if not trained[parameter].is_expert], dense_axis)
        average_gradients([parameter for parameter in trained if trained[parameter].is_expert], expert_axis)

    # The micro-batches of a pipeline, in the order in which a schedule calls these

    def expect_micro_batches(self) -> None:
        """Runs inside the wrapper's `forward`, if the caller will run a backward pass for each micro-batch."""

    def begin_micro_batches(self) -> None:
        """Runs before the first pass."""

    def before_backward(self, losses: Sequence[Tensor], is_final: bool) -> None:
        """Runs before each backward pass of the caller's. Only the final one may reduce the gradients."""
        exposure.hide_tags()
        if is_final:
            self.watch_backward(losses)

    def finish_gradients(self, is_complete: bool) -> None:
        """Runs on all the stages after the last backward pass. `is_complete` is False on one that has failed."""

    def end_micro_batches(self) -> None:
        """Runs last, even after an error, so it must not communicate."""

    @contextmanager
    def holding_weights(self) -> Iterator[None]:
        """Surrounds forward passes that the replicas need not make equally often. FSDP2 gathers each weight once."""
        if not self.accumulates_micro_batches:
            yield
            return
        try:
            self.begin_micro_batches()
            yield
        finally:
            self.end_micro_batches()

    # Weights and gradients

    def gathered_value(self, tensor: Tensor) -> Tensor:
        """A parameter, its gradient or its optimizer state, as one replica has it. Call it on every replica."""
        return untagged(tensor)

    def stored_value(self, tensor: Tensor) -> Tensor:
        """The plain tensor that this rank holds of a gradient, or of the optimizer's state."""
        return untagged(tensor)

    def local_value(self, parameter: Tensor) -> Tensor:
        """At least this rank's elements of a parameter, at the least cost. Call it on every replica."""
        return self.gathered_value(parameter)

    def sum_over_parts_(self, own: Tensor, parameter: Tensor) -> None:
        """Turns a sum over the parameter's `own_part` into the sum over all replicas' parts. Call it on each."""

    def own_part(self, parameter: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """The elements of a parameter that this rank stores, to change in place, and the same elements of `value`.

        `value` has the shape that the parameter's shard record gives.
        """
        return parameter.detach(), value

    def grad_norm(self) -> Tensor:
        """The L2 norm of the whole model's gradient. Call it on every rank."""
        placement = self._placement
        if placement is None or not placement.is_sharded:
            return self._norm_of([one.grad for one in self.model.parameters() if one.grad is not None], 2)
        shards = local_shards(self.model).items()
        return self.norm([(parameter.grad, shard) for parameter, shard in shards if parameter.grad is not None], 2)

    def norm(self, parts: Sequence[tuple[Tensor, Shard]], order: float, absent: Collection[int] = ()) -> Tensor:
        """The norm of tensors of which this rank has these parts. Call it on every rank that is not `absent`."""
        mesh = self.mesh
        dense = [part for part, shard in parts if shard.is_primary and not shard.is_expert]
        norms = all_gather_among(self._norm_of(dense, order).float(), mesh.model, absent)
        if mesh.expert.size > 1:
            experts = [part for part, shard in parts if shard.is_primary and shard.is_expert]
            of_experts = self._norm_of(experts, order, of_experts=True).float()
            norms = torch.cat([norms, all_gather_among(of_experts, mesh.holders, absent)])
        return torch.linalg.vector_norm(norms, order)

    def clip_gradients(self, max_norm: float, norm: Tensor) -> None:
        """Scales the gradients down, if `norm`, the whole model's, is above `max_norm`."""
        with ignoring_tags():
            nn.utils.clip_grads_with_norm_(self.model.parameters(), max_norm, norm)

    def _norm_of(self, tensors: Sequence[Tensor], order: float, of_experts: bool = False) -> Tensor:
        norms = []
        for part in map(self.stored_value, tensors):
            if part.numel():  # FSDP2 may leave a replica no rows
                norms.append(torch.linalg.vector_norm(part, order, dtype=wide_dtype(part)))
        if not norms:
            return torch.zeros((), device=self.model.device)
        return torch.linalg.vector_norm(torch.stack(norms), order)

    # Copies and checkpoints

    def copy_model(self) -> PreTrainedModel:
        """A second model at the same layout, with weights of its own."""
        return copy.deepcopy(self.model)

    def loading_arguments(self) -> dict[str, Any]:
        """The arguments of `from_pretrained_with_parallel` that build this engine into a model."""
        return {}

    def snapshot(self, tensor: Tensor, host: Mesh) -> Tensor:
        """A copy of this rank's part on the CPU. Its `gathered_value` communicates on the groups of `host`."""
        if host.expert_gradient.rank:
            return torch.empty_like(tensor, device="meta")  # only the first ranks that have it write
        return tensor.detach().to("cpu", copy=True)

    def save_optimizer(self, optimizer: Optimizer, folder: Path) -> None:
        """Writes each parameter's state into a folder that exists. Call it on every rank."""
        state = optimizer_state.collect(optimizer, local_shards(self.model))
        optimizer_state.write(state, self.mesh, self.gathered_value, folder)

    def read_optimizer(self, optimizer: Optimizer, folder: Path) -> Callable[[], None]:
        """Reads this rank's part of a saved optimizer's state, and returns a function that gives it to the optimizer.

        Reading changes nothing and does not communicate, so the ranks can compare their errors in between.
        """
        states = optimizer_state.read(optimizer, local_shards(self.model), folder, self._like_parameter)
        return lambda: optimizer_state.install(optimizer, states)

    def _like_parameter(self, stored: Tensor, parameter: Tensor) -> Tensor:
        """Turns this rank's part of a tensor into one that an optimizer can combine with the parameter."""
        return stored.to(parameter.device)

    def read_weights(self, reader: Reader, only_frozen: bool = False) -> None:
        """Overwrites the parameters and buffers that the reader has, by their names in the whole model."""
        shards: dict[Tensor, Shard] = {**local_shards(self.model)}  # type: ignore[dict-item]
        for name, buffer in stored_buffers(self.model).items():
            shards[buffer] = Shard(name, tuple(buffer.shape))
        for tensor, shard in shards.items():
            if shard.name in reader.shapes and not (only_frozen and tensor.requires_grad):
                with reader.open(shard.name) as stored:
                    value = shard.take(stored, torch.empty(shard.local_shape, dtype=tensor.dtype))
                own, value = self.own_part(tensor, value)
                own.copy_(value)
