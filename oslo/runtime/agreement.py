"""The exchanges in which the ranks of a replica make sure that they are about to do the same thing."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, StoppingCriteriaList

from oslo.distributed.axis import Axis
from oslo.distributed.collectives import all_gather, failing_together
from oslo.distributed.random import draw_seed
from oslo.losses.tasks import Batch
from oslo.runtime import refusals
from oslo.runtime.batch import checksum
from oslo.runtime.state import Placement

_NO_OPINION = -1


def agree(model: PreTrainedModel, batch: Batch, *, trains_stages: bool = False, needs_seed: bool = False) -> int:
    """Raises on every rank if they differ. Returns a seed that they share, drawn on the first."""
    placement: Placement = model._placement
    mesh, stage = placement.mesh, placement.stage
    is_trained = any(parameter.requires_grad for parameter in model.parameters())
    fault = refusals.fault_in_modules(model) if placement.is_sharded else None
    mine = [
        fault is not None,
        draw_seed() if needs_seed else 0,
        trains_stages and any(isinstance(value, Tensor) and value.requires_grad for value in batch.values()),
        stage.tied_layer.weight.requires_grad if trains_stages and stage and stage.tied_layer else _NO_OPINION,
        placement.took_scaled_step if is_trained else _NO_OPINION,
        placement.micro_batch_size if trains_stages else 0,
        2 * model.training + torch.is_grad_enabled(),
    ]
    placement.took_scaled_step = False
    facts = torch.tensor([*mine, 0], device=mesh.device)
    facts[-1] = checksum(batch)
    faults, seeds, graphs, tied_trains, steps, micro_sizes, modes, checksums = (
        all_gather(facts, mesh.model).t().tolist()
    )

    if any(faults):
        with failing_together(mesh.model):
            if fault is not None:
                raise fault
    if _differ(steps):
        raise RuntimeError(
            "The gradients overflowed on some ranks only, and torch's GradScaler let the others take the step, so "
            "the model's parts no longer match. Go back to a checkpoint, and use oslo.GradScaler(model)."
        )
    if _differ(checksums):
        raise ValueError(
            f"Ranks {list(mesh.model.ranks)} hold parts of one model, but were given different batches. Shard the "
            "data by model.mpu.get_data_parallel_rank(), not by the rank in the world, and shuffle with one seed."
        )
    if _differ(modes):
        raise ValueError("Only some ranks are in train() mode, or under torch.no_grad(). Call the model alike on all.")
    if _differ(micro_sizes):
        raise ValueError(f"The ranks have the micro-batch sizes {micro_sizes}. Set the same one on every rank.")
    if any(graphs):
        raise ValueError("With pipeline stages, gradients do not flow to the inputs. Pass input_ids, or detach them.")
    if _differ(tied_trains):
        raise ValueError(
            "The embedding is tied to the head, but is frozen on only one of the first and last stages. "
            "Call model.get_input_embeddings().requires_grad_(False) on every rank."
        )
    return seeds[0]


def _differ(facts: list[int]) -> bool:
    return len(set(facts) - {_NO_OPINION}) > 1


class StopTogether(StoppingCriteriaList):
    """A row ends on every rank when it ends on any, as a clock or a client may decide on one alone."""

    def __init__(self, criteria: StoppingCriteriaList, axis: Axis) -> None:
        super().__init__(criteria)
        self._axis = axis

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        mine = torch.stack([super().__call__(input_ids, scores, **kwargs).long(), input_ids[:, -1]])
        ended, tokens = all_gather(mine, self._axis).unbind(1)
        if (tokens != tokens[0]).any():
            raise ValueError(
                f"Ranks {list(self._axis.ranks)} hold parts of one model, but chose different tokens. Give generate "
                "the same settings and logits processors on all of them."
            )
        return ended.any(0)
