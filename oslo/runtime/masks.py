"""Prepares a fused language model's attention masks from the batch on the host.

transformers builds a dense (batch, 1, length, length) mask for any padded or packed batch, which flash attention cannot
take, and waits for the device to decide on it. It uses a mask that is already 4-D as it is, so oslo passes it one.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache, DynamicCache, PreTrainedConfig, PreTrainedModel, masking_utils

from oslo.compat.transformers_private import attention_implementation
from oslo.kernels.attention_mask import CausalMask, Documents
from oslo.mixers.attention.shared_prompts import SharedPromptsMask
from oslo.mixers.rows import Rows
from oslo.mixers.shared_prompts import SharedPrompts
from oslo.parallel.context.decoder import Masks
from oslo.runtime.batch import main_input
from oslo.runtime.losses.tasks import IGNORED, Batch, CausalLm
from oslo.transfer import upload

_FULL = "full_attention"
_SLIDING = "sliding_attention"
_WITHOUT_KEYS = ("linear_attention", "conv", "mlp", "moe")  # these take (batch, length), which marks the padding
# By kind of layer, the masks that count a row's tokens. Mixers that follow their `Rows` do without them.
_COUNTING = {"indexed_attention": "indexed_attention"} | dict.fromkeys(
    ("compressed_sparse_attention", "heavily_compressed_attention"), "compression"
)
_DIMENSIONS = {"input_ids": 2, "inputs_embeds": 3, "attention_mask": 2}  # of ordinary rows of tokens
# With any other tensor, such as token_type_ids or an image, the model may add to the mask.
_PLAIN_TENSORS = {
    *("input_ids", "inputs_embeds", "attention_mask", "position_ids", "labels", "shift_labels"),
    *("num_items_in_batch", "logits_to_keep", "seq_idx", "cu_seq_lens_q", "cu_seq_lens_k"),
}


def has_known_layers(config: PreTrainedConfig, on_context_ranks: bool = False) -> bool:
    """Whether each block is of a kind for which oslo can make the mask."""
    known = {_FULL, _SLIDING, *_WITHOUT_KEYS, *(_COUNTING if on_context_ranks else ())}
    return set(_layer_types(config) or ()) <= known


def counts_positions(config: PreTrainedConfig) -> bool:
    """Whether the model, if it is given no position ids, numbers the tokens without their padding."""
    return "compression" in map(_COUNTING.get, _layer_types(config) or ())


def _layer_types(config: PreTrainedConfig) -> list[str] | None:
    """The kinds of mask that the blocks take. A "hybrid" block takes two."""
    kinds = getattr(config.get_text_config(), "layer_types", None)
    return kinds and [one for kind in kinds for one in ((_FULL, _WITHOUT_KEYS[0]) if kind == "hybrid" else (kind,))]


def prepared_masks(model: PreTrainedModel, batch: Batch, device: torch.device, scores_only: bool) -> Masks:
    """What to pass as `attention_mask`, or None to leave the batch's own to transformers.

    Args:
        batch: the call's arguments. Its tensors that are not on the host cost a wait each.
        scores_only: whether the call's output depends only on the positions that have a target.
    """
    if not _is_plain_call(model, batch):
        return None
    tokens = main_input(batch)
    rows, length = tokens.shape[:2]
    cache = next((value for value in batch.values() if isinstance(value, Cache)), None)
    if cache is not None and type(cache) is not DynamicCache:
        return None
    is_eager = attention_implementation(model.config.get_text_config()) == "eager"
    if cache is not None and cache.get_seq_length():
        return None if is_eager else _masks_over_cache(model, batch, cache, device)
    if length == 1:
        return None

    is_start = torch.zeros(rows, length, dtype=torch.bool, device="cpu")
    is_padding = None
    if (attention_mask := batch.get("attention_mask")) is not None:
        if attention_mask.shape != (rows, length):
            return None
        is_token = attention_mask.cpu().bool()
        is_padding = is_token.cumsum(1) == 0  # on the left
        if not can_leave_unmasked(~is_token & ~is_padding, batch, scores_only):
            return None
        is_start = after_padding(is_padding)
    elif cache is None and (positions := batch.get("position_ids")) is not None:
        if positions.shape not in ((1, length), (rows, length)):
            return None
        is_start[:, 1:] = positions.cpu().diff() != 1  # transformers' rule for packed documents
        if is_start.any() and batch.get("use_cache") is not False:
            return None  # whether they count depends on whether the model makes a cache

    if is_padding is not None and not is_padding.any():
        is_padding = None
    documents = None
    if is_padding is not None or is_start.any():
        is_start[:, 0] = True
        documents = Documents.starting_at(is_start, is_padding, device)
    padding = None if documents is None or documents.is_padding is None else ~documents.is_padding
    make = partial(CausalMask.of, rows, length, documents, _hidden_dtype(model) if is_eager else torch.bool, device)
    return by_layer_type(model.config, make, padding)


def _hidden_dtype(model: PreTrainedModel) -> torch.dtype:
    """A stage's chunk may have no parameter."""
    stage = getattr(getattr(model, "_placement", None), "stage", None)
    return model.dtype if stage is None else stage.dtype


