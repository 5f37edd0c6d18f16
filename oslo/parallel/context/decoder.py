"""The context pass: makes the module that embeds the tokens and runs the blocks do so for this rank's tokens only.

Whatever calls that module still gives it whole rows, and gets whole rows back. Only oslo's own loss takes a part.
"""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from oslo import call_context
from oslo.compat.mixins import add_mixin
from oslo.distributed import random
from oslo.families.anatomy import Anatomy
from oslo.kernels.attention_interface import route_all_to_entry
from oslo.mixers.attention.context import ContextMask
from oslo.mixers.heads import Heads
from oslo.mixers.rows import HandsOnRows, Rows
from oslo.parallel.context.ulysses import Exchange, TokenParts
from oslo.parallel.pipeline.stage import Stage
from oslo.parallel.whole_batch_rope import install_whole_batch_rope

Masks = Tensor | dict[str, Tensor | None] | None  # one for all the blocks, or one for each kind of layer


class SplitRows(Rows):
    """How one forward pass divides its rows. It is the call context's `rows`.

    Attributes:
        count: of the rows.
        masks: what the blocks get as `attention_mask`: a `ContextMask`, or one for each kind of layer.
        has_images: whether the model may add to its masks, as when an image's tokens all see each other.
        positions: (batch, length), those of a call without `position_ids`, if they are not simply 0, 1, 2, ...
    """

    has_images = False
    positions: Tensor | None = None

    def __init__(
        self, count: int, parts: TokenParts, masks: Masks, starts: Tensor | None, is_token: Tensor | None
    ) -> None:
        super().__init__(starts, is_token)
        self.count = count
        self.parts = parts
        self.masks = masks
        self.ranks = parts.axis.size
        self.own = slice(parts.own.start, parts.own.stop)

    def whole(self, part: Tensor) -> Tensor:
        return self.parts.shared(part)

    def mix(
        self, compute: Callable[..., Tensor], dealt: list[Heads], by_head: Sequence[Tensor], by_group: Sequence[Tensor]
    ) -> Tensor:
        heads, groups = zip(*dealt, strict=True)
        tensors = (*by_head, *by_group)
        inward = Exchange(self.parts, [heads] * len(by_head) + [groups] * len(by_group), [x.shape[-1] for x in tensors])
        widest = reduce(torch.promote_types, [x.dtype for x in tensors])  # since they travel in one message
        whole_rows = inward.to_heads(*(x.to(widest) for x in tensors))
        output = compute(
            dealt[self.parts.axis.rank], *(x.to(like.dtype) for x, like in zip(whole_rows, tensors, strict=True))
        )
        return Exchange(self.parts, [heads], [output.shape[-1]]).to_tokens(output)[0]


def current_split() -> SplitRows | None:
    """How the running call divides its rows, or None if each rank computes them whole."""
    rows = call_context.current.rows
    return rows if isinstance(rows, SplitRows) else None


