"""The data-parallel pass: cuts each parameter's rows over the replicas, and shows them as FSDP2's DTensors.

A parameter's tensor slice, of shape (rows, ...), is cut as `torch.chunk` does it: each replica holds
`ceil(rows / replicas)` rows, so the last ones may hold fewer, or none.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor import Shard as ShardedAlong

from oslo.compat.tags import untagged
from oslo.compat.torch_private import with_local_tensor
from oslo.distributed.axis import Axis
from oslo.distributed.collectives import all_gather
from oslo.distributed.shard import Partition, local_shards, records, replace_parameters
from oslo.parallel.data.fsdp_units import FsdpOptions


def check_parameters(model: nn.Module) -> None:
    """Takes the whole model, so that every rank finds the same fault."""
    for name, parameter in model.named_parameters():
        if parameter.ndim == 0:
            raise ValueError(f"FSDP2 cuts weights by rows, and {name} is a scalar. Use DDP or ZeRO for this model.")


def shard_axis(device_mesh: DeviceMesh) -> Axis:
    """The replicas that hold one copy of the weights between them."""
    return Axis.of(device_mesh.get_group("shard"))


def cut_rows(model: nn.Module, options: FsdpOptions) -> None:
    """Keeps this replica's rows of each parameter that is still whole. Those on the meta device stay there."""
    partitions: dict[nn.Parameter, Partition] = {}
    values: dict[nn.Parameter, Tensor] = {}
    for parameter, shard in local_shards(model).items():
        if shard.data.ranges is None:
            device_mesh = options.mesh_for(shard.is_expert)
            axis = shard_axis(device_mesh)
            most = math.ceil(len(parameter) / axis.size)
            rows = range(len(parameter))[axis.rank * most : (axis.rank + 1) * most]
            is_copy = device_mesh.ndim > 1 and device_mesh.get_group("replicate").rank() > 0
            partitions[parameter] = Partition(0, (rows,), is_copy)
            values[parameter] = parameter.detach()[rows.start : rows.stop].clone(memory_format=torch.contiguous_format)
    record_rows(model, partitions)
    replace_parameters(model, values)


def record_rows(model: nn.Module, partitions: dict[nn.Parameter, Partition]) -> None:
    """Notes in these parameters' shard records which rows this replica holds."""
    for module in model.modules():
        held = records(module)
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            if parameter in partitions:
                held[name] = replace(held[name], data=partitions[parameter])


def distribute(model: nn.Module, options: FsdpOptions, device: torch.device) -> None:
    """Turns the parameters that hold this replica's rows into DTensors, whose values are on `device`."""
    values: dict[nn.Parameter, Tensor] = {}
    for parameter, shard in local_shards(model).items():
        if not isinstance(parameter, DTensor):
            device_mesh = options.mesh_for(shard.is_expert)
            values[parameter] = as_dtensor(parameter.detach().to(device), device_mesh, shard.gathered.local_shape)
    replace_parameters(model, values)


def as_dtensor(rows: Tensor, device_mesh: DeviceMesh, shape: tuple[int, ...]) -> DTensor:
    """This replica's rows of a tensor of that shape, without a copy."""
    placements = [*[Replicate()] * (device_mesh.ndim - 1), ShardedAlong(0)]
    stride = torch.empty(shape, device="meta").stride()
    # Through the meta device, since `from_local` would move weights that are offloaded to the mesh's device.
    outline = DTensor.from_local(rows.to("meta"), device_mesh, placements, shape=torch.Size(shape), stride=stride)
    return with_local_tensor(outline, rows)


def stored_part(tensor: Tensor) -> Tensor:
    """This replica's rows of a DTensor, or all of a plain tensor, detached and in the same memory."""
    tensor = untagged(tensor)
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def gather_rows(tensor: DTensor) -> Tensor:
    """Joins the replicas' rows. Call it on every replica."""
    axis = shard_axis(tensor.device_mesh)
    rows = stored_part(tensor)
    padded = torch.zeros(
        (math.ceil(len(tensor) / axis.size), *rows.shape[1:]), dtype=rows.dtype, device=tensor.device_mesh.device_type
    )
    padded[: len(rows)] = rows
    return all_gather(padded, axis).flatten(0, 1)[: len(tensor)]
