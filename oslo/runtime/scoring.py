"""One pass of transformers' `forward` on this rank, and the choice of what computes its loss."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from oslo import call_context
from oslo.compat.transformers_private import has_custom_loss
from oslo.losses.lm_loss import edited, forward_without_logits
from oslo.losses.tasks import Batch, CausalLm, Task, task_of
from oslo.runtime.state import Placement

LossFunction = Callable[[Tensor, Tensor], Tensor]  # of whole logits and unshifted labels


class Scorer:
    """Runs the model on a batch or a micro-batch.

    The loss comes from the first of these that applies: a head in the call context, the caller's `loss_fn`, oslo's
    language-model loss that builds no logits, and the model's own.

    Attributes:
        task: what the model's head computes.
        losses: the names of the outputs that will hold a loss.
    """

    def __init__(self, model: PreTrainedModel, forward: Callable[..., Any], batch: dict[str, Any]) -> None:
        """Removes oslo's own arguments from `batch`. `forward` is transformers', bound to the model."""
        self._model = model
        self._placement: Placement | None = model._placement
        self.task = task_of(model) or Task()
        self.head = call_context.current.head
        self.loss_fn: LossFunction | None = batch.pop("loss_fn", None)
        self.mean_over: str = batch.pop("mean_over", "tokens")
        wants_logits: bool | None = batch.pop("output_logits", None)

        embed = call_context.current.embed
        self._forward = forward if embed is None else partial(_forward_embedded, forward, embed)
        if self.head is not None:
            self.losses = []
        elif self.loss_fn is not None:
            self.losses = ["loss"]
        else:
            self.losses = self.task.losses(batch)
        self._skips_logits = self._can_skip_logits(wants_logits)

        if self.mean_over not in ("tokens", "rows"):
            raise ValueError(f'mean_over must be "tokens" or "rows", not {self.mean_over!r}.')
        if self.loss_fn and (batch.get("labels") is None or "labels" not in self.task.labels):
            raise ValueError("loss_fn needs labels, and a model with a head that takes them.")

    def _can_skip_logits(self, wants_logits: bool | None) -> bool:
        """By default a training call skips them, and an evaluating one does not."""
        model = self._model
        if wants_logits or (wants_logits is None and not model.training):
            return False
        has_own_head = model._fuses_head or (self._placement is not None and self._placement.is_sharded)
        has_usual_loss = isinstance(self.task, CausalLm) and self.loss_fn is None and not has_custom_loss(model)
        return has_own_head and has_usual_loss and bool(self.losses)

    def score(self, batch: Batch) -> ModelOutput:
        """The forward pass on a rank that has the head."""
        if self.head is not None:
            return self.head(self._forward, batch)
        if self._skips_logits:
            return forward_without_logits(self._model, self._forward, batch, self._model._fuses_head)
        if self.loss_fn is None:
            return self._forward(**batch)

        output = self.without_loss(batch)
        loss = self.loss_fn(output.logits, batch["labels"])
        has_stages = self._placement is not None and self._placement.stage is not None
        if has_stages and not (isinstance(loss, Tensor) and loss.numel() == 1):
            raise ValueError("With pipeline stages, loss_fn must return a tensor with one element: a mean.")
        return edited(output, loss=loss)

    def without_loss(self, batch: Batch) -> ModelOutput:
        return self._forward(**self.task.without_labels(batch))

    def pass_through(self, batch: Batch) -> ModelOutput:
        """The forward pass on an earlier stage. Its output has the shapes of the model's own, and no losses."""
        if self.head is not None and "logits_to_keep" in inspect.signature(self._model.forward).parameters:
            batch = {**batch, "logits_to_keep": 1}  # nobody reads the placeholder, which a soft cap would fill in
        output = self.without_loss(batch)
        return edited(output, logits=None) if self._skips_logits else output


def _forward_embedded(
    forward: Callable[..., Any], embed: Callable[[Tensor], Tensor], input_ids: Tensor, **others: Any
) -> Any:
    return forward(inputs_embeds=embed(input_ids), **others)
