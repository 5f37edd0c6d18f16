"""One call of a sharded or fused model."""

from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel
from transformers.utils import ModelOutput

from oslo.distributed.random import derive_seed, seeded
from oslo.families import verified
from oslo.families.tasks import Batch, CausalLm, Task, share, task_of
from oslo.integrations import calling_engine
from oslo.modeling import batch as batches
from oslo.modeling import router_loss
from oslo.modeling.agreement import agree
from oslo.modeling.lm_loss import edited, forward_without_logits
from oslo.modeling.router_loss import RouterLoss
from oslo.modeling.state import Placement
from oslo.modules.transformers_private import has_custom_loss
from oslo.pipeline.chunked import hidden_elements, pending_loss
from oslo.pipeline.inference import infer, relay
from oslo.pipeline.stage import Stage
from oslo.pipeline.training import MicroBatches, check_last_loop_ended

LossFunction = Callable[[Tensor, Tensor], Tensor]
BACKWARD_FOLLOWS = "_backward_follows"  # the argument by which forward_backward makes itself known
EMBED = "_embed"  # a function that turns each micro-batch's input_ids into inputs_embeds, with a graph


class Call:
    """`forward` is transformers' own, bound to the model."""

    def __init__(self, model: PreTrainedModel, forward: Callable[..., Any], batch: dict[str, Any]) -> None:
        self.model, self.forward = model, forward
        self.placement: Placement | None = model._placement
        self.task = task_of(model) or Task()
        self.loss_fn: LossFunction | None = batch.pop("loss_fn", None)
        self.backward_follows = batch.pop(BACKWARD_FOLLOWS, False)
        if embed := batch.pop(EMBED, None):
            self.forward = lambda input_ids, **rest: forward(inputs_embeds=embed(input_ids), **rest)
        wants_logits, return_dict = batch.pop("output_logits", None), batch.get("return_dict")
        self.wants_tuple = not (model.config.return_dict if return_dict is None else return_dict)
        batch["return_dict"] = True
        self.batch = batches.to_device(batch, self.placement.mesh.device) if self.placement else batch
        if batches.has_packed_documents(self.batch):
            verified.require_isolation(model.config)
            self.batch["use_cache"] = False  # or transformers would not look for them
        self.losses = self.task.losses(batch)
        self.skips_logits = (
            isinstance(self.task, CausalLm)
            and (model.training or wants_logits is False)
            and bool(self.losses)
            and (model._fuses_head or (self.placement is not None and self.placement.is_sharded))
            and not (wants_logits or self.loss_fn or has_custom_loss(model))
        )
        self.seed: int | None = None
        if self.loss_fn and (batch.get("labels") is None or "labels" not in self.task.labels):
            raise ValueError("loss_fn needs labels, and a model with a head that takes them.")

    def run(self) -> Any:
        placement = self.placement
        if placement is None or placement.mesh.world.size == 1:
            return self._finish(self._score(self.batch))

        stage = placement.stage
        trains_stages = stage is not None and bool(self.losses) and torch.is_grad_enabled()
        if placement.is_sharded:
            self._refuse_unsupported(placement, trains_stages)
        if stage is not None:
            check_last_loop_ended(stage)
        if not placement.is_generating and (placement.is_sharded or self.model.training):
            seed = agree(self.model, self.batch, trains_stages=trains_stages, needs_seed=self.model.training)
            self.seed = seed if self.model.training else None
        if placement.is_sharded and not placement.is_generating:
            self._check_batch(placement.tokens)
            replicas = calling_engine(self.model, placement.mesh)
            if stage is not None and trains_stages:
                return self._train_stages(stage, placement.micro_batch_size, replicas)

        with self._dropout_stream(placement.mesh.pipeline.rank):
            if stage is None:
                return self._finish(self._score(self.batch))
            return self._finish(self._infer(stage))

    def _infer(self, stage: Stage) -> ModelOutput:
        batch, routers = self._routers(stage)
        run = partial(infer, stage, partial(self._score if stage.is_last else self._pass_through, batch), self.losses)
        if routers is None:
            return run()
        with torch.no_grad():
            output = routers.count(batch, run)
        aux_loss, term = routers.settle()
        return edited(output, aux_loss=aux_loss, **{name: output[name] + term for name in self.losses})

    def _routers(self, stage: Stage) -> tuple[Batch, RouterLoss | None]:
        """If the auxiliary loss of experts is wanted, it is computed here and not by the model."""
        if not router_loss.is_wanted(self.model, self.batch):
            return self.batch, None
        batch = {**self.batch, router_loss.SWITCH: False}
        return batch, RouterLoss(self.model, stage.mesh) if router_loss.is_used(self.model) else None

    def _train_stages(self, stage: Stage, micro_batch_size: int, replicas: Any) -> MicroBatches | dict[str, Tensor]:
        batch, routers = self._routers(stage)
        micro_batches, last_chunk = batches.split(batch, micro_batch_size), len(stage.chunks) - 1
        losses = ["loss"] if self.loss_fn else self.losses
        # The schedule runs later, when the caller's or DeepSpeed's autocast block has ended.
        device = stage.mesh.device.type.replace("meta", "cpu")  # which has no autocast
        autocast = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        router_terms: deque[Tensor] = deque()
        if routers := None if self.loss_fn else routers:
            for index, micro in enumerate(micro_batches):
                with torch.no_grad(), self._dropout_stream(stage.mesh.pipeline.rank, index):
                    routers.count(
                        micro, partial(relay, stage, partial(self._pass_through, {**micro, "logits_to_keep": 1}))
                    )
            aux_loss, router_term = (value / len(micro_batches) for value in routers.settle())

        def compute(chunk: int, index: int) -> ModelOutput:
            run = partial(self._score_share if chunk == last_chunk else self._pass_through, micro_batches[index])
            with torch.autocast(device, *autocast), self._dropout_stream(chunk, index):
                if routers is None:
                    output = run()
                else:
                    output, term = routers.with_gradient(micro_batches[index], run)
                    router_terms.append(term + router_term)
            return edited(output, **{name: None for name, value in output.items() if isinstance(value, Cache)})

        def finish(output: ModelOutput) -> Any:
            if routers is not None:
                output = edited(output, loss=output.loss + router_terms.popleft(), aux_loss=aux_loss)
            return self._finish(output)

        def loss_of(chunk: int, index: int) -> Tensor | None:
            loss = compute(chunk, index).get(losses[0])
            if routers is None:
                return loss
            return router_terms.pop() + (-router_term if loss is None else loss)  # its value counts in one chunk

        if stage.schedule == "1f1b":
            replicas.expect_micro_batches()
            own_chunk = partial(compute, stage.mesh.pipeline.rank)
            return MicroBatches(stage, own_chunk, len(micro_batches), losses, replicas, finish)
        with self._dropout_stream(0):
            per_row = hidden_elements(self.model, stage, partial(self._pass_through, batches.split(batch, 1)[0]))
        sizes = [per_row * len(batches.main_input(micro)) for micro in micro_batches]
        return dict.fromkeys(losses, pending_loss(self.model, stage, loss_of, sizes))

    def _score_share(self, micro: Batch) -> ModelOutput:
        """With the micro-batch's terms of the whole batch's losses."""
        output, config = self._score(micro), self.model.config
        if not self.loss_fn:
            return edited(output, **self.task.shares(output, micro, self.batch, config))
        counts = (self.task.count(batch, "loss", config) for batch in (micro, self.batch))
        return edited(output, loss=share(output.loss, *counts))

    def _score(self, batch: Batch) -> ModelOutput:
        """The forward pass on a rank that has the head."""
        if self.skips_logits:
            return forward_without_logits(self.model, self.forward, batch, self.model._fuses_head)
        if self.loss_fn:
            output = self.forward(**self.task.without_labels(batch))
            return edited(output, loss=self.loss_fn(output.logits, batch["labels"]))
        return self.forward(**batch)

    def _pass_through(self, batch: Batch) -> ModelOutput:
        """The forward pass on an earlier stage. Its output has the last stage's shapes, and no losses."""
        output = self.forward(**self.task.without_labels(batch))
        return edited(output, logits=None) if self.skips_logits else output

    def _finish(self, output: Any) -> Any:
        return output.to_tuple() if self.wants_tuple and isinstance(output, ModelOutput) else output

    def _dropout_stream(self, chunk: int, micro_batch: int = 0) -> AbstractContextManager[None]:
        """One stream for the tensor ranks of a stage, however their own generators stand; another for each replica."""
        if self.seed is None or self.placement is None:
            return nullcontext()
        mesh = self.placement.mesh
        return seeded(derive_seed(self.seed, mesh.data.rank, chunk, micro_batch), mesh.device)

    def _check_batch(self, tokens: int | None) -> None:
        config = self.model.config
        rows = len(batches.main_input(self.batch))
        for name in self.task.labels:
            if (labels := self.batch.get(name)) is not None and labels.shape[:1] != (rows,):
                raise ValueError(f"{name} has the shape {tuple(labels.shape)}, but the batch has {rows} rows.")
        self.task.settle(self.batch, config)
        batches.check_indices(self.batch, tokens, {} if self.loss_fn else self.task.classes(self.batch, config))

    def _refuse_unsupported(self, placement: Placement, trains_stages: bool) -> None:
        splits_tokens = placement.splits_tokens and self.model.training and torch.is_grad_enabled()
        for name in ("output_attentions", *(("output_hidden_states",) if placement.stage or splits_tokens else ())):
            asked = self.batch.get(name)
            if getattr(self.model.config, name) if asked is None else asked is not False:
                raise ValueError(f"{name} is not available at this layout: no rank has them all. Leave it out.")
        if placement.stage and (media := batches.media_beside_text(self.batch)):
            raise ValueError(f"Pipeline stages carry text alone, but were given {media}. Use tensor_parallel_size.")
        if trains_stages and any(isinstance(value, Cache) for value in self.batch.values()):
            raise ValueError("With pipeline stages, a training call cannot take a cache. Leave it out.")
        if trains_stages and placement.stage and placement.stage.schedule != "1f1b" and not self.backward_follows:
            raise ValueError(
                f"The {placement.stage.schedule} schedule runs forward and backward passes together, so it cannot "
                "return micro-batches. Train with oslo.forward_backward(model, **batch), or evaluate under no_grad()."
            )
