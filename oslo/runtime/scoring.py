"""One pass of transformers' `forward` on this rank, and the choice of what computes its loss."""

import inspect
from collections.abc import Callable, Container
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from oslo import call_context
from oslo.call_context import Batch
from oslo.compat.patches import is_stock
from oslo.compat.transformers_private import attention_implementation, has_custom_loss
from oslo.mixers.rows import rows_of
from oslo.mixers.shared_prompts import SEGMENTS
from oslo.nested import edited
from oslo.parallel.balancing import counting_loads
from oslo.parallel.context.decoder import ContextParallelDecoder
from oslo.parallel.context.ulysses import TokenParts
from oslo.runtime.batch import main_input, to_device
from oslo.runtime.images import has_media, with_tower_in_place
from oslo.runtime.losses import router_loss
from oslo.runtime.losses.lm_loss import LABELS, forward_without_logits
from oslo.runtime.losses.tasks import CausalLm, Task, task_of
from oslo.runtime.masks import prepared_masks, shared_prompts_of
from oslo.runtime.split_rows import divides_rows, split_rows
from oslo.runtime.state import ParallelModel

LossFunction = Callable[[Tensor, Tensor], Tensor]  # of whole logits and unshifted labels
_DECODER_MASKS = "decoder_masks"  # in a batch, a function that gives them


