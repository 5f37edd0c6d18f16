"""Images in a call of a vision-language model: which micro-batch gets which, and which ranks run the tower.

Tensor ranks and context ranks each run the whole tower. With stages, only the first does.
"""

import inspect
from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from oslo.call_context import Batch
from oslo.families.image_inputs import Images, is_pixels
from oslo.families.vision import (
    ENCODED,
    blocks_that_get_images,
    image_arguments,
    image_encoder,
    language_model,
    media_parameters,
)
from oslo.nested import edited, to_device
from oslo.parallel.data.deepspeed import is_partitioned
from oslo.parallel.data.idle import no_gradient, on_any_rank
from oslo.runtime.batch import MEDIA, main_input, media_beside_text
from oslo.runtime.state import ParallelModel, Placement

_TOWER_OUTPUTS = ("image_", "vision_", "deepstack_")  # the names of such fields of the model's output begin so


def has_media(batch: Batch) -> bool:
    """Whether the batch has images, video or audio beside its text, as they are or encoded."""
    return media_beside_text(batch) is not None or _is_encoded(batch)


def _is_encoded(batch: Batch) -> bool:
    return batch.get(ENCODED) is not None and len(batch[ENCODED]) > 0  # for text, `generate` passes an empty dict


def _given(model: PreTrainedModel, batch: Batch) -> dict[str, Any]:
    """The batch's arguments that describe its images, with the pixels first. Empty if it has no pixels."""
    names = image_arguments(model)
    if not names or batch.get(names[0]) is None:
        return {}
    return {name: batch[name] for name in names if isinstance(batch.get(name), Tensor | list | tuple)}


def _other_media(model: PreTrainedModel, batch: Batch) -> str | None:
    """The name of an input that is neither text nor known to belong to the model's images."""
    known = image_arguments(model)
    return media_beside_text({name: value for name, value in batch.items() if name not in known})


def check(model: ParallelModel, batch: Batch, splits_tokens: bool) -> None:
    """Raises if the layout cannot take the batch's images, video or audio."""
    stage = model._placed().stage
    if not has_media(batch):
        return
    later_blocks = blocks_that_get_images(model.config)
    if splits_tokens and later_blocks:
        raise ValueError(
            "This model adds its images between blocks, which needs whole rows. Turn off sequence_parallel."
        )
    if stage is None:
        return
    if (media := _other_media(model, batch) or _needed_on_every_stage(model, batch)) is not None:
        raise ValueError(
            f"Pipeline stages carry text, and images that take the place of tokens (docs/images.md), but were given "
            f"{media}. Use tensor_parallel_size."
        )
    if later_blocks > len(stage.chunks[0]):
        raise ValueError(
            f"This model adds features of its images as late as after {later_blocks} blocks, but the first stage has "
            f"{len(stage.chunks[0])}. Give it that many with pipeline_split."
        )


def _needed_on_every_stage(model: PreTrainedModel, batch: Batch) -> str | None:
    """Pixels without which `forward` does not run, or labels for the tower, whose loss the last stage would lack."""
    parameters = inspect.signature(model.forward).parameters
    for name in _given(model, batch):
        if name in parameters and parameters[name].default is inspect.Parameter.empty:
            return f"{name}, which this model needs in every call"
    further_labels = (name for name in batch if name.endswith("_labels") and name != "shift_labels")
    return next((name for name in further_labels if batch[name] is not None), None)


def check_for_context_ranks(model: PreTrainedModel, batch: Batch) -> None:
    """Raises unless the batch's media are in the embeddings before the language model divides those."""
    media = media_beside_text(batch) if language_model(model) is None else _other_media(model, batch)
    if media is not None:
        raise ValueError(
            f"Context ranks divide text, and images from a tower beside the language model (docs/images.md), but were "
            f"given {media}. Leave context_parallel_size out."
        )