class ContextParallelDecoder(nn.Module):
    """Mixin for the model that holds the blocks. A call without `SplitRows`, as in `generate`, runs whole rows."""

    name_prefix = ""  # the module keeps the name of its class
    stage: Stage | None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        split = current_split()
        if split is None:
            return super().forward(*args, **kwargs)
        inputs = dict(zip(inspect.signature(self.forward).parameters, args, strict=False)) | kwargs
        device = next(value.device for value in inputs.values() if isinstance(value, Tensor))
        inputs.pop("logits_to_keep", None)  # by which some cut their last blocks' tokens. The head cuts them again
        positions = inputs.pop("position_ids", None)
        if positions is None:
            in_order = torch.arange(split.parts.length, device=device)[None]
            positions = in_order if split.positions is None else split.positions

        given_masks = inputs.pop("attention_mask", None)
        own_inputs = {name: _own_tokens(value, split) for name, value in inputs.items()}
        own_inputs |= {"attention_mask": split.masks, "position_ids": split.parts.cut(positions, dim=-1)}
        if split.has_images:
            own_inputs |= {"attention_mask": _following(split.masks, given_masks), **_own_features(inputs, split)}
        largest = call_context.current.largest_position
        with (
            call_context.using(largest_position=positions.max() if largest is None else largest),
            self._own_dropout(split.parts.axis.rank, device),
        ):
            output = super().forward(**own_inputs)
        return self._with_whole_rows(output, split)

    def _own_dropout(self, rank: int, device: torch.device) -> AbstractContextManager[None]:
        """Other tokens need other dropout masks."""
        return random.seeded(random.derive_seed(random.draw_seed(), rank), device) if self.training else nullcontext()

    def _with_whole_rows(self, output: ModelOutput, split: SplitRows) -> ModelOutput:
        fields = {name: value for name, value in output.items() if name != "last_hidden_state"}
        fields = {name: _all_tokens(value, split) for name, value in fields.items()}
        hidden = output["last_hidden_state"]
        if self.stage is not None and len(self.stage.blocks) - 1 not in self.stage.boundary.computed:
            hidden = hidden.new_zeros(()).expand(split.count, split.parts.length, *hidden.shape[2:])  # a placeholder
        elif call_context.current.diverted_layer is None:
            hidden = split.parts.gather(hidden)
        return type(output)(last_hidden_state=hidden, **fields)


def _is_by_token(value: object, split: SplitRows) -> bool:
    return isinstance(value, Tensor) and value.shape[:2] == (split.count, split.parts.length)


def _own_tokens(value: Any, split: SplitRows) -> Any:
    return split.parts.cut(value) if _is_by_token(value, split) else value


def _own_features(inputs: dict[str, Any], split: SplitRows) -> dict[str, Any]:
    """This rank's part of the image features that the model adds between blocks, as in DeepStack.

    They are a list or a dict of (image tokens, hidden_size), beside a boolean argument that marks those tokens.
    """
    marks = next((one for one in inputs.values() if _is_by_token(one, split) and one.dtype == torch.bool), None)
    if marks is None:
        return {}
    is_marked = marks.reshape(*marks.shape[:2], -1)[..., 0]
    order = is_marked.flatten().cumsum(0).view_as(is_marked) - 1
    own = order[:, split.own][is_marked[:, split.own]]
    features: dict[str, Any] = {}
    for name, value in inputs.items():
        if isinstance(value, dict):
            features[name] = {block: whole[own] for block, whole in value.items()}
        elif isinstance(value, list | tuple):
            features[name] = [whole[own] for whole in value]
    return features


def _following(masks: Any, given: object) -> Any:
    """The masks, with the rule of each replaced by the dense mask for whole rows that the model has built, if any."""
    if isinstance(masks, dict):
        return {kind: _following(masks[kind], given.get(kind) if isinstance(given, dict) else given) for kind in masks}
    if not isinstance(masks, ContextMask) or not isinstance(given, Tensor) or given.ndim != 4:
        return masks
    rows, _, tokens, _ = masks.shape
    return ContextMask.of(rows, tokens, replace(masks.row_mask, dense=given), masks.window, given.device)


def _all_tokens(value: Any, split: SplitRows) -> Any:
    """Gathers what the blocks have recorded: hidden states, or routers' logits, which may have their rows flattened."""
    if isinstance(value, tuple):
        return tuple(_all_tokens(part, split) for part in value)
    if not isinstance(value, Tensor):
        return value
    if value.ndim == 2:
        return split.parts.gather(value.unflatten(0, (split.count, -1))).flatten(0, 1)
    return split.parts.gather(value)


def split_context(anatomy: Anatomy, stage: Stage | None) -> None:
    """Changes the model in place. Its parameters stay as they are."""
    decoder = anatomy.decoder
    add_mixin(decoder, ContextParallelDecoder, stage=stage)
    install_whole_batch_rope(decoder)
    for block in anatomy.local_blocks:
        route_all_to_entry(block)
        add_mixin(block, HandsOnRows)
