"""The tensors of an output that only the last stage computes, and how the other stages get them."""

from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from transformers.utils import ModelOutput

from oslo.nested import edited
from oslo.parallel.pipeline.stage import Stage


def results(output: ModelOutput, losses: Sequence[str], stage: Stage) -> dict[str, Tensor]:
    """The tensors of an output that only the last stage computes, in the dtypes in which they travel.

    On other stages these are buffers to receive them into.
    """
    if not stage.is_last:
        return result_buffers(output, losses, stage)
    others = {name: value.to(stage.dtype) for name, value in _other_tensors(losses, output).items()}
    return {name: output[name].float() for name in losses} | others


def result_buffers(output: Mapping[str, object], losses: Sequence[str], stage: Stage) -> dict[str, Tensor]:
    scalars = {name: torch.empty((), dtype=torch.float32, device=stage.mesh.device) for name in losses}
    return scalars | {name: stage.empty(value) for name, value in _other_tensors(losses, output).items()}


def _other_tensors(losses: Sequence[str], output: Mapping[str, object]) -> dict[str, Tensor]:
    return {name: value for name, value in output.items() if isinstance(value, Tensor) and name not in losses}


def with_results(output: ModelOutput, values: dict[str, Tensor]) -> ModelOutput:
    """A copy of the output with the last stage's values, back in the dtypes that the model gave them."""
    restored = {name: value.to(output[name].dtype) if name in output else value for name, value in values.items()}
    return edited(output, **restored)


def shared_results(output: ModelOutput, losses: Sequence[str], stage: Stage) -> ModelOutput:
    """Broadcasts the last stage's results. The output's cache stays this stage's own."""
    values = {name: value.detach().contiguous() for name, value in results(output, losses, stage).items()}
    for value in values.values():
        dist.broadcast(value, stage.last_rank, group=stage.mesh.pipeline.group)
    return with_results(output, values)
