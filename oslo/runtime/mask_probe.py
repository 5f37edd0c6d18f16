"""Finds out on a tiny model whether a config gives the same logits with the masks that masks.py prepares."""

from types import EllipsisType

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig, PreTrainedModel

from oslo.call_context import Batch
from oslo.compat.transformers_private import supports_sdpa
from oslo.families import anatomy_of, tiny
from oslo.families.answer import require
from oslo.families.assumptions import snapshot
from oslo.families.harness import probe
from oslo.kernels.attention_interface import route_to_entry
from oslo.kernels.closeness import is_close
from oslo.mixers import blocks_of
from oslo.nested import tensors_in
from oslo.runtime.losses.tasks import CausalLm, task_of
from oslo.runtime.masks import has_known_layers, prepared_masks

_DIFFERS = "it reads its padding mask for more than attention"


class MaskVerdict:
    """Keeps the answer of `takes_prepared_masks` for as long as the model's config stays as it is."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._fields: object = None
        self.holds_for(model)

    def holds_for(self, model: PreTrainedModel) -> bool:
        config = model.config
        fields = [vars(config), *(vars(one) for one in vars(config).values() if isinstance(one, PreTrainedConfig))]
        if fields != self._fields:
            self._holds = takes_prepared_masks(model)
            self._fields = snapshot(fields)
        return self._holds


def takes_prepared_masks(model: PreTrainedModel) -> bool:
    """False for a model that reads its padding mask for more than attention, as for positions or ALiBi."""
    if not isinstance(task_of(model), CausalLm) or not has_known_layers(model.config):
        return False
    return bool(_gives_same_logits(model))


@probe
def _gives_same_logits(model: PreTrainedModel) -> None:
    small = tiny.like(model, attn_implementation="sdpa" if supports_sdpa(model) else "eager")
    route_to_entry(small)
    left = tiny.padded_tokens(small, "left")
    right = tiny.padded_tokens(small, "right")
    right["labels"] = right["input_ids"].masked_fill(right["attention_mask"] == 0, -100)
    packed = {"input_ids": left["input_ids"][:1], "position_ids": torch.arange(tiny.LENGTH)[None] % 5}
    _compare(small, left)
    _compare(small, right, is_compared=right["attention_mask"] == 1)
    _compare(small, packed)
    _compare_over_a_cache(small, left)


def _prepared_logits(model: PreTrainedModel, batch: Batch) -> Tensor:
    masks = prepared_masks(model, batch, tiny.CPU, scores_only=True)
    require(masks is not None, "no mask can be prepared for it")
    logits = model(**{**batch, "attention_mask": masks}).logits
    was_built = any(getattr(mask, "was_used", False) for mask in tensors_in(masks))
    require(
        not was_built or all(block.whole for block in blocks_of(anatomy_of(model))),
        "it computes with its mask outside attention",
    )
    return logits


def _compare(model: PreTrainedModel, tokens: Batch, is_compared: Tensor | EllipsisType = ...) -> None:
    batch = {**tokens, "use_cache": False}
    require(is_close(_prepared_logits(model, batch)[is_compared], model(**batch).logits[is_compared]), _DIFFERS)


def _compare_over_a_cache(model: PreTrainedModel, batch: Batch) -> None:
    """Runs a prompt, and then one more token, unless attention is eager and so keeps its own mask for that."""
    ours = DynamicCache(config=model.config)
    theirs = DynamicCache(config=model.config)
    prompt, token = (0, tiny.LENGTH - 1), (tiny.LENGTH - 1, tiny.LENGTH)
    for start, stop in (prompt, token) if supports_sdpa(model) else (prompt,):
        step = {"input_ids": batch["input_ids"][:, start:stop], "attention_mask": batch["attention_mask"][:, :stop]}
        require(is_close(_prepared_logits(model, step | {"cache": ours}), model(**step, cache=theirs).logits), _DIFFERS)
