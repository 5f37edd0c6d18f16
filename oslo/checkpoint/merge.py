"""Puts the ranks' shards back together as a plain Hugging Face folder."""

import copy
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel

from oslo.distributed.collectives import all_gather_objects
from oslo.distributed.mesh import Mesh
from oslo.distributed.shard import local_shards
from oslo.modules.transformers_private import build_on_meta


def gather(model: nn.Module, mesh: Mesh, read: Callable[[nn.Parameter], Tensor]) -> dict[str, Tensor]:
    """The whole of `read(parameter)` for every parameter, on the CPU of rank 0. Other ranks get nothing."""
    primary = {parameter: shard for parameter, shard in local_shards(model).items() if shard.is_primary}
    listings = all_gather_objects([(shard, parameter.dtype) for parameter, shard in primary.items()], mesh.model)
    is_writer, whole = mesh.world.rank == 0, {}

    def place(shard: Any, local: Tensor) -> None:
        if shard.name not in whole:
            whole[shard.name] = torch.empty(shard.shape, dtype=local.dtype, device="cpu")
        shard.put(local, whole[shard.name])

    for parameter, shard in primary.items():
        local = read(parameter)  # on every replica, since ZeRO 3 has to collect it from them all
        if is_writer:
            place(shard, local)
        elif mesh.data.rank == 0:
            dist.send(local.contiguous(), 0, group=mesh.model.group)
    if is_writer:
        for rank, listing in zip(mesh.model.ranks[1:], listings[1:], strict=True):
            for shard, dtype in listing:
                local = torch.empty(shard.local_shape, dtype=dtype, device=mesh.device)
                dist.recv(local, rank, group=mesh.model.group)
                place(shard, local)
    return whole


def write(model: PreTrainedModel, cls: type, weights: dict[str, Tensor], folder: Path, options: dict[str, Any]) -> None:
    """Saves with transformers' own writer, as a `cls` with the model's config and these weights."""
    if folder.is_file():
        raise NotADirectoryError(f"Cannot save the model in {folder}, which is a file. Give a folder.")
    plain = build_on_meta(cls, copy.deepcopy(model.config), dtype=model.dtype)
    if model.can_generate():
        plain.generation_config = model.generation_config
    if options.get("push_to_hub"):
        options = {"repo_id": folder.name, **options}

    # Written aside and then moved in, so that a failure while writing leaves an earlier save as it was.
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".saving-") as staging:
        plain.save_pretrained(staging, state_dict=weights, **options)
        written = sorted(os.listdir(staging), key=lambda name: name.endswith(".json"))
        for name in written:
            os.replace(Path(staging, name), folder / name)
    # An earlier save with another number of files would otherwise be loaded in place of this one.
    variant = f".{options['variant']}" if options.get("variant") else ""
    number = "[0-9]" * 5
    stale = (
        f"model{variant}.safetensors",
        f"model{variant}-{number}-of-{number}.safetensors",
        f"model.safetensors.index{variant}.json",
    )
    for path in (path for pattern in stale for path in folder.glob(pattern) if path.name not in written):
        path.unlink()
