"""Decides on the host whether context ranks divide a call's rows, and what each query of those rows sees."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from oslo import call_context
from oslo.call_context import Batch
from oslo.compat.transformers_private import attention_implementation
from oslo.families import isolation
from oslo.kernels.causal_mask import Documents
from oslo.parallel.context.attention import ContextMask
from oslo.parallel.context.decoder import SplitRows
from oslo.parallel.context.tokens import TokenParts
from oslo.parallel.context.whole_rows import RowMask, Run
from oslo.runtime import batch as batches
from oslo.runtime.masks import by_layer_type, can_leave_unmasked
from oslo.transfer import upload

_IMPLEMENTATIONS = ("sdpa", "eager")


def _makes_cache(model: PreTrainedModel, batch: Batch) -> bool:
    """Whether plain transformers would return a KV cache."""
    if batches.has_packed_documents(batch) or (model.training and model.is_activation_checkpointing):
        return False
    use_cache = batch.get("use_cache")
    return bool(getattr(model.config.get_text_config(), "use_cache", False) if use_cache is None else use_cache)


def divides_rows(model: PreTrainedModel, batch: Batch, ranks: int, is_scored: bool) -> bool:
    """False for a call whose cache decoding may go on from. Then each context rank computes the whole rows.

    Args:
        is_scored: whether the call computes a loss, or the labels' log-probabilities.
    """
    if ranks == 1 or call_context.current.generating_model is model or batches.has_cache(batch):
        return False
    is_training = model.training and torch.is_grad_enabled()
    only_scores = is_scored and not batch.get("use_cache")
    may_decode = _makes_cache(model, batch) and not is_training and not only_scores
    tokens = [batch[name] for name in ("input_ids", "inputs_embeds") if isinstance(batch.get(name), Tensor)]
    return not may_decode and any(given.ndim > 1 and given.shape[1] >= ranks for given in tokens)


def check_batch(model: PreTrainedModel, batch: Batch) -> None:
    """Raises if context ranks cannot divide this batch."""
    check_implementation(model)
    if media := batches.media_beside_text(batch):
        raise ValueError(f"Context ranks divide text alone, but were given {media}. Leave context_parallel_size out.")
    if batch.get("is_causal") is False:
        raise ValueError("Context ranks compute causal attention only. Leave is_causal=False out.")
    tokens = batches.main_input(batch)
    if tokens.ndim != (3 if tokens.is_floating_point() else 2):
        raise ValueError(f"Context ranks divide rows of tokens, but the input has the shape {tuple(tokens.shape)}.")
    mask = batch.get("attention_mask")
    if mask is not None and getattr(mask, "shape", None) != tokens.shape[:2]:
        raise ValueError(
            f"With context ranks, attention_mask must have the shape of the tokens, {tuple(tokens.shape[:2])}. "
            "To keep packed documents apart, pass position_ids that restart, and no mask."
        )


def check_implementation(model: PreTrainedModel) -> None:
    """Raises unless context ranks can run the attention that the model is set to."""
    if (chosen := attention_implementation(model.config.get_text_config())) not in _IMPLEMENTATIONS:
        raise ValueError(
            f'Context ranks do not work with attn_implementation="{chosen}". Leave it out: on a GPU, "sdpa" runs '
            "flash attention too."
        )


def split_rows(
    model: PreTrainedModel,
    batch: Batch,
    parts: TokenParts,
    device: torch.device,
    scores_only: bool,
    mask_class: type[ContextMask] = ContextMask,
) -> SplitRows:
    """Divides the rows of a batch or a micro-batch, and makes their masks.

    With `scores_only`, the call's output depends only on the positions that have a target.
    """
    rows = len(batches.main_input(batch))
    row_mask = _row_mask(model, batch, device, scores_only)
    masks = by_layer_type(model.config, lambda window: mask_class.of(rows, parts, row_mask, window, device))
    return SplitRows(rows, parts, masks)


def _row_mask(model: PreTrainedModel, batch: Batch, device: torch.device, scores_only: bool) -> RowMask:
    is_eager = attention_implementation(model.config.get_text_config()) == "eager"
    rows, length = batches.main_input(batch).shape[:2]
    is_start = torch.zeros(rows, length, dtype=torch.bool, device="cpu")
    is_padding = torch.zeros_like(is_start)  # on the left

    if (attention_mask := batch.get("attention_mask")) is not None:
        is_token = attention_mask.cpu().bool()
        is_padding = is_token.cumsum(1) == 0
        needs_mask = not can_leave_unmasked(~is_token & ~is_padding, batch, scores_only)
        if needs_mask or (is_eager and is_padding.any()):
            return RowMask(is_eager, is_key=upload(is_token, device), leading_padding=int(is_padding.sum(1).max()))
        is_start[:, 1:] = is_padding[:, :-1] & ~is_padding[:, 1:]
    elif (positions := batch.get("position_ids")) is not None and positions.ndim == 2:
        if not _makes_cache(model, batch):
            is_start[:, 1:] = positions.cpu().diff() != 1  # transformers' rule for packed documents
        if is_start.any():
            isolation.require(model)

    if not is_start.any() and not is_padding.any():
        return RowMask(is_eager)
    is_start[:, 0] = True
    documents = Documents.starting_at(is_start, is_padding if is_padding.any() else None, device)
    return RowMask(is_eager, list(map(_runs, is_start, is_padding)), documents)


def _runs(is_start: Tensor, is_padding: Tensor) -> list[Run]:
    """The documents and the padding in one row. Both arguments are (length,)."""
    starts = is_start.nonzero()[:, 0]
    lengths = starts.diff(append=torch.tensor([len(is_start)], device="cpu"))
    return list(map(Run, lengths.tolist(), is_padding[starts].tolist()))
