"""Decides on the host whether context ranks divide a call's rows, and what each query of those rows sees."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from oslo import call_context
from oslo.call_context import Batch
from oslo.compat.transformers_private import attention_implementation
from oslo.kernels.attention_mask import Documents
from oslo.mixers.attention.context import ContextMask
from oslo.mixers.attention.whole_rows import RowMask, TokenRun
from oslo.mixers.rows import document_starts, documents_in, makes_cache
from oslo.parallel.context.decoder import SplitRows
from oslo.parallel.context.ulysses import TokenParts
from oslo.runtime import batch as batches
from oslo.runtime import images, isolation
from oslo.runtime.masks import after_padding, by_layer_type, can_leave_unmasked, counts_positions
from oslo.transfer import upload

_IMPLEMENTATIONS = ("sdpa", "eager")


def divides_rows(model: PreTrainedModel, batch: Batch, ranks: int, is_scored: bool) -> bool:
    """False for a call whose cache decoding may go on from. Then each context rank computes the whole rows.

    Args:
        is_scored: whether the call computes a loss, or the labels' log-probabilities.
    """
    if ranks == 1 or call_context.current.generating_model is model or batches.has_cache(batch):
        return False
    is_training = model.training and torch.is_grad_enabled()
    only_scores = is_scored and not batch.get("use_cache")
    may_decode = (
        makes_cache(model, batch) and not batches.has_packed_documents(batch) and not is_training and not only_scores
    )
    tokens = [batch[name] for name in ("input_ids", "inputs_embeds") if isinstance(batch.get(name), Tensor)]
    return not may_decode and any(given.ndim > 1 and given.shape[1] >= ranks for given in tokens)


def check_batch(model: PreTrainedModel, batch: Batch) -> None:
    """Raises if context ranks cannot divide this batch."""
    check_implementation(model)
    images.check_for_context_ranks(model, batch)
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
    kind: type[SplitRows] = SplitRows,
) -> SplitRows:
    """Divides the rows of a batch or a micro-batch, and makes their masks.

    With `scores_only`, the call's output depends only on the positions that have a target.
    """
    shape = batches.main_input(batch).shape[:2]
    starts = document_starts(model, batch, shape)
    if starts is not None:
        isolation.require(model)
    given = batch.get("attention_mask")
    is_token = None if given is None or given.all() else given.cpu().bool()
    row_mask = _row_mask(model, batch, starts, is_token, device, scores_only)
    masks = by_layer_type(
        model.config, lambda window: ContextMask.of(shape[0], len(parts.own), row_mask, window, device)
    )
    on_device = [None if flags is None else upload(flags, device) for flags in (starts, is_token)]
    rows = kind(shape[0], parts, masks, *on_device)
    rows.documents = documents_in(starts)
    if rows.is_token is not None and counts_positions(model.config):
        rows.positions = (rows.is_token.cumsum(1) - 1).clamp_min(0)
    return rows


def _row_mask(
    model: PreTrainedModel,
    batch: Batch,
    starts: Tensor | None,
    is_token: Tensor | None,
    device: torch.device,
    scores_only: bool,
) -> RowMask:
    is_eager = attention_implementation(model.config.get_text_config()) == "eager"
    is_start, is_padding = starts, None  # padding on the left
    if is_token is not None:
        is_padding = is_token.cumsum(1) == 0
        needs_mask = not can_leave_unmasked(~is_token & ~is_padding, batch, scores_only)
        if needs_mask or (is_eager and is_padding.any()):
            return RowMask(is_eager, is_key=upload(is_token, device), leading_padding=int(is_padding.sum(1).max()))
        is_start = after_padding(is_padding)
    if is_start is None or not (is_start.any() or (is_padding is not None and is_padding.any())):
        return RowMask(is_eager)
    is_start = is_start.clone()
    is_start[:, 0] = True
    documents = Documents.starting_at(is_start, is_padding, device)
    is_padding = torch.zeros_like(is_start) if is_padding is None else is_padding
    return RowMask(is_eager, list(map(_runs, is_start, is_padding)), documents)


def _runs(is_start: Tensor, is_padding: Tensor) -> list[TokenRun]:
    """The documents and the padding in one row. Both arguments are (length,)."""
    starts = is_start.nonzero()[:, 0]
    lengths = starts.diff(append=torch.tensor([len(is_start)], device="cpu"))
    return list(map(TokenRun, lengths.tolist(), is_padding[starts].tolist()))
