"""Each token's log-probability, from a head that never holds all the logits."""

from collections.abc import Callable

import torch
from torch import Tensor

from oslo import call_context
from oslo.call_context import Batch
from oslo.runtime.losses.scoring_head import ScoringHead, TokenScoresOutput


def score_tokens(forward: Callable[..., TokenScoresOutput], head: ScoringHead, batch: Batch) -> TokenScoresOutput:
    """Calls a model with `head` in place of its own.

    Args:
        forward: `head.model`, its `forward`, or a wrapper that calls it.
        batch: the model's inputs, with `labels` or `shift_labels`.
    """
    _check(head, batch)
    placement = head.model._placement
    has_stages = placement is not None and placement.stage is not None
    has_graph = torch.is_grad_enabled() and (call_context.current.returns_whole_batch or not has_stages)
    with call_context.using(head=head), torch.set_grad_enabled(has_graph):
        return forward(**{**batch, "use_cache": False, "return_dict": True})


def _check(head: ScoringHead, batch: Batch) -> None:
    """Runs on every rank, since the stages without the head would otherwise wait for the one that fails."""
    model = head.model
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise TypeError(f"{type(model).__name__} is not a causal language model. Load it with AutoModelForCausalLM.")
    if not 0 < head.temperature < torch.inf:
        raise ValueError(f"temperature must be a positive number, not {head.temperature!r}.")
    if batch.get("logits_to_keep"):
        raise ValueError("Scoring tokens builds no logits. Leave logits_to_keep out, and set unwanted labels to -100.")
    name = "labels" if batch.get("shift_labels") is None else "shift_labels"
    labels = batch.get(name)
    if not isinstance(labels, Tensor) or labels.is_floating_point():
        raise TypeError(f"{name} must be a tensor of token ids, with -100 where a token is not to be scored.")
    tokens = batch.get("inputs_embeds") if batch.get("input_ids") is None else batch["input_ids"]
    if tokens is not None and labels.shape != tokens.shape[:2]:
        raise ValueError(f"{name} has the shape {tuple(labels.shape)}, but the inputs have {tuple(tokens.shape[:2])}.")