class Scorer:
    """Runs the model's forward pass on a batch or a micro-batch, and computes its loss.

    The loss comes from the first of these that applies: a head in the call context, the caller's `loss_fn`, oslo's
    language-model loss that builds no logits, and the model's own.

    Attributes:
        task: what the model's head computes.
        losses: the names of the outputs that will hold a loss.
        divides_rows: whether context ranks divide the tokens of this call.
    """

    def __init__(self, model: ParallelModel, forward: Callable[..., ModelOutput], batch: dict[str, Any]) -> None:
        """Removes oslo's own arguments from `batch`. `forward` is transformers', bound to the model."""
        self._model = model
        self._placement = model._placement
        self.task = task_of(model) or Task()
        self.head = call_context.current.head
        self.loss_fn: LossFunction | None = batch.pop("loss_fn", None)
        self.mean_over: str | None = batch.pop("mean_over", None)
        wants_logits: bool | None = batch.pop("output_logits", None)

        forward = partial(_with_decoder_masks, model, with_tower_in_place(model, forward))
        embed = call_context.current.embed
        self._forward = forward if embed is None else partial(_forward_embedded, forward, embed)
        if self.head is not None:
            self.losses = []
        elif self.loss_fn is not None:
            self.losses = ["loss"]
        else:
            self.losses = self.task.losses(batch)
        context_size = 1 if self._placement is None else self._placement.mesh.context.size
        self.divides_rows = divides_rows(model, batch, context_size, bool(self.losses) or self.head is not None)
        self._prepares_masks = embed is None and not self.divides_rows and _prepares_masks(model, self.task)
        self._skips_logits = self._can_skip_logits(wants_logits)

        if self.mean_over not in (None, "tokens", "rows"):
            raise ValueError(f'mean_over must be "tokens" or "rows", not {self.mean_over!r}.')
        if self.loss_fn and (batch.get("labels") is None or "labels" not in self.task.labels):
            raise ValueError("loss_fn needs labels, and a model with a head that takes them.")
        if self.loss_fn and len(self.task.losses(batch)) > 1:
            raise ValueError("loss_fn replaces the losses of both heads, but gets only labels. Leave mc_labels out.")

    def _can_skip_logits(self, wants_logits: bool | None) -> bool:
        """By default a training call skips them, and an evaluating one does not."""
        model = self._model
        if wants_logits or (wants_logits is None and not model.training):
            return False
        has_own_head = model._fuses_head or (self._placement is not None and self._placement.is_sharded)
        has_usual_loss = isinstance(self.task, CausalLm) and self.loss_fn is None and not has_custom_loss(model)
        return has_own_head and has_usual_loss and bool(self.losses)

    def score(self, batch: Batch) -> ModelOutput:
        """Runs the forward pass and the loss, on a rank that has the head."""
        return self._on_own_tokens(self._score, batch)

    def _score(self, batch: Batch) -> ModelOutput:
        if self.head is not None:
            return self.head(self._forward, self._inputs(batch, on_host=LABELS))
        if self._skips_logits:
            inputs = self._inputs(batch, on_host=LABELS)
            return forward_without_logits(self._model, self._forward, inputs, self._model._fuses_head)
        inputs = self._inputs(batch)
        if self.loss_fn is None:
            return self._forward(**inputs)

        output = self._forward(**self.task.without_labels(inputs))
        return edited(output, loss=self.own_loss(output["logits"], inputs["labels"]))

    def own_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The result of the caller's `loss_fn`."""
        assert self.loss_fn is not None
        loss = self.loss_fn(logits, labels)
        has_stages = self._placement is not None and self._placement.stage is not None
        if has_stages and not (isinstance(loss, Tensor) and loss.numel() == 1):
            raise ValueError("With pipeline stages, loss_fn must return a tensor with one element: a mean.")
        return loss

    @property
    def needs_whole_batch(self) -> bool:
        """Whether nothing says how the loss divides over micro-batches."""
        return self.loss_fn is not None and self.mean_over is None

    def without_loss(self, batch: Batch) -> ModelOutput:
        return self._on_own_tokens(self._without_loss, batch)

    def _without_loss(self, batch: Batch) -> ModelOutput:
        return self._forward(**self.task.without_labels(self._inputs(batch, on_host=self.task.labels)))

    def pass_through(self, batch: Batch) -> ModelOutput:
        """The forward pass on an earlier stage. Its output has the shapes of the model's own, and no losses."""
        has_no_logits = self.head is not None or self._skips_logits
        if has_no_logits and "logits_to_keep" in inspect.signature(self._model.forward).parameters:
            output = self._with_last_logits(batch)
        else:
            output = self.without_loss(batch)
        return edited(output, logits=None) if self._skips_logits else output

    def _with_last_logits(self, batch: Batch) -> ModelOutput:
        """Cuts the logits to one position: nobody reads that placeholder, which a soft cap would fill in."""
        output = self.without_loss({**batch, "logits_to_keep": 1})
        hidden = output.get("last_hidden_state")
        if hidden is None:
            return output
        # Some models return the hidden states as they cut them for the head. The last stage sends them whole.
        return edited(output, last_hidden_state=hidden.expand(-1, main_input(batch).shape[1], -1))

    def _scores_only(self, batch: Batch) -> bool:
        """Whether the output depends only on the positions that have a target."""
        has_labels = any(batch.get(name) is not None for name in LABELS)
        return has_labels and (self._skips_logits or self.head is not None)

    def _on_own_tokens(self, run: Callable[[Batch], ModelOutput], batch: Batch) -> ModelOutput:
        """Has the blocks compute only this context rank's part of each row, if the call divides them."""
        model = self._model
        run = counting_loads(model, run, batch)
        if SEGMENTS in batch:
            return self._with_shared_prompts(run, dict(batch))
        if not self.divides_rows:
            if not (model._following and model._following.is_needed) or torch.compiler.is_compiling():
                return run(batch)
            with call_context.using(rows=rows_of(model, batch, self._device)):
                return run(batch)
        mesh = model._placed().mesh
        parts = TokenParts(mesh.context, main_input(batch).shape[1])
        split = split_rows(model, batch, parts, mesh.device, self._scores_only(batch))
        batch = {**batch, "use_cache": False}
        split.has_images = has_media(batch)
        reads_mask = split.has_images or router_loss.is_wanted(model, batch)
        if not isinstance(model.base_model, ContextParallelDecoder) and not reads_mask:
            batch["attention_mask"] = split.masks  # or a multimodal model would build dense ones for its decoder
        with call_context.using(rows=split):
            return run(batch)

    def _with_shared_prompts(self, run: Callable[[Batch], ModelOutput], batch: dict[str, Any]) -> ModelOutput:
        rows, batch["attention_mask"] = shared_prompts_of(self._model, batch.pop(SEGMENTS), self._device)
        with call_context.using(rows=rows):
            return run(batch)

    @property
    def _device(self) -> torch.device:
        return self._model.device if self._placement is None else self._placement.mesh.device

    def _inputs(self, batch: Batch, on_host: Container[str] = ()) -> Batch:
        """The batch with its attention masks prepared, and its tensors on the device, but for those in `on_host`."""
        model = self._model
        device = None if self._placement is None else self._placement.mesh.device
        if self._prepares_masks:
            masks = prepared_masks(model, batch, device or model.device, self._scores_only(batch))
            if masks is not None and router_loss.is_wanted(model, batch):  # which reads the batch's own mask
                batch = {**batch, _DECODER_MASKS: lambda: masks}
            elif masks is not None:
                batch = {**batch, "attention_mask": masks}
        if device is None or device.type == "cpu":
            return batch
        return {**batch, **to_device({name: batch[name] for name in batch if name not in on_host}, device)}


def _prepares_masks(model: ParallelModel, task: Task) -> bool:
    """Whether the model is still as `fuse()` found it, and returns nothing that another mask could change."""
    if model._mask_verdict is None or torch.compiler.is_compiling() or not model._mask_verdict.holds_for(model):
        return False
    config = model.config
    records_more = config.output_hidden_states or config.output_attentions
    is_plain_config = attention_implementation(config) in ("sdpa", "eager") and not records_more
    return is_plain_config and isinstance(task, CausalLm) and is_stock(model.base_model)


def _with_decoder_masks(model: ParallelModel, forward: Callable[..., ModelOutput], /, **batch: Any) -> ModelOutput:
    """Gives prepared masks to the module that holds the blocks, past a `forward` that needs the padding mask."""
    if (masks := batch.pop(_DECODER_MASKS, None)) is None:
        return forward(**batch)

    def replace_mask(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        return args, {**kwargs, "attention_mask": masks()}

    with model.base_model.register_forward_pre_hook(replace_mask, with_kwargs=True):
        return forward(**batch)


def _forward_embedded(
    forward: Callable[..., ModelOutput], embed: Callable[[Tensor], Tensor], input_ids: Tensor, **others: Any
) -> ModelOutput:
    return forward(inputs_embeds=embed(input_ids), **others)