def shared_prompts_of(model: PreTrainedModel, segment_starts: Tensor, device: torch.device) -> tuple[Rows, Masks]:
    """For a batch in which each prompt stands once: its rows, and what to pass as `attention_mask`."""
    rows = SharedPrompts(segment_starts, device)
    is_eager = attention_implementation(model.config.get_text_config()) == "eager"
    make = partial(SharedPromptsMask.over, rows, segment_starts.shape, is_eager, device)
    return rows, by_layer_type(model.config, make)


def after_padding(is_padding: Tensor) -> Tensor:
    """(batch, length), boolean: the first token after each row's padding on the left."""
    return F.pad(is_padding[:, :-1] & ~is_padding[:, 1:], (1, 0))


def _is_plain_call(model: PreTrainedModel, batch: Batch) -> bool:
    """Whether the call has rows of tokens, at most a padding mask, and no other use for that mask."""
    has_other_tensors = any(isinstance(value, Tensor) and name not in _PLAIN_TENSORS for name, value in batch.items())
    if has_other_tensors or batch.get("is_causal") is not None:
        return False
    if batch.get("position_ids") is None and _counts_from_mask(model, batch):
        return False
    given = [name for name in _DIMENSIONS if batch.get(name) is not None]
    if ("input_ids" in given) == ("inputs_embeds" in given):
        return False
    tensors = {name: batch[name] for name in given if isinstance(batch[name], Tensor)}
    return all(name in tensors and tensors[name].ndim == _DIMENSIONS[name] and tensors[name].numel() for name in given)


def _counts_from_mask(model: PreTrainedModel, batch: Batch) -> bool:
    """Whether a model with images will go on from the positions of its last generation, by the padding mask."""
    has_past = any(isinstance(value, Cache) and value.get_seq_length() for value in batch.values())
    goes_on = has_past or batch.get("input_ids") is None
    return goes_on and getattr(model.base_model, "rope_deltas", None) is not None


def can_leave_unmasked(is_gap: Tensor, batch: Batch, scores_only: bool) -> bool:
    """Whether the padding after each row's first token, (batch, length), changes nothing that the call returns.

    Under a causal mask no token sees padding at the end of its row. Only the padding's own outputs change.
    """
    if not is_gap.any():
        return True
    is_at_end = bool((is_gap[:, :-1] <= is_gap[:, 1:]).all())
    if not (is_at_end and scores_only) or batch.get("output_hidden_states") or batch.get("output_attentions"):
        return False
    has_target = CausalLm().targets(batch).cpu() != batch.get("ignore_index", IGNORED)
    return has_target.shape == is_gap.shape and not (has_target & is_gap).any()


def _masks_over_cache(model: PreTrainedModel, batch: Batch, cache: Cache, device: torch.device) -> Masks:
    """transformers' own masks for padded rows, without its look at whether any token is padding."""
    if batch.get("attention_mask") is None:
        return None
    rows, length = main_input(batch).shape[:2]
    shape_of_inputs = torch.empty(rows, length, 0, dtype=model.dtype, device=device)

    padding_mask = upload(batch["attention_mask"], device)

    def make(window: int) -> Any:
        create = masking_utils.create_sliding_window_causal_mask if window else masking_utils.create_causal_mask
        config = model.config.get_text_config()
        return create(config, shape_of_inputs, padding_mask, cache, allow_is_causal_skip=False)

    return by_layer_type(model.config, make, padding_mask[:, -length:] if length > 1 else None)


def by_layer_type(config: PreTrainedConfig, make: Callable[[int], Tensor], padding: Tensor | None = None) -> Masks:
    """In the form in which `generate` passes masks for a static cache.

    Args:
        make: attention's mask, given its window or 0.
        padding: (batch, the new tokens), for the blocks that have no attention. None if nothing is padding.
    """
    window = getattr(config.get_text_config(), "sliding_window", None) or 0
    layer_types = _layer_types(config)
    if layer_types is None:
        return make(window)
    kinds = dict.fromkeys(layer_types)
    if kinds.keys() <= {*_WITHOUT_KEYS}:
        return padding
    masks: dict[str, Tensor | None] = {_COUNTING[kind]: None for kind in kinds if kind in _COUNTING}
    for kind in (kind for kind in kinds if kind not in _COUNTING):
        masks[kind] = padding if kind in _WITHOUT_KEYS else make(window if kind == _SLIDING else 0)
    return masks
