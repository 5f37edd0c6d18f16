"""A call's arguments: naming them, moving them, checking them and cutting them into micro-batches."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from oslo.call_context import Batch
from oslo.runtime.losses.tasks import IGNORED
from oslo.transfer import upload

_DOCUMENT_OFFSETS = ("cu_seq_lens_q", "cu_seq_lens_k")  # where each packed document starts in the flattened rows
_NOT_BY_ROW = ("logits_to_keep", "num_items_in_batch", "cache_position", *_DOCUMENT_OFFSETS)
# How the names of arguments for images, video and audio begin.
MEDIA = ("pixel_values", "flattened_patches", "input_features", "input_values", "image_", "audio_")


@functools.cache
def _positional_names(forward: Callable[..., Any]) -> list[str]:
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    return [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]


def by_name(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """All of a call's arguments as keywords. `forward` is the unbound method, whose first parameter is `self`."""
    names = _positional_names(forward) if args else []
    if len(args) > len(names):
        raise TypeError(f"forward takes at most {len(names)} positional arguments, but was given {len(args)}.")
    return dict(**dict(zip(names, args, strict=False)), **kwargs)


def to_device(batch: Batch, device: torch.device) -> dict[str, Any]:
    """Moves the arguments that are tensors. The host does not wait for the copies."""
    return {name: upload(value, device) if isinstance(value, Tensor) else value for name, value in batch.items()}


def with_indices_on_host(batch: Batch) -> dict[str, Any]:
    """Fetches the tokens, masks and labels, so that the call waits for the device once and not at each look at them."""
    fetched = dict(batch)
    for name in ("input_ids", "attention_mask", "position_ids", "labels", "shift_labels"):
        value = batch.get(name)
        if isinstance(value, Tensor) and value.ndim <= 2 and not value.requires_grad:
            fetched[name] = value.cpu()
    return fetched


def has_cache(batch: Batch) -> bool:
    return any(isinstance(value, Cache) for value in batch.values())


def main_input(batch: Batch) -> Tensor:
    """The tensor whose first dimension is the batch's rows: the tokens or their embeddings, or else the images."""
    given = [batch[name] for name in ("input_ids", "inputs_embeds") if batch.get(name) is not None]
    if not given:
        others = [batch[name] for name in ("pixel_values", "decoder_input_ids") if batch.get(name) is not None]
        given = others[:1]
    if len(given) != 1 or not isinstance(given[0], Tensor):
        raise ValueError("Pass either input_ids or inputs_embeds, or an image model's pixel_values, as a tensor.")
    if not given[0].numel():
        raise ValueError(f"The batch is empty: its shape is {tuple(given[0].shape)}.")
    return given[0]


def has_packed_documents(batch: Batch) -> bool:
    """Whether a row holds several documents. transformers takes position ids that restart, with no mask, for that."""
    positions = batch.get("position_ids")
    if not isinstance(positions, Tensor) or positions.shape[-1] < 2 or batch.get("attention_mask") is not None:
        return False
    return not has_cache(batch) and bool((positions[..., 1:] == 0).any())


def media_beside_text(batch: Batch) -> str | None:
    """The name of an image, video or audio input, if there are tokens as well."""
    has_text = any(batch.get(name) is not None for name in ("input_ids", "inputs_embeds"))
    media = (name for name in batch if name.startswith(MEDIA))
    return next((name for name in media if has_text and batch[name] is not None), None)


def check_indices(batch: Batch, tokens: int | None, classes: dict[str, int]) -> None:
    """Raises if a token id is not below `tokens`, or a label is not below its argument's number of `classes`.

    Every rank checks before the call, since only some ranks hold the layers that would object.
    """
    ids = dict.fromkeys(("input_ids", "decoder_input_ids", "token_type_ids"), tokens) if tokens else {}
    for name, count in {**ids, **classes}.items():
        if (indices := batch.get(name)) is None:
            continue
        if name in classes:
            indices = indices[indices != batch.get("ignore_index", IGNORED)]
        wrong = indices[(indices < 0) | (indices >= count)]
        if wrong.numel():
            raise IndexError(f"{name} contains {wrong[0].item()}, but this model takes only 0 to {count - 1}.")


def _row_dim(name: str, value: object, batch: Batch) -> int | None:
    """The dimension of an argument that has an entry for each row of the batch, if any has."""
    if not isinstance(value, Tensor) or not value.ndim or name in _NOT_BY_ROW:
        return None
    dim = 0
    if name == "position_ids":
        tokens = main_input(batch)
        # One more leading dimension holds the axes of multimodal RoPE; one fewer means that the rows share them.
        token_dims = tokens.ndim - 1 if tokens.is_floating_point() else tokens.ndim  # embeddings add hidden_size
        dim = value.ndim - token_dims
    return dim if dim >= 0 and value.shape[dim] == len(main_input(batch)) else None


def split(batch: Batch, size: int) -> list[dict[str, Any]]:
    """Micro-batches of `size` rows; the last may have fewer. What has no row for each example goes to them all."""
    micro_batches = [dict(batch) for _ in range(0, len(main_input(batch)), size)]
    for name, value in batch.items():
        if (dim := _row_dim(name, value, batch)) is not None:
            for micro, part in zip(micro_batches, value.split(size, dim), strict=True):
                micro[name] = part
    for name in _DOCUMENT_OFFSETS:
        if batch.get(name) is not None:
            _split_offsets(name, batch[name], micro_batches)
    return micro_batches


def _split_offsets(name: str, offsets: Tensor, micro_batches: list[dict[str, Any]]) -> None:
    """Gives each micro-batch offsets from its own first token. The others' documents become empty ones."""
    start = 0
    for micro in micro_batches:
        rows, length = main_input(micro).shape[:2]
        end = start + rows * length
        micro[name] = offsets.clamp(start, end) - start
        start = end


def blank_row(batch: Batch) -> dict[str, Any]:
    """One row of zeros with the batch's options, which has the shapes of a real row and none of its mistakes."""
    main = main_input(batch)
    data = Tensor | Cache | Mapping
    row = {name: value for name, value in batch.items() if name == "logits_to_keep" or not isinstance(value, data)}
    return row | {name: torch.zeros_like(main[:1]) for name, value in batch.items() if value is main}
