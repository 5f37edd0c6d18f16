"""Images in a call of a vision-language model: which micro-batch gets which, and which ranks run the tower.

Tensor ranks each run the whole tower. With stages, only the first does.
"""

from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from oslo.call_context import Batch
from oslo.families.vision import GRID, PIXELS, blocks_that_get_images, image_modules, vision_of
from oslo.nested import edited
from oslo.parallel.data.idle import no_gradient
from oslo.runtime.batch import media_beside_text
from oslo.runtime.state import ParallelModel, Placement

_TOWER_OUTPUTS = "image_outputs"  # a field of the model's output
_ENCODED = "mm_encoder_outputs"  # an argument: the tower's outputs, as `generate` passes them


def check(model: ParallelModel, batch: Batch, splits_tokens: bool) -> None:
    """Raises if the layout cannot take the batch's images, video or audio."""
    stage = model._placed().stage
    media = media_beside_text(batch)
    if media is None:
        return
    later_blocks = blocks_that_get_images(model.config)
    if splits_tokens and later_blocks:
        raise ValueError(
            "This model adds its images between blocks, which needs whole rows. Turn off sequence_parallel."
        )
    if stage is None:
        return
    if vision_of(model.config) is not None:
        media = media_beside_text({name: value for name, value in batch.items() if name not in (PIXELS, GRID)})
    if media is not None:
        raise ValueError(
            f"Pipeline stages carry text, and the images of the models in docs/images.md, but were given {media}. "
            "Use tensor_parallel_size."
        )
    if later_blocks > len(stage.chunks[0]):
        raise ValueError(
            f"This model adds its images after each of its first {later_blocks} blocks, but the first stage has "
            f"{len(stage.chunks[0])}. Give it that many with pipeline_split."
        )


def for_this_stage(placement: Placement, arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `generate`, which would run the tower on every stage that is given pixels."""
    if placement.stage is None or placement.stage.is_first:
        return arguments
    return {name: value for name, value in arguments.items() if name != PIXELS}


def deal(model: ParallelModel, batch: Batch, micro_batches: list[dict[str, Any]]) -> None:
    """Gives each micro-batch the images whose tokens are in its rows. They come in the order of those tokens."""
    pixels, grid = batch.get(PIXELS), batch.get(GRID)
    if pixels is None or vision_of(model.config) is None:
        return
    if batch.get("input_ids") is None:
        raise ValueError("With pipeline stages, images need input_ids, whose image tokens show each one's row.")
    sizes = [1] * len(pixels) if grid is None else grid.prod(-1).tolist()  # an image's entries in `pixels`
    edges = list(accumulate(sizes, initial=0))
    counts = [int((micro["input_ids"] == model.config.image_token_id).sum()) for micro in micro_batches]
    # Each entry gives equally many tokens. So this many entries come before each micro-batch.
    starts = [tokens * len(pixels) / max(sum(counts), 1) for tokens in accumulate(counts, initial=0)]
    if edges[-1] != len(pixels) or starts[-1] != len(pixels) or not {*starts} <= {*edges}:
        raise ValueError(
            f"The batch's {sum(counts)} image tokens do not fit its {len(sizes)} images. Make both with the model's "
            "processor, and do not truncate a row inside an image."
        )
    for micro, (start, stop) in zip(micro_batches, pairwise(map(int, starts)), strict=True):
        micro[PIXELS] = pixels[start:stop] if start < stop else None
        if grid is not None:  # even if it is empty, so that positions are counted as for the whole batch
            micro[GRID] = grid[edges.index(start) : edges.index(stop)]


def with_tower_in_place(model: ParallelModel, forward: Callable[..., ModelOutput]) -> Callable[..., ModelOutput]:
    """transformers' `forward`, which then runs the tower only where it is, and leaves no replica without gradients."""
    if model._placement is None or vision_of(model.config) is None:
        return forward
    return partial(_forward, model, forward)


def _forward(model: ParallelModel, forward: Callable[..., ModelOutput], /, **inputs: Any) -> ModelOutput:
    placement = model._placed()
    stage = placement.stage
    has_tower = stage is None or 0 in stage.boundary.computed
    if not has_tower:
        inputs = {name: value for name, value in inputs.items() if name not in (PIXELS, _ENCODED)}
    parameters = _awaited_parameters(model, placement) if has_tower else []
    if parameters:
        # Made first, it runs last backward. So all replicas' gradients arrive in one order, on which ZeRO 2 relies.
        anchor = _Anchor.apply(*parameters)
        with model.get_decoder().register_forward_pre_hook(partial(_depend_on, anchor), with_kwargs=True):
            output = forward(**inputs)
    else:
        output = forward(**inputs)
    if stage is not None and _TOWER_OUTPUTS in output:  # every stage returns the same
        return edited(output, **{_TOWER_OUTPUTS: None})
    return output


def _awaited_parameters(model: ParallelModel, placement: Placement) -> list[nn.Parameter]:
    """The image path's trained parameters, if other replicas will wait for this one's gradients of them.

    A replica's rows may have no image, and some towers never use their last block.
    """
    engine = model._calling_engine
    finds_unused = engine is not None and engine.finds_unused_parameters
    if placement.mesh.gradient.size == 1 or finds_unused or not torch.is_grad_enabled():
        return []
    modules = [module for part in image_modules(model) for module in part.values()]
    return [
        parameter for module in modules for parameter in module.parameters(recurse=False) if parameter.requires_grad
    ]


def _depend_on(anchor: Tensor, _: nn.Module, args: object, kwargs: Batch) -> tuple[object, Batch]:
    embeddings = kwargs["inputs_embeds"]
    return args, {**kwargs, "inputs_embeds": embeddings + anchor.to(embeddings)}


class _Anchor(torch.autograd.Function):
    """A zero, through which a backward pass reaches the parameters and brings them nothing."""

    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        ctx.parameters = parameters
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(map(no_gradient, ctx.parameters))