def for_this_stage(placement: Placement, arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `generate`, which would run the tower on every stage that is given pixels."""
    return arguments if placement.stage is None or placement.stage.is_first else _without_pixels(arguments)


def _without_pixels(batch: Batch) -> dict[str, Any]:
    dropped = [ENCODED, *(name for name, value in batch.items() if name.startswith(MEDIA) and is_pixels(value))]
    return {name: value for name, value in batch.items() if name not in dropped}


def deal(model: ParallelModel, batch: Batch, micro_batches: list[dict[str, Any]]) -> None:
    """Gives each micro-batch the images whose tokens are in its rows."""
    if len(micro_batches) == 1:
        return
    if _is_encoded(batch):
        raise ValueError(f"Micro-batches cannot divide {ENCODED}. Pass the pixels.")
    given = _given(model, batch)
    if not given:
        return
    if batch.get("input_ids") is None:
        raise ValueError("With pipeline stages, images need input_ids, whose image tokens show each one's row.")
    images = Images(given, batch["input_ids"] == model.config.image_token_id)
    positions = _positions(model, batch)
    edges = accumulate((len(main_input(micro)) for micro in micro_batches), initial=0)
    for micro, (start, stop) in zip(micro_batches, pairwise(edges), strict=True):
        micro |= images.of_rows(start, stop)
        if positions is not None:
            micro["position_ids"] = positions[:, start:stop]


def _positions(model: PreTrainedModel, batch: Batch) -> Tensor | None:
    """(axes, rows, length), if the model would compute those of multimodal RoPE. Some number the images across rows."""
    compute = getattr(image_encoder(model), "compute_3d_position_ids", None)
    if compute is None or batch.get("position_ids") is not None:
        return None
    parameters = inspect.signature(compute).parameters.values()
    names = [one.name for one in parameters if one.kind is one.POSITIONAL_OR_KEYWORD]
    return compute(**to_device({name: batch.get(name) for name in names}, "cpu"))


def with_tower_in_place(model: ParallelModel, forward: Callable[..., ModelOutput]) -> Callable[..., ModelOutput]:
    """transformers' `forward`, which then runs the tower only where it is, and leaves no replica without gradients."""
    if model._placement is None or image_encoder(model) is None:
        return forward
    return partial(_forward, model, forward)


def _forward(model: ParallelModel, forward: Callable[..., ModelOutput], /, **inputs: Any) -> ModelOutput:
    placement = model._placed()
    stage = placement.stage
    _check_under_zero_3(model, inputs)
    if stage is not None and 0 not in stage.boundary.computed:
        output = forward(**_without_pixels(inputs))
    elif parameters := _awaited_parameters(model, placement):
        output = _anchored(model, forward, inputs, parameters)
    else:
        output = forward(**inputs)
    if stage is None:
        return output
    return edited(output, **{name: None for name in output if name.startswith(_TOWER_OUTPUTS)})  # as on every stage


def _check_under_zero_3(model: ParallelModel, batch: Batch) -> None:
    """Raises on every replica if only some would train through the tower, whose weights they must gather together."""
    if not torch.is_grad_enabled() or not any(map(is_partitioned, media_parameters(model))):
        return
    is_given = media_beside_text(batch) is not None
    some_have, some_lack = on_any_rank([is_given, not is_given], model._placed().mesh.gradient)
    if some_have and some_lack:
        raise ValueError("Under ZeRO 3, every replica's batch must have images, or none. Use fsdp=True.")


def _awaited_parameters(model: ParallelModel, placement: Placement) -> list[nn.Parameter]:
    """The towers' and projectors' trained parameters, if other replicas will wait for this one's gradients of them.

    A replica's rows may have no image, and some towers never use their last block. Under ZeRO 3 all replicas run the
    same modules, and DeepSpeed fills in the other modules' gradients.
    """
    engine = model._calling_engine
    finds_unused = engine is not None and engine.finds_unused_parameters
    if placement.mesh.gradient.size == 1 or finds_unused or not torch.is_grad_enabled():
        return []
    return [one for one in media_parameters(model) if one.requires_grad and not is_partitioned(one)]


def _anchored(
    model: PreTrainedModel, forward: Callable[..., ModelOutput], inputs: Batch, parameters: list[nn.Parameter]
) -> ModelOutput:
    """Runs `forward` on embeddings that depend on the parameters."""
    # Made first, it runs last backward. So all replicas' gradients arrive in one order, on which ZeRO 2 relies.
    anchor = _Anchor.apply(*parameters)
    if (given := inputs.get("inputs_embeds")) is not None:
        return forward(**{**inputs, "inputs_embeds": given + anchor.to(given)})
    with model.get_input_embeddings().register_forward_hook(lambda _, __, found: found + anchor.to(found)):
        return forward(**inputs)


class _Anchor(torch.autograd.Function):
    """A zero, through which a backward pass reaches the parameters and brings them nothing."""

    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        ctx.parameters = parameters
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(map(no_gradient, ctx.parameters))
