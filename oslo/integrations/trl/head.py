"""Answers TRL's `model(..., fused_lm_head=True)` with oslo's head, through the model's own checks and stages."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from oslo.compat.trl_private import FusedOutput
from oslo.modeling.token_scores import score_tokens
from oslo.runtime.losses import router_loss
from oslo.runtime.losses.scoring_head import ScoringHead


def add_scoring_head(head: ScoringHead) -> None:
    """Wraps the `forward` of `head.model`, as TRL does. Calls without `fused_lm_head=True` stay as they are."""
    model = head.model
    own_forward = model.forward

    @functools.wraps(type(model).forward)  # `generate` and the Trainer read the signature
    def forward(self: PreTrainedModel, *args: Any, fused_lm_head: bool = False, **batch: Any) -> Any:
        if not fused_lm_head:
            return own_forward(*args, **batch)
        for name in ("support_ids", "score_ids"):
            if batch.pop(name, None) is not None:
                raise ValueError(f"oslo's head does not take {name}. Call the model for its logits, and index those.")
        count = batch.pop("num_items_in_batch", None)
        coefficient = batch.pop("router_aux_loss_coef", None)
        return _with_loss(self, _score(functools.partial(own_forward, *args), head, batch), count, coefficient)

    model.forward = MethodType(forward, model)


def _score(forward: Callable[..., Any], head: ScoringHead, batch: dict[str, Any]) -> dict[str, Tensor]:
    """The fields of TRL's output. Its `aux_loss` has one formula for any mixture, whether or not the model has one."""
    model = head.model
    mesh = getattr(model, "mpu", None)
    has_stages = mesh is not None and mesh.pipeline.size > 1  # which compute that loss for any head
    if has_stages or not router_loss.is_wanted(model, batch):
        return dict(score_tokens(forward, head, batch))

    router_logits: list[Tensor] = []
    with model.base_model.register_forward_hook(
        lambda module, args, output: router_logits.extend(output.get("router_logits") or ())
    ):
        scores = score_tokens(forward, head, {**batch, router_loss.SWITCH: True})
    return {**scores, "aux_loss": router_loss.loss_of(model, router_logits, batch.get("attention_mask"))}


def _with_loss(
    model: PreTrainedModel, fields: dict[str, Tensor], count: Tensor | int | None, coefficient: float | None
) -> Any:
    """TRL's output, whose `loss` is the mean negative log-likelihood plus the experts' weighted `aux_loss`."""
    if count is None:
        count = fields["label_mask"].sum().clamp(min=1)
    loss = -fields["log_probs"].sum() / count
    if "aux_loss" in fields:
        if coefficient is None:
            coefficient = getattr(model.config.get_text_config(), "router_aux_loss_coef", 0.0)
        loss = loss + coefficient * fields["aux_loss"]
    return FusedOutput(**{**fields, "loss": loss})
