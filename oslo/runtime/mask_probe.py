"""Finds out on a tiny model whether a config gives the same logits with the masks that masks.py prepares."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig, PreTrainedModel

from oslo.compat.mixins import original_classes
from oslo.families import tiny
from oslo.families.switches import switches_of
from oslo.fusion.assumptions import snapshot
from oslo.fusion.coverage import has_only_whole_blocks
from oslo.kernels.attention_interface import route_to_entry
from oslo.nested import tensors_in
from oslo.runtime.losses.tasks import CausalLm, task_of
from oslo.runtime.masks import has_known_layers, prepared_masks

_WINDOW = 3  # shorter than the probe's documents
_probed: dict[tuple[type, str], bool] = {}  # by a model's class and its config's switches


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
    cls = original_classes(type(model))[0]
    key = (cls, switches_of(model.config))
    if key not in _probed:
        with tiny.undisturbed(), torch.no_grad():
            try:
                _probed[key] = _probe(tiny_model_with_window(cls, model.config, "sdpa"))
            except Exception:  # it has no tiny form, or does not take such masks
                _probed[key] = False
    return _probed[key]


def tiny_model_with_window(cls: type[PreTrainedModel], config: PreTrainedConfig, attention: str) -> PreTrainedModel:
    """A tiny model with the config's switches, whose sliding window, if it has one, is shorter than a row."""
    config = tiny.tiny_config(cls, config)
    if getattr(config.get_text_config(), "sliding_window", None):
        config.get_text_config().sliding_window = _WINDOW
    config.output_router_logits = False
    made = tiny.random_model(cls, config, attn_implementation=attention).eval()
    route_to_entry(made)
    return made


def _probe(model: PreTrainedModel) -> bool:
    left = tiny.padded_tokens(model, "left")
    right = tiny.padded_tokens(model, "right")
    right["labels"] = right["input_ids"].masked_fill(right["attention_mask"] == 0, -100)
    positions = torch.arange(tiny.LENGTH)[None] % 5
    packed = {"input_ids": left["input_ids"][:1], "position_ids": positions}
    return (
        _agrees(model, left | {"use_cache": False})
        and _agrees(model, right | {"use_cache": False}, is_compared=right["attention_mask"] == 1)
        and _agrees(model, packed | {"use_cache": False})
        and _agrees_over_a_cache(model, left)
    )


def _prepared_logits(model: PreTrainedModel, batch: dict[str, Any]) -> Tensor:
    masks = prepared_masks(model, batch, tiny.CPU, scores_only=True)
    logits = model(**batch | {"attention_mask": masks}).logits
    was_used = any(getattr(mask, "was_used", False) for mask in tensors_in(masks))
    if masks is None or (was_used and not has_only_whole_blocks(model)):
        raise ValueError("The model computes with its mask outside attention, so a dense one would be built anyway.")
    return logits


def _agrees(model: PreTrainedModel, batch: dict[str, Any], is_compared: Any = ...) -> bool:
    return _is_close(_prepared_logits(model, batch)[is_compared], model(**batch).logits[is_compared])


def _agrees_over_a_cache(model: PreTrainedModel, batch: dict[str, Tensor]) -> bool:
    """A prompt, and then one more token."""
    ours = DynamicCache(config=model.config)
    theirs = DynamicCache(config=model.config)
    for start, stop in ((0, tiny.LENGTH - 1), (tiny.LENGTH - 1, tiny.LENGTH)):
        step = {"input_ids": batch["input_ids"][:, start:stop], "attention_mask": batch["attention_mask"][:, :stop]}
        if not _is_close(_prepared_logits(model, step | {"cache": ours}), model(**step, cache=theirs).logits):
            return False
    return True


def _is_close(ours: Tensor, theirs: Tensor) -> bool:
    return bool((ours - theirs).abs().max() <= 1e-5 * theirs.abs().max())
