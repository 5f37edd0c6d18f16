"""Puts FSDP2's hooks around a model's blocks, without changing its modules.

`fully_shard` swaps the class of the module that it is given, and cannot be undone. So it is given `Unit`s: modules
outside the model, each of which points at some of the model's parameters and runs a function while those are gathered.
Units can be dropped and made again, which lets an adapter be added, or a weight be frozen, at any time.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from transformers import PreTrainedModel

from oslo.compat.mixins import add_mixin
from oslo.compat.torch_private import before_fsdp_reduces
from oslo.compat.torch_versions import reduce_unused_parameters
from oslo.distributed.collectives import wait_for_transfer
from oslo.distributed.shard import expert_parameters, swap_parameters
from oslo.kernels import buffers
from oslo.parallel.data.precise import precise_parameters


@dataclass(frozen=True)
class FsdpOptions:
    device_mesh: DeviceMesh
    param_dtype: torch.dtype | None  # to gather and compute in; None is each weight's own
    cpu_offload: bool
    expert_mesh: DeviceMesh | None = None  # for the experts that expert ranks divide

    def mesh_for(self, is_expert: bool) -> DeviceMesh:
        return self.expert_mesh if is_expert and self.expert_mesh is not None else self.device_mesh


class Unit(nn.Module):
    """One of FSDP2's parameter groups: an all-gather before the call, and a reduce-scatter after its backward pass."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        super().__init__()
        self.parts = nn.ModuleList(modules)

    def forward(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)


