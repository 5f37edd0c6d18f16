"""The one exchange in which the ranks of a replica make sure that they are about to do the same thing."""

import torch
from torch import Tensor

from oslo.distributed.collectives import all_gather
from oslo.distributed.random import draw_seed
from oslo.families.tasks import Batch
from oslo.modeling.batch import checksum
from oslo.modeling.state import Placement


def agree(placement: Placement, batch: Batch, *, trains_stages: bool = False, needs_seed: bool = False) -> int:
    """Raises on every rank if they differ. Returns a seed that they share, drawn on the first."""
    mesh, stage = placement.mesh, placement.stage
    has_graph = trains_stages and any(isinstance(value, Tensor) and value.requires_grad for value in batch.values())
    tied = stage.tied_layer.weight.requires_grad if trains_stages and stage and stage.tied_layer else -1
    facts = torch.tensor([draw_seed() if needs_seed else 0, has_graph, tied, 0], device=mesh.device)
    facts[-1] = checksum(batch)
    seeds, graphs, tied_trains, checksums = all_gather(facts, mesh.model).t().tolist()

    if len(set(checksums)) > 1:
        raise ValueError(
            f"Ranks {list(mesh.model.ranks)} hold parts of one model, but were given different batches. Shard the "
            "data by model.mpu.get_data_parallel_rank(), not by the rank in the world, and shuffle with one seed."
        )
    if any(graphs):
        raise ValueError("With pipeline stages, gradients do not flow to the inputs. Pass input_ids, or detach them.")
    if len(set(tied_trains) - {-1}) > 1:
        raise ValueError(
            "The embedding is tied to the head, but is frozen on only one of the first and last stages. "
            "Call model.get_input_embeddings().requires_grad_(False) on every rank."
        )
    return seeds[0]
