"""An optimizer's state on disk, by the names and the shapes of the whole model, so that any layout reads it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from oslo.checkpoint.folder import Names
from oslo.checkpoint.save import save_shards
from oslo.checkpoint.split_reader import SplitReader
from oslo.distributed.collectives import all_gather_objects, failing_together
from oslo.distributed.mesh import Mesh
from oslo.distributed.shard import Shard
from oslo.nested import to_device

_OTHERS = "others.pt"  # step counts, and whatever else is not shaped like its parameter


def save(optimizer: Optimizer, shards: dict[Any, Shard], mesh: Mesh, folder: Path) -> None:
    shaped: dict[str, tuple[Tensor, Shard]] = {}
    others: dict[str, dict[str, Any]] = {}
    for parameter, state in optimizer.state.items():
        shard = shards[parameter]
        for key, value in state.items() if shard.is_primary else ():
            if isinstance(value, Tensor) and value.ndim and value.shape == shard.local_shape:
                shaped[f"{shard.name}/{key}"] = value, replace(shard, name=f"{shard.name}/{key}")
            else:
                others.setdefault(shard.name, {})[key] = to_device(value, "cpu")
    parts = all_gather_objects((others, bool(shaped)), mesh.model)
    with failing_together(mesh.world):
        if mesh.world.rank == 0:
            torch.save({name: state for part, _ in parts for name, state in part.items()}, folder / _OTHERS)
    if any(has_shaped for _, has_shaped in parts):
        save_shards(shaped, mesh, Tensor.detach, folder, False, {})


def read(optimizer: Optimizer, shards: dict[Any, Shard], folder: Path, device: torch.device) -> dict[Any, Any]:
    """This rank's state for each parameter."""
    others = torch.load(folder / _OTHERS, weights_only=True)
    parameters = {shards[p].name: p for group in optimizer.param_groups for p in group["params"]}
    states = {parameters[name]: state for name, state in others.items() if name in parameters}
    if (folder / Names().manifest).is_file():
        reader = SplitReader(folder / Names().manifest)
        for entry, dtype in reader.dtypes.items():
            name, _, key = entry.rpartition("/")
            if name in parameters:
                shard = shards[parameters[name]]
                with reader.open(entry) as stored:
                    value = shard.take(stored, torch.empty(shard.local_shape, dtype=dtype, device=device))
                states.setdefault(parameters[name], {})[key] = value
    return states


def install(optimizer: Optimizer, states: dict[Any, Any], is_exact: bool) -> None:
    """torch's own loading puts each value on the device that the optimizer wants, but in its parameter's dtype."""
    if is_exact:
        optimizer.state.clear()
        optimizer.state.update(states)
        return
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    numbered = {index: states[parameter] for index, parameter in enumerate(parameters) if parameter in states}
    optimizer.load_state_dict({"state": numbered, "param_groups": optimizer.state_dict()["param_groups"]})
