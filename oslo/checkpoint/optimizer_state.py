"""An optimizer's state on disk, by the names and the shapes of the whole model, so that any layout reads it."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from oslo.checkpoint.folder import FileNames
from oslo.checkpoint.origin import Held, Read
from oslo.checkpoint.save import save_shards
from oslo.checkpoint.split import SplitReader
from oslo.distributed.collectives import all_gather_objects, failing_together
from oslo.distributed.mesh import Mesh
from oslo.distributed.shard import Shard
from oslo.nested import to_device

_OTHERS = "others.pt"

OptimizerStates = dict[Tensor, dict[str, Any]]  # as in `optimizer.state`


@dataclass
class Collected:
    """The state of this rank's primary shards."""

    shaped: Held = field(default_factory=dict)  # tensors that are shaped like their parameter, as "name/key"
    others: dict[str, dict[str, Any]] = field(default_factory=dict)  # copies of step counts and the like, by name


def collect(optimizer: Optimizer, shards: dict[nn.Parameter, Shard]) -> Collected:
    collected = Collected()
    for parameter, state in optimizer.state.items():
        shard = shards[cast(nn.Parameter, parameter)]
        if not shard.is_primary:
            continue
        for key, value in state.items():
            if isinstance(value, Tensor) and value.ndim and value.shape == shard.gathered.local_shape:
                name = f"{shard.name}/{key}"
                collected.shaped[name] = value, replace(shard, name=name)
            else:
                collected.others.setdefault(shard.name, {})[key] = copy.deepcopy(to_device(value, "cpu"))
    return collected


def write(collected: Collected, mesh: Mesh, read: Read, folder: Path) -> None:
    """Call it on every rank."""
    parts = all_gather_objects((collected.others, bool(collected.shaped)), mesh.model)
    with failing_together(mesh.world):
        if mesh.world.rank == 0:
            torch.save({name: state for others, _ in parts for name, state in others.items()}, folder / _OTHERS)
    if any(has_shaped for _, has_shaped in parts):
        save_shards(collected.shaped, mesh, read, folder, False, {})


def read(
    optimizer: Optimizer,
    shards: dict[nn.Parameter, Shard],
    folder: Path,
    like_parameter: Callable[[Tensor, Tensor], Tensor],
) -> OptimizerStates:
    """This rank's state for each parameter.

    Args:
        like_parameter: takes this rank's part of a tensor and its parameter, and gives what the optimizer is to hold.
    """
    others = torch.load(folder / _OTHERS, weights_only=True)
    parameters = {shards[parameter].name: parameter for parameter in _parameters_of(optimizer)}
    states: OptimizerStates = {parameters[name]: state for name, state in others.items() if name in parameters}
    if not (folder / FileNames().manifest).is_file():
        return states
    reader = SplitReader(folder / FileNames().manifest)
    for entry, dtype in reader.dtypes.items():
        name, _, key = entry.rpartition("/")
        if name in parameters:
            parameter = parameters[name]
            with reader.open(entry) as stored:
                value = shards[parameter].take(stored, torch.empty(shards[parameter].local_shape, dtype=dtype))
            states.setdefault(parameter, {})[key] = like_parameter(value, parameter)
    return states


def install(optimizer: Optimizer, states: OptimizerStates) -> None:
    """torch's own loading puts each value on the device that the optimizer wants, but in its parameter's dtype.

    So an optimizer whose state is more precise than its weights sets `keeps_state_as_it_is`.
    """
    if getattr(optimizer, "keeps_state_as_it_is", False):
        optimizer.state.clear()
        optimizer.state.update(states)
        return
    parameters = _parameters_of(optimizer)
    numbered = {index: states[parameter] for index, parameter in enumerate(parameters) if parameter in states}
    optimizer.load_state_dict({"state": numbered, "param_groups": optimizer.state_dict()["param_groups"]})


def _parameters_of(optimizer: Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
