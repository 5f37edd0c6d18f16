"""A checkpoint's `rollouts.pt`: the batches of a generation that lasts for more steps than have been taken."""

from pathlib import Path
from typing import Any, NamedTuple

import torch

from oslo.distributed.collectives import all_gather_objects, failing_together
from oslo.distributed.mesh import Mesh

_FILE = "rollouts.pt"
_VERSION = 1


class KeptRollouts(NamedTuple):
    batches: list[dict[str, Any]]
    batches_taken: int  # since the start of the run
    are_of_all_replicas: bool


def write(kept: KeptRollouts, folder: Path, mesh: Mesh) -> None:
    """Call it on every rank."""
    batches = [{name: x.cpu() if torch.is_tensor(x) else x for name, x in batch.items()} for batch in kept.batches]
    replicas = all_gather_objects(kept._replace(batches=batches)._asdict(), mesh.data)
    with failing_together(mesh.world):
        if mesh.world.rank == 0:
            torch.save({"version": _VERSION, "replicas": replicas}, folder / _FILE)


def read(folder: Path, device: torch.device) -> list[KeptRollouts]:
    """Each replica's. There are none if the checkpoint came at the end of a generation."""
    if not (folder / _FILE).is_file():
        return []
    saved = torch.load(folder / _FILE, map_location=device, weights_only=True)
    if saved["version"] != _VERSION:
        raise ValueError(f"{folder / _FILE} has version {saved['version']}, and this oslo reads version {_VERSION}.")
    return [KeptRollouts(**own) for own in saved["replicas"]]
