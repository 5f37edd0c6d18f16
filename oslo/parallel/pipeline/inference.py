"""Runs a batch through the stages without a graph, and gives every stage the result."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers.utils import ModelOutput

from oslo.nested import edited
from oslo.parallel.pipeline.failure import Failure
from oslo.parallel.pipeline.link import Link
from oslo.parallel.pipeline.stage import Stage


def results(output: ModelOutput, losses: Sequence[str], stage: Stage) -> dict[str, Tensor]:
    """The tensors of an output that only the last stage computes, in the dtypes in which they travel.

    On other stages these are buffers to receive them into.
    """
    if not stage.is_last:
        return result_buffers(output, losses, stage)
    others = {name: value.to(stage.dtype) for name, value in _other_tensors(losses, output).items()}
    return {name: output[name].float() for name in losses} | others


def result_buffers(output: Mapping[str, Any], losses: Sequence[str], stage: Stage) -> dict[str, Tensor]:
    scalars = {name: torch.empty((), dtype=torch.float32, device=stage.mesh.device) for name in losses}
    return scalars | {name: stage.empty(value) for name, value in _other_tensors(losses, output).items()}


def _other_tensors(losses: Sequence[str], output: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name: value for name, value in output.items() if isinstance(value, Tensor) and name not in losses}


def with_results(output: ModelOutput, values: dict[str, Tensor]) -> ModelOutput:
    """A copy of the output with the last stage's values, back in the dtypes that the model gave them."""
    restored = {name: value.to(output[name].dtype) if name in output else value for name, value in values.items()}
    return edited(output, **restored)


@torch.no_grad()
def relay(stage: Stage, compute: Callable[[], ModelOutput], failure: Failure, rows: int) -> ModelOutput:
    """Runs `compute`, the model's forward pass, on each stage in turn. Only the last stage's output has real values."""
    axis = stage.mesh.pipeline
    link = Link(axis)

    def side_of(block: int) -> int:
        """Where the block's owner is, counted in ranks from this one."""
        return stage.owners[stage.chunk_of(block)] - axis.rank

    def enter(placeholder: Tensor, block: int) -> Tensor:
        hidden = stage.empty(placeholder)
        link.receive([hidden], side_of(block))
        return hidden

    def leave(hidden: Tensor, block: int) -> None:
        link.send([hidden.to(stage.dtype)], side_of(block))

    with failure.caught(), stage.connected(enter, leave) as call:
        output = compute()
    if failure.error:  # the other stages are waiting for the transfers that this one has not made
        for block in range(1, len(stage.blocks)):
            is_own = block in call.computed
            if is_own != (block - 1 in call.computed) and block not in call.crossed:
                zeros = stage.zeros(rows * failure.shapes_after_error().hidden_elements)
                if is_own:
                    enter(zeros, block - 1)
                else:
                    leave(zeros, block)
    failure.raise_on_all()
    return output


def infer(
    stage: Stage, compute: Callable[[], ModelOutput], losses: Sequence[str], failure: Failure, rows: int
) -> ModelOutput:
    """`relay`, after which the last stage broadcasts its results. The output's cache stays this stage's own."""
    output = relay(stage, compute, failure, rows)
    values = {name: value.detach().contiguous() for name, value in results(output, losses, stage).items()}
    for value in values.values():
        dist.broadcast(value, stage.last_rank, group=stage.mesh.pipeline.group)
    return with_results(output, values)
