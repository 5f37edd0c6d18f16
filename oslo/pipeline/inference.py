"""Runs a batch through the stages without a graph, and gives every stage the result."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers.utils import ModelOutput

from oslo.pipeline.link import Link
from oslo.pipeline.stage import Stage


def results(output: ModelOutput, losses: Sequence[str], stage: Stage) -> dict[str, Tensor]:
    """The tensors of an output that only the last stage computes, in the dtypes in which they travel.

    On other stages these are buffers to receive them into.
    """
    others = {name: value for name, value in output.items() if isinstance(value, Tensor) and name not in losses}
    if stage.is_last:
        return {name: output[name].float() for name in losses} | {n: v.to(stage.dtype) for n, v in others.items()}
    scalars = {name: torch.empty((), dtype=torch.float32, device=stage.mesh.device) for name in losses}
    return scalars | {name: stage.empty(value) for name, value in others.items()}


def with_results(output: ModelOutput, values: dict[str, Tensor]) -> ModelOutput:
    restored = {name: value.to(output[name].dtype) if name in output else value for name, value in values.items()}
    fields: dict[str, Any] = {**output, **restored}
    return type(output)(**fields)


@torch.no_grad()
def relay(stage: Stage, compute: Callable[[], ModelOutput]) -> ModelOutput:
    """`compute` is the model's forward pass. Only the last stage's output means anything."""
    axis = stage.mesh.pipeline
    link = Link(axis)

    def side_of(block: int) -> int:
        return stage.owners[stage.chunk_of(block)] - axis.rank

    def enter(placeholder: Tensor, block: int) -> Tensor:
        hidden = stage.empty(placeholder)
        link.receive([hidden], side_of(block))
        return hidden

    with stage.connected(enter, lambda hidden, block: link.send([hidden.to(stage.dtype)], side_of(block))):
        return compute()


def infer(stage: Stage, compute: Callable[[], ModelOutput], losses: Sequence[str]) -> ModelOutput:
    """The output's cache stays this stage's own."""
    output = relay(stage, compute)
    values = {name: value.detach().contiguous() for name, value in results(output, losses, stage).items()}
    for value in values.values():
        dist.broadcast(value, stage.last_rank, group=stage.mesh.pipeline.group)
    return with_results(output, values)