def _inside(units: Sequence[Unit], function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, called through each unit in turn. The first is the outermost."""
    for unit in reversed(units):
        function = partial(unit, function)
    return function


class GatheredBlock(nn.Module):
    """Mixin for a block, whose weights are whole only while it is being called."""

    fsdp_units: list[Unit]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _inside(self.fsdp_units, super().__call__)(*args, **kwargs)


class Units:
    """The units of one model: some for each block, and some for all its other parameters.

    A group has one dtype, so a block in bf16 with an adapter in fp32 has two units. Divided experts are sharded over
    fewer ranks than the other weights, and so have units of their own too. So do the weights that stay in fp32 while
    the others are gathered in 16 bits.

    Attributes:
        outer: the units of the other parameters. The first is FSDP2's root, and holds all the rest.
        is_running: whether a call is inside the outer units.
        is_held: whether the weights stay gathered, as they do while a pipeline's micro-batches run.
        is_gathered: whether the model has plain, whole weights and no hooks, as it has while it generates.
        trained: the parameters that require a gradient.
        idle: those of them for which this rank has sent only zeros since their gradients were cleared.
    """

    def __init__(self, model: PreTrainedModel, blocks: Sequence[nn.Module], options: FsdpOptions) -> None:
        self.options = options
        self.outer: list[Any] = []
        self.of_blocks: list[Any] = []
        self.is_running = False
        self.is_held = False
        self.is_gathered = False
        self.trained: list[nn.Parameter] = []
        self.idle: set[Tensor] = set()
        self._model = model
        self._blocks = [add_mixin(block, GatheredBlock, fsdp_units=[]) for block in blocks]
        self._parameters: list[tuple[int, torch.dtype]] = []  # as they were when the units were made
        self._trained: list[bool] = []
        self._dtypes: dict[nn.Parameter, torch.dtype] = {}  # of the parameters, by their outlines

    @property
    def root(self) -> Any:
        return self.outer[0]

    @property
    def all(self) -> list[Any]:
        return [*self.outer, *self.of_blocks]

    def outer_parameters(self) -> set[nn.Parameter]:
        """Those that are gathered for a whole call: any that lies outside the blocks, or is shared between them."""
        names = Counter(parameter for _, parameter in self._model.named_parameters(remove_duplicate=False))
        outer = set(names)
        for block in self._blocks:
            names_here = Counter(parameter for _, parameter in block.named_parameters(remove_duplicate=False))
            outer -= {parameter for parameter in names_here if names_here[parameter] == names[parameter]}
        return outer

    def run(self, function: Callable[[], Any]) -> Any:
        """Calls the function while the parameters outside the blocks are gathered."""
        self.is_running = True
        try:
            return _inside(self.outer, function)()
        finally:
            self.is_running = False

    def run_gathered(self, function: Callable[[], Any]) -> Any:
        """Inside `run`, calls a function that builds no graph while the blocks' parameters are gathered too."""
        units_of_blocks = [block.fsdp_units for block in self._blocks]
        try:
            for unit in self.of_blocks:
                unit.unshard()
            for block in self._blocks:
                block.fsdp_units = []
            self.is_gathered = True
            return function()
        finally:
            self.is_gathered = False
            for block, units in zip(self._blocks, units_of_blocks, strict=True):
                block.fsdp_units = units
            for unit in self.of_blocks:
                unit.reshard()

    def refresh(self) -> None:
        """Makes the units, if there are none or the parameters have changed since. It does not communicate."""
        parameters = list(self._model.parameters())
        identities = [(id(parameter), parameter.dtype) for parameter in parameters]
        trained = [parameter.requires_grad for parameter in parameters]
        # peft freezes an adapter while it is disabled, which is only for calls without a graph.
        trains_others = torch.is_grad_enabled() and trained != self._trained
        if not self.outer or identities != self._parameters or trains_others:
            self.drop()
            self._make(parameters)
            self._parameters = identities
            self._trained = trained
            self.trained = [parameter for parameter in parameters if parameter.requires_grad]

    def drop(self) -> None:
        """Leaves the model with its sharded parameters and no hooks, and forgets gradients that were not reduced."""
        for unit in self.all:
            unit.set_reshard_after_forward(True, recurse=False)  # or one whose forward pass failed would stay gathered
            unit.reshard()
        for block in self._blocks:
            block.fsdp_units = []
        self.outer = []
        self.of_blocks = []
        self.is_held = False
        self.idle.clear()

    def _make(self, parameters: list[nn.Parameter]) -> None:
        # `fully_shard` takes whole parameters. It gets outlines, and at its first call adopts the model's own again.
        by_name = dict(self._model.named_parameters(remove_duplicate=False))
        outlines = {one: _outline_of(one) for one in parameters}
        swap_parameters(self._model, outlines)
        try:
            self._dtypes = {outline: one.dtype for one, outline in outlines.items()}
            self._shard_outlines()
        finally:
            for name, parameter in by_name.items():
                path, _, attribute = name.rpartition(".")
                setattr(self._model.get_submodule(path), attribute, parameter)

    def _shard_outlines(self) -> None:
        others = self.outer_parameters()
        experts = expert_parameters(self._model)
        precise = set(precise_parameters(self._model, self.options.param_dtype))
        for block in self._blocks:
            own = set(block.parameters()) - others
            block.fsdp_units = [self._unit([block], group, precise) for group in self._groups(own - experts, precise)]
            block.fsdp_units += [
                self._unit([block], group, precise, True) for group in self._groups(own & experts, precise)
            ]
            self.of_blocks += block.fsdp_units

        first, *further = self._groups(others, precise) or [set()]
        inner = [self._unit([self._model], group, precise) for group in further]
        self.outer = [self._unit([*self.of_blocks, *inner, self._model], first, precise), *inner]
        for unit in self.all:
            reduce_unused_parameters(unit)  # one replica's rows may have no image, or no token for an expert
            before_fsdp_reduces(unit, self._note_gradient)

    def _groups(self, parameters: set[nn.Parameter], precise: set[nn.Parameter]) -> list[set[nn.Parameter]]:
        """By the dtypes in which they are stored and gathered, in the same order on every rank."""
        groups: dict[tuple[bool, str], set[nn.Parameter]] = defaultdict(set)
        for parameter in parameters:
            groups[parameter in precise, str(self._dtypes[parameter])].add(parameter)
        return [groups[kind] for kind in sorted(groups)]

    def _note_gradient(self, parameter: nn.Parameter, has_gradient: bool) -> None:
        if has_gradient:
            self.idle.discard(parameter)
        elif parameter.grad is None:
            self.idle.add(parameter)

    def _unit(
        self,
        modules: list[nn.Module],
        parameters: set[nn.Parameter],
        precise: set[nn.Parameter],
        is_expert: bool = False,
    ) -> Unit:
        """A unit for these parameters of the modules."""
        from torch.distributed import fsdp  # which takes a second to import

        options = self.options
        unit: Any = Unit(modules)  # `fully_shard` changes its class
        param_dtype = options.param_dtype if precise.isdisjoint(parameters) else torch.float32
        if not all(self._dtypes[one].is_floating_point for one in parameters):
            param_dtype = None  # torch 2.11 would cast the codes
        reduce_dtype = None if param_dtype is None else torch.float32
        offload = fsdp.CPUOffloadPolicy(pin_memory=options.device_mesh.device_type != "cpu")
        fsdp.fully_shard(
            unit,
            mesh=options.mesh_for(is_expert),
            reshard_after_forward=True,
            mp_policy=fsdp.MixedPrecisionPolicy(param_dtype, reduce_dtype, cast_forward_inputs=False),
            offload_policy=offload if options.cpu_offload else fsdp.OffloadPolicy(),
            ignored_params=set(unit.parameters()) - parameters,
        )
        if options.device_mesh.device_type == "cpu":
            unit.set_custom_all_gather(_AllGather())
            unit.set_custom_reduce_scatter(_ReduceScatter())
        return unit

    def __deepcopy__(self, memo: Any) -> NoReturn:
        raise TypeError("A model under FSDP2 cannot be copied or pickled. Load it again, or use save_pretrained.")

    __reduce_ex__ = __deepcopy__


def _outline_of(parameter: nn.Parameter) -> nn.Parameter:
    """In floating point, even for quantized codes, since torch 2.11 first has each parameter require a gradient."""
    dtype = parameter.dtype if parameter.is_floating_point() else torch.float32
    return nn.Parameter(torch.empty(parameter.shape, dtype=dtype, device="meta"), parameter.requires_grad)


def _exchange(send: Tensor, receive: Tensor, group: dist.ProcessGroup, distance: int) -> None:
    """Sends to the rank that is `distance` ahead in a ring, and receives from the one that far behind."""
    receiving = dist.irecv(receive, group=group, group_src=(group.rank() - distance) % group.size())
    sending = dist.isend(send, group=group, group_dst=(group.rank() + distance) % group.size())
    assert receiving is not None and sending is not None
    wait_for_transfer(receiving, receive, group)
    wait_for_transfer(sending, send, group)


class _PooledMemory:
    """Base of FSDP2's two collectives for ranks on CPUs.

    gloo's all-gather goes through a copy of the whole result, and its reduce-scatter is an all-reduce of a copy. These
    send each part straight to its place, in pooled memory that costs no page faults.
    """

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return buffers.empty(torch.empty(0, dtype=dtype, device=device), tuple(size))


class _AllGather(_PooledMemory):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, async_op: bool = False
    ) -> None:
        parts = output_tensor.view(group.size(), -1)
        if parts[group.rank()].data_ptr() != input_tensor.data_ptr():  # FSDP2 puts the input in its place beforehand
            parts[group.rank()].copy_(input_tensor)
        for distance in range(1, group.size()):
            _exchange(input_tensor, parts[group.rank() - distance], group, distance)


class _ReduceScatter(_PooledMemory):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, op: Any, async_op: bool = False
    ) -> None:
        if op not in (dist.ReduceOp.SUM, dist.ReduceOp.AVG):
            raise ValueError(f"On CPUs, FSDP2's gradients can be summed or averaged, but not reduced by {op}.")
        parts = input_tensor.view(group.size(), -1)
        total = parts[group.rank()]  # FSDP2 has no further use for its input
        for distance in range(1, group.size()):
            _exchange(parts[(group.rank() + distance) % group.size()], output_tensor, group, distance)
            total += output_tensor
        torch.div(total, group.size() if op == dist.ReduceOp.AVG else 1, out=output_tensor)
