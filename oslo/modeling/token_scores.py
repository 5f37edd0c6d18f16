"""Each token's log-probability, from a head that never holds all the logits."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from oslo import call_context
from oslo.runtime.losses.scoring_head import ScoringHead, TokenScoresOutput


def score_tokens(forward: Callable[..., Any], head: ScoringHead, batch: Mapping[str, Any]) -> TokenScoresOutput:
    """Calls a model with `head` in place of its own.

    Args:
        forward: `head.model`, its `forward`, or a wrapper that calls it.
        batch: the model's inputs, with `labels` or `shift_labels`.
    """
    model = head.model
    _check(head, batch)
    has_stages = model._placement is not None and model._placement.stage is not None
    has_graph = torch.is_grad_enabled() and (call_context.current.returns_whole_batch or not has_stages)
    with call_context.using(head=head), torch.set_grad_enabled(has_graph):
        return forward(**{**batch, "use_cache": False, "return_dict": True})


def _check(head: ScoringHead, batch: Mapping[str, Any]) -> None:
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


class ScoresTokens:
    def token_log_probs(
        self: Any, input_ids: Tensor | None = None, *, labels: Tensor, temperature: float = 1.0, **inputs: Any
    ) -> Tensor:
        """Each next label's log-probability, without holding all the logits. Call it on every rank of a replica.

        Args:
            input_ids: (rows, length).
            labels: (rows, length), not shifted, as for the model's own loss. -100 marks those to ignore.
            temperature: divides the logits.
            **inputs: the model's other arguments, such as `attention_mask`.

        Returns:
            (rows, length - 1) in fp32: `log p(labels[:, t + 1] | input_ids[:, :t + 1])`, and 0 where that label is
            ignored. It has a graph, unless there are stages.
        """
        if hasattr(self, "has_virtual_tokens"):
            raise ValueError(
                "token_log_probs would leave out this adapter's virtual tokens. Call the adapted model, and take "
                "log_softmax of its logits."
            )
        if input_ids is not None:
            inputs["input_ids"] = input_ids
        output = score_tokens(self, ScoringHead(self, temperature), {**inputs, "labels": labels})
        assert output.log_probs is not None
        return output.log_probs
